"""Times Muon's step against the forward and backward passes, and against `torch.optim.Muon`.

The model is a 4 × 256 Llama in fp32, and a batch has 8 rows of 256 tokens. A processor with bf16
instructions is also timed as one without them, by keeping oneDNN and our optimizer to AVX2.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.measure import Options, Ratio, Work, rates_apart
from tilt_hf import muon_optimizer
from tilt_hf.training.engine.hardware import cpu_has_bf16

LLAMA = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 8, "vocab_size": 4096, "tie_word_embeddings": True}
BATCH = (8, 256)


def passes(model: LlamaForCausalLM) -> Callable[[], object]:
    """Return a function that makes one forward and one backward pass."""
    ids = torch.randint(model.config.vocab_size, BATCH)
    return lambda: model(ids, labels=ids).loss.backward()


def our_step(model: LlamaForCausalLM) -> Callable[[], object]:
    """Return the step of `muon_optimizer`."""
    return muon_optimizer(model).step


def torch_step(model: LlamaForCausalLM) -> Callable[[], object]:
    """Return the same step, made by torch's Muon and its AdamW."""
    groups = muon_optimizer(model).param_groups
    matrices = [parameter for group in groups if group["muon"] for parameter in group["params"]]
    others = [parameter for group in groups if not group["muon"] for parameter in group["params"]]
    muon = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw")
    adam = torch.optim.AdamW(others)
    return lambda: (muon.step(), adam.step())


def build(part: Callable[[LlamaForCausalLM], Callable[[], object]], hides_bf16: bool) -> Work:
    """Return the timed work. It needs a new process, since oneDNN reads its limit only once."""
    model = LlamaForCausalLM(LlamaConfig(**LLAMA))
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    action = part(model)

    def work(_: int) -> int:
        with ExitStack() as stack:
            if hides_bf16:
                stack.enter_context(mock.patch.dict(os.environ, ONEDNN_MAX_CPU_ISA="AVX2"))
                stack.enter_context(mock.patch("tilt_hf.training.engine.muon.cpu_has_bf16", bool))
            action()
        return 1

    return work


def run(options: Options) -> Iterator[Ratio]:
    """Yield two rows for this processor, and two more with its bf16 instructions hidden."""
    for hides_bf16 in (False, True) if cpu_has_bf16() else (False,):
        parts = {"ours": our_step, "torch": torch_step, "passes": passes}
        builds = {name: partial(build, part, hides_bf16) for name, part in parts.items()}
        measured = rates_apart(options.rounds, **builds)
        times = {name: 1000 / rate for name, (rate, _) in measured.items()}
        has_bf16 = cpu_has_bf16() and not hides_bf16
        work = f"a step of Muon, {'with' if has_bf16 else 'without'} bf16 instructions"
        yield Ratio(work, "both passes", times["ours"], times["passes"], "ms", 1 / 3, True)
        yield Ratio(work, "torch's Muon", times["ours"], times["torch"], "ms", 1, True)
