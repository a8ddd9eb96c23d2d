"""Times `generate` at the paper's shape against a GPT-2 of that shape with its cache."""

from collections.abc import Iterator
from itertools import product

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel

from benchmarks.measure import Options, Ratio, Work, rates
from tilt_hf import TiltConfig, TiltForCausalLM

SHAPE: dict[str, int] = {}  # changes to the default config, which is the paper's
PROMPT, NEW_TOKENS, BATCHES = 8, (32, 320), (1, 8)


def contenders() -> dict[str, PreTrainedModel]:
    """Build models with random weights and no end token, so that each writes every token."""
    torch.manual_seed(0)
    config = TiltConfig(**SHAPE, eos_token_id=None)
    stock = GPT2Config(
        vocab_size=config.vocab_size,
        n_embd=config.hidden_size,
        n_layer=config.num_hidden_layers,
        n_head=config.num_attention_heads,
        n_inner=config.intermediate_size,
        activation_function="relu",
        pad_token_id=config.pad_token_id,
        bos_token_id=config.bos_token_id,
        eos_token_id=None,
    )
    return {
        "Transformer": TiltForCausalLM(config).eval(),
        "LSTM": TiltForCausalLM(TiltConfig("lstm", **SHAPE, eos_token_id=None)).eval(),
        "GPT-2": GPT2LMHeadModel(stock).eval(),
    }


def greedy(model: PreTrainedModel, batch: int, tokens: int) -> Work:
    prompts = torch.arange(5, 5 + PROMPT).repeat(batch, 1)

    def work(_: int) -> int:
        ids = model.generate(
            prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=tokens
        )
        return ids[:, PROMPT:].numel()

    return work


def run(options: Options) -> Iterator[Ratio]:
    models = contenders()
    for batch, tokens in product(BATCHES, NEW_TOKENS):
        works = {name: greedy(model, batch, tokens) for name, model in models.items()}
        speed = rates(options.rounds, **works)
        theirs = speed.pop("GPT-2")
        for name, ours in speed.items():
            work = f"generate, {name}, {batch} × {tokens} tokens"
            yield Ratio(work, "GPT-2 with its cache", ours, theirs, "tokens/s", 1)
