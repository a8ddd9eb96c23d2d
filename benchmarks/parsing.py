"""Times a parser's training and decoding on the English Web Treebank, against SuPar's."""

import importlib.util
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.measure import Options, Ratio, Work, rates
from tilt_hf import TiltConfig, transfer, transplant
from tilt_hf.adapters import adapter_for
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, batches_by_length
from tilt_hf.data.load import load_target
from tilt_hf.models.spanning_tree import best_trees
from tilt_hf.tasks.parsing import Parsing
from tilt_hf.training.bodies.loading import load_model
from tilt_hf.training.engine.optimization import build_optimizer
from tilt_hf.training.transfer.run_trainer import TrainingOrder

HAS_SUPAR = importlib.util.find_spec("supar") is not None
STEPS = 200  # of the parser whose scores are decoded
SETTINGS = TransferConfig(model="scratch", output_dir="unused", task="parse", preset="paper")


def parser(task: Parsing, **shape: Any) -> Any:
    config = TiltConfig(bidirectional=True, **shape)
    return transplant(config, task.tokenizer, task="parse", weights="random", **task.head_config())


def updates(task: Parsing, model: Any, loss_of: Callable[[Batch], torch.Tensor]) -> Work:
    """Return work that makes four updates, on batches that are grouped by length."""
    optimizer, order = build_optimizer(model.train(), SETTINGS), TrainingOrder(task, SETTINGS, 4)
    rows = np.array([order[index] for index in range(len(order))])

    def work(_: int) -> int:
        for batch in rows.reshape(4, -1):
            loss_of(task.collate("train", batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return int(task.lengths["train"][rows].sum())

    return work


def training(task: Parsing, rounds: int) -> Ratio:
    """Compare training speeds. Both parsers get a BiLSTM of 3 layers and 150 units a direction."""
    from supar.models import BiaffineDependencyModel

    ours = parser(task, encoder="lstm", lstm_hidden_size=150)
    theirs = BiaffineDependencyModel(
        len(task.tokenizer),
        task.collator.config.num_labels,
        n_chars=len(task.collator.config.characters or "") + 2,
        n_embed=200,
        n_pretrained=200,
        n_char_embed=100,
        n_lstm_hidden=150,
    )

    def supar_loss(batch: Batch) -> torch.Tensor:
        real = batch["attention_mask"][..., None]
        characters = batch["spellings"][batch["spelling_ids"], :20] * real  # it cuts words at 20
        scores = theirs(batch["input_ids"], [characters])
        return theirs.loss(*scores, batch["heads"], batch["labels"], batch["labels"] >= 0)

    speed = rates(
        rounds,
        ours=updates(task, ours, lambda batch: ours(**batch).loss),
        supar=updates(task, theirs, supar_loss),
    )
    return Ratio(
        "parser update, BiLSTM, fp32", "SuPar's biaffine parser", *speed.values(), "words/s", 1
    )


@torch.no_grad()
def decoding(task: Parsing, rounds: int) -> Iterator[Ratio]:
    """Time decoding the test set with a barely trained parser, whose scores have many cycles."""
    with tempfile.TemporaryDirectory() as folder, torch.enable_grad():
        run = transfer("scratch", folder, task="parse", max_steps=STEPS, quiet=True)
        small = load_model(run.output_dir)
    batches = [task.collate("test", rows) for rows in batches_by_length(task.lengths["test"])]
    scored = [(small(**batch).logits, batch["attention_mask"].sum(1) - 1) for batch in batches]
    words = int(task.lengths["test"].sum())

    def over(items: list[Any], work: Callable[[Any], object]) -> Work:
        return lambda _: words * len([work(item) for item in items]) // len(items)

    paper = parser(task).eval()
    contenders = {
        "decoding": over(scored, lambda pair: best_trees(pair[0].numpy(), pair[1].tolist())),
        "encoding it, small preset": over(batches, lambda batch: small.tilt(**batch)),
        "encoding it, paper's size": over(batches, lambda batch: paper.tilt(**batch)),
    }
    if HAS_SUPAR:
        contenders["SuPar's decoder"] = over(scored, lambda pair: supar_trees(*pair))
    speed = rates(rounds, **contenders)
    ours = speed.pop("decoding")
    for name, theirs in speed.items():
        yield Ratio("decoding EWT test", name, ours, theirs, "words/s", 1)


def supar_trees(scores: torch.Tensor, sizes: torch.Tensor) -> None:
    """Decode as SuPar does: take the best heads, and a spanning tree if they form no tree."""
    from supar.structs.fn import mst
    from supar.utils.transform import CoNLL

    pairs = zip(scores.argmax(-1).tolist(), sizes.tolist(), strict=True)
    broken = torch.tensor([not CoNLL.istree(heads[1:size]) for heads, size in pairs])
    column = torch.arange(scores.shape[1])
    if broken.any():
        mst(scores[broken], ((column > 0) & (column < sizes[:, None]))[broken])


def run(options: Options) -> Iterator[Ratio]:
    task = Parsing.load(
        load_target(SETTINGS), SETTINGS, adapter_for(TiltConfig(bidirectional=True)), None
    )
    if HAS_SUPAR:
        yield training(task, options.rounds)
    else:
        print("The rows against SuPar need `pip install supar`.", file=sys.stderr)
    yield from decoding(task, options.rounds)
