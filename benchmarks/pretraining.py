"""A whole pretraining update at the paper's shape: forward, backward, clipping and AdamW."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.measure import Ratio, Work, peak_megabytes, rates
from tilt_hf import TiltConfig, TiltForCausalLM
from tilt_hf.data.objectives import PretrainingData
from tilt_hf.data.sources import open_source
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.training.hardware import bound_kernel_caches, cpu_has_bf16
from tilt_hf.training.optimization import build_optimizer


def stock_gpt2(config: TiltConfig) -> Any:
    return GPT2LMHeadModel(
        GPT2Config(
            vocab_size=config.vocab_size,
            n_positions=64,
            n_embd=config.hidden_size,
            n_layer=config.num_hidden_layers,
            n_head=config.num_attention_heads,
            n_inner=config.intermediate_size,
            activation_function="relu",
            bos_token_id=config.bos_token_id,
            eos_token_id=config.eos_token_id,
            use_cache=False,
        )
    )


def update(stock: bool, bf16: bool) -> Work:
    bound_kernel_caches()
    torch.manual_seed(0)
    settings = PretrainSettings.resolve(output_dir="unused", preset="paper")
    data = PretrainingData(open_source(settings), settings)
    model = (stock_gpt2 if stock else TiltForCausalLM)(TiltConfig()).train()
    optimizer = build_optimizer(model, settings)

    def work(step: int) -> int:
        batch = data.batch(step)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return int(batch["attention_mask"].sum())

    return work


def run(rounds: int) -> Iterator[Ratio]:
    against = "GPT2LMHeadModel, padded"
    memory = [peak_megabytes(update, stock, False) for stock in (False, True)]
    for bf16 in (False, True)[: 1 + cpu_has_bf16()]:
        speed = rates(rounds, ours=update(False, bf16), stock=update(True, bf16)).values()
        work = f"Transformer update, {'bf16' if bf16 else 'fp32'}"
        yield Ratio(work, against, *speed, "tokens/s", None if bf16 else 2.5)
    yield Ratio("its peak memory, fp32", against, *memory, "MB", 0.5, lower_is_better=True)
