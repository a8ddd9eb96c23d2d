"""Times a pretraining update at the paper's shape: forward, backward, clipping and AdamW."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks import stock
from benchmarks.measure import Options, Ratio, Work, alone, rates
from tilt_hf import TiltConfig, TiltForCausalLM, TiltForMaskedLM
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.shapes import BatchSize
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.batches import Batch, causal_batch
from tilt_hf.data.load import open_source
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.models.matmul import use_onednn_matmul
from tilt_hf.models.packing import to_device
from tilt_hf.synthetic.registry import DEFAULT_LANGUAGE, LANGUAGES
from tilt_hf.training.engine.cycle import step_kernels
from tilt_hf.training.engine.kernels import prepare_process
from tilt_hf.training.engine.optimization import build_optimizer

MODELS = {
    "Transformer": ({}, TiltForCausalLM, stock.gpt2),
    "LSTM": ({"encoder": "lstm"}, TiltForCausalLM, stock.PaddedLstm),
    "MLM": ({"bidirectional": True}, TiltForMaskedLM, stock.bert),
}
_GROUPED = 50  # batches that are sorted together, as by `Trainer`'s length-grouped sampler
_SQUARE = {"cpu": 3072, "cuda": 8192}


def paper_data(
    source: str = DEFAULT_LANGUAGE, **changes: object
) -> tuple[PretrainConfig, PretrainingData]:
    given = {"output_dir": "unused", "preset": "paper", "validation_sentences": 10}
    settings = PretrainConfig(source=source, **given | changes)
    return settings, PretrainingData(open_source(settings), settings)


def grouped(data: PretrainingData, step: int) -> Batch:
    """Return a batch of sentences of nearly average length, as grouping by length would give."""
    size = data.batch_size
    window = data.source.training(step * size * _GROUPED, (step + 1) * size * _GROUPED)
    order = np.argsort(window.lengths, kind="stable")
    start = int((window.lengths < window.lengths.mean()).sum()) // size * size
    return causal_batch(window.take(order[start : start + size]))


def update(
    kind: str,
    way: str,
    precision: str = "fp32",
    device: str = "cpu",
    words: int = 32_000,
    **changes: object,
) -> Work:
    """Return work that makes pretraining updates, with the paper's settings except for `changes`.

    `way` is "ours" for our model, or "padded" or "grouped" for the stock model with batches in
    random order or grouped by length. Fast updates, as on a GPU, are repeated within a round.
    """
    prepare_process()
    torch.manual_seed(0)
    shape, ours, theirs = MODELS[kind]
    objective = "mlm" if kind == "MLM" else "clm"
    settings, data = paper_data(objective=objective, vocab_size=words, **changes)
    config = TiltConfig(
        vocab_size=data.vocab_size, dropout=settings.dropout, **settings.shape() | shape
    )
    model = (ours if way == "ours" else theirs)(config).to(device).train()
    is_brief = device != "cpu" or config.hidden_size * words < 10**6
    optimizer, steps = build_optimizer(model, settings), 20 if is_brief else 1
    batch_of = partial(grouped, data) if way == "grouped" else data.batch
    batches = [batch_of(step) for step in range(max(steps, 4))]
    sample = (BatchSize.of(data.batch(step)) for step in range(128))
    shapes = adapter_for(config).shapes(
        sample, data.longest + 2, model_device := torch.device(device), settings.torch_compile
    )

    def step(batch: Batch) -> int:
        inputs = {name: to_device(table, model_device) for name, table in batch.items()}
        if way == "ours":  # as the loop does
            padded = shapes and shapes.of(BatchSize.of(batch))
            targets = model.targets(batch["attention_mask"], batch["labels"], padded)
            inputs = {"input_ids": inputs["input_ids"], "targets": targets.to(model_device)}
        with step_kernels(model, settings, bool(shapes)) if way == "ours" else nullcontext():
            with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
                loss = model(**inputs).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        return int(batch["attention_mask"].sum())

    return lambda index: sum(step(batches[(index + i) % len(batches)]) for i in range(steps))


def products(precision: str, device: str) -> dict[str, Work]:
    """Return a large matrix product for each library that supports this precision."""
    size, dtype = _SQUARE[device], torch.bfloat16 if precision == "bf16" else torch.float32
    tables = torch.randn(3, size, size, dtype=dtype, device=device)

    def by(multiply: Callable[..., Any], tables: Any, context: Any = nullcontext) -> Work:
        def work(_: int) -> int:
            with context():
                for _ in range(2):
                    multiply(tables[0], tables[1], out=tables[2])
            return 4 * size**3

        return work

    libraries = {"torch.mm": by(torch.mm, tables)}
    if (precision, device) == ("fp32", "cpu"):
        libraries |= {"oneDNN": by(torch.mm, tables, use_onednn_matmul)}
        libraries |= {"NumPy": by(np.matmul, tables.numpy())}
    return libraries


def useful_flop() -> float:
    """Return the FLOP that one token needs: 6 for each matrix weight, without attention scores."""
    with torch.device("meta"):
        model = TiltForCausalLM(TiltConfig())
    body = sum(p.numel() for p in model.tilt.encoder.parameters() if p.ndim == 2)
    batch = paper_data()[1].batch(0)
    predicting = float((batch["labels"] >= 0).sum() / batch["attention_mask"].sum())
    return 6 * (body + predicting * model.lm_head.weight.numel())


def slowest_batches() -> tuple[str, float]:
    """Return the language whose batches take longest to make, and its seconds for each token."""
    model = TiltForCausalLM(TiltConfig())

    def making(name: str) -> Work:
        data = paper_data(name)[1]

        def work(index: int) -> int:
            batches = [data.batch(100 * index + step) for step in range(100)]
            for batch in batches:
                model.targets(batch["attention_mask"], batch["labels"])
            return sum(int(batch["attention_mask"].sum()) for batch in batches)

        return work

    speed = rates(1, **{name: making(name) for name in LANGUAGES})
    return min(speed, key=speed.__getitem__), 1 / min(speed.values())


def run(options: Options) -> Iterator[Ratio]:
    rounds, device, padded = options.rounds, options.device, "GPT2LMHeadModel, padded"
    language, making = slowest_batches()
    for precision in options.precisions():
        ways = {
            w: update("Transformer", w, precision, device) for w in ("ours", "padded", "grouped")
        }
        libraries = products(precision, device)
        speed = rates(rounds, **libraries, **ways)
        fastest = max(libraries, key=speed.__getitem__)
        del ways
        work, ours = f"Transformer update, {precision}", speed["ours"]
        yield Ratio(work, padded, ours, speed["padded"], "tokens/s", 3.5)
        yield Ratio(work, "the same, grouped by length", ours, speed["grouped"], "tokens/s", 1.7)
        flop = (ours * useful_flop() / 1e9, speed[fastest] / 1e9)
        yield Ratio(work, f"the fastest product ({fastest})", *flop, "GFLOP/s", 0.7)
        memory = [alone(update, "Transformer", w, precision, device)[1] for w in ("ours", "padded")]
        yield Ratio(f"its peak memory, {precision}", padded, *memory, "MB", 1 / 3, True)
        batches = f"making batches, at worst ({language})"
        yield Ratio(batches, "that update", making * 1e6, 1e6 / ours, "µs/token", 0.02, True)
        for kind, against, target in (
            ("LSTM", "nn.LSTM, padded", 2.5),
            ("MLM", "BertForMaskedLM", 6),
        ):
            speed = rates(
                rounds, **{w: update(kind, w, precision, device) for w in ("ours", "padded")}
            )
            yield Ratio(f"{kind} update, {precision}", against, *speed.values(), "tokens/s", target)
