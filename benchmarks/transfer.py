"""Times one epoch of a frozen transfer to the Penn Treebank at the paper's shape, with scoring.

Each side reads the files, trains, scores the validation and test splits, and saves the model.
"""

import math
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from transformers import DataCollatorForSeq2Seq, PrinterCallback, Trainer, TrainingArguments

from benchmarks import stock
from benchmarks.measure import Options, Ratio, Work, alone
from tilt_hf import TiltConfig, transfer
from tilt_hf.data.files.named import PTB
from tilt_hf.data.tokenizers import corpus_tokenizer
from tilt_hf.reading import read_lines as numbered_lines

BATCH, RATE = 128, 1e-3


def ours(folder: Path, steps: int, precision: str) -> Work:
    settings = {"preset": "paper", "max_steps": steps, "warmup_steps": 0, "learning_rate": RATE}
    settings |= {"mixed_precision": precision.replace("fp32", "no"), "use_cpu": True, "quiet": True}
    train = partial(transfer, "random", folder / precision, data=folder / "data", **settings)
    return lambda _: train().results["compute"]["steps"]


def theirs(folder: Path, steps: int, precision: str) -> Work:
    def work(_: int) -> int:
        texts = {path.stem: path.read_text().splitlines() for path in (folder / "data").iterdir()}
        tokenizer = corpus_tokenizer(texts["train"], None)

        def rows(split: str) -> list[dict[str, list[int]]]:
            ids = ([*row, tokenizer.eos_token_id] for row in tokenizer(texts[split]).input_ids)
            return [{"input_ids": row, "labels": row} for row in ids]

        model = stock.gpt2(TiltConfig(vocab_size=len(tokenizer)))
        model.requires_grad_(False).get_input_embeddings().requires_grad_(True)
        arguments = TrainingArguments(
            str(folder / "stock"),
            max_steps=steps,
            learning_rate=RATE,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            prediction_loss_only=True,
            bf16=precision == "bf16",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, DataCollatorForSeq2Seq(tokenizer), rows("train"))
        trainer.remove_callback(PrinterCallback)
        trainer.train()  # which saves at its end
        for split in ("validation", "test"):
            trainer.evaluate(rows(split))
        return steps

    return work


def run(options: Options) -> Iterator[Ratio]:
    """Time each side once, since an epoch already consists of many steps."""
    texts = {
        split: [line for _, line in numbered_lines(path)] for split, (path,) in PTB.files().items()
    }
    steps = math.ceil(options.share * len(texts["train"]) / BATCH)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "data").mkdir()
        for split, lines in texts.items():
            kept = len(lines) if split == "train" else math.ceil(options.share * len(lines))
            (folder / f"data/{split}.txt").write_text("\n".join(lines[:kept]))
        for precision in options.precisions():
            seconds = [
                alone(side, folder, steps, precision, rounds=1)[0] for side in (ours, theirs)
            ]
            work = f"frozen PTB, {steps} steps with evaluation, {precision}"
            speed = (60 * steps / time for time in seconds)
            yield Ratio(work, "Trainer and GPT-2, frozen alike", *speed, "steps/min", 2.5)
