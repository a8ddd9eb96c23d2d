"""Times an update of a `transformers` decoder on packed rows, in tilt_hf and in a `Trainer`."""

import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from transformers import AutoConfig, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.measure import Options, Ratio, Work, rates_apart
from tilt_hf.adapters import adapter_for
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.training.engine.hardware import check_model
from tilt_hf.training.engine.kernels import fast_kernels, prepare_process
from tilt_hf.training.engine.optimization import build_optimizer

Shape = dict[str, Any]
BATCH = (8, 256)
LLAMA = {"model_type": "llama", "vocab_size": 50_257, "tie_word_embeddings": True}
LLAMA |= {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256}
PYTHIA = {"model_type": "gpt_neox", "vocab_size": 50_304, "num_attention_heads": 8}
PYTHIA |= {"num_hidden_layers": 6, "hidden_size": 512, "intermediate_size": 2048}
# For each model: its config, and the target ratios for speed and for memory.
SHAPES: dict[str, tuple[Shape, float, float | None]] = {
    "Llama 2 × 128": (LLAMA | {"num_attention_heads": 4}, 2.5, 1 / 3),
    "Pythia-70M": (PYTHIA, 1.5, None),
}


def _start(shape: Shape, batch: tuple[int, int]) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    ids = torch.randint(shape["vocab_size"], batch)
    adapter = adapter_for(AutoConfig.for_model(**shape, use_cache=False))
    return adapter, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}


def ours(shape: Shape, batch: tuple[int, int], precision: str, device: str, steps: int) -> Work:
    """Return work that makes the same calls as a training step of a tilt_hf run."""
    prepare_process()
    adapter, rows = _start(shape, batch)
    mixed = precision.replace("fp32", "no")
    settings = PretrainConfig.preview(mixed_precision=mixed, use_cpu=device == "cpu")
    capabilities, _ = check_model(settings, adapter, adapter.build_lm, batch[1], is_lm=True)
    adapter = adapter_for(adapter.config, capabilities)
    model = adapter.build_lm().to(device).train()
    optimizer = build_optimizer(model, settings)

    def step() -> int:
        inputs = {name: table.to(device) for name, table in adapter.lm_inputs(model, rows).items()}
        autocast = torch.autocast(device, torch.bfloat16, enabled=precision == "bf16")
        with autocast, fast_kernels(model):
            loss = adapter.lm_loss(model, model, inputs, len(inputs["target_indices"]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        return rows["input_ids"].numel()

    return lambda _: sum(step() for _ in range(steps))


class Turns(TrainerCallback):
    """Pauses a running `Trainer` between its steps, so that its start-up is not timed."""

    def __init__(self) -> None:
        self.asked, self.done = SimpleQueue[int](), SimpleQueue[int]()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.asked.get()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.done.put(1)

    def step(self) -> int:
        self.asked.put(1)
        return self.done.get(timeout=600)


def theirs(shape: Shape, batch: tuple[int, int], precision: str, device: str, steps: int) -> Work:
    adapter, rows = _start(shape, batch)
    examples = [{name: table[row] for name, table in rows.items()} for row in range(batch[0])]
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        max_steps=10**6,
        per_device_train_batch_size=batch[0],
        bf16=precision == "bf16",
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    turns = Turns()
    trainer = Trainer(
        adapter.build_lm(), arguments, train_dataset=examples * 1000, callbacks=[turns]
    )
    trainer.remove_callback(PrinterCallback)
    threading.Thread(target=trainer.train, daemon=True).start()
    return lambda _: sum(turns.step() * rows["input_ids"].numel() for _ in range(steps))


def run(options: Options) -> Iterator[Ratio]:
    steps = 1 if options.device == "cpu" else 50
    for name, (shape, faster, smaller) in SHAPES.items():
        for precision in options.precisions():
            given = (shape, BATCH, precision, options.device, steps)
            both = rates_apart(
                options.rounds, ours=partial(ours, *given), theirs=partial(theirs, *given)
            )
            speeds, memories = zip(*both.values(), strict=True)
            against = "the stock model under Trainer"
            yield Ratio(f"{name} update, {precision}", against, *speeds, "tokens/s", faster)
            yield Ratio(f"its peak memory, {precision}", "the same", *memories, "MB", smaller, True)
