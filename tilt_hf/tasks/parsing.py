"""The task `parse` trains a dependency parser on gold tokens, without part-of-speech tags."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, batches_by_length
from tilt_hf.data.files.treebank import Tree
from tilt_hf.data.store import Splits
from tilt_hf.errors import add_note
from tilt_hf.models import TiltConfig, TiltForDependencyParsing
from tilt_hf.models.parser import Parse
from tilt_hf.storage import Json, write_text
from tilt_hf.tasks.task import METRIC_TOKENS, Record, SavedRun, Task
from tilt_hf.tasks.treebanks import DataCollatorForDependencyParsing, parser_vocabulary, tree_row
from tilt_hf.tokens import Ints


class Parsing(Task):
    """A task that trains a biaffine dependency parser and reports UAS and LAS."""

    model_class = TiltForDependencyParsing
    groups_by_length = takes_host_copy = True

    def __init__(
        self, splits: Splits[Tree], tokenizer: PreTrainedTokenizerFast, config: TiltConfig
    ) -> None:
        self.trees = splits.examples
        self.collator = DataCollatorForDependencyParsing(tokenizer, config)
        lengths = {
            split: np.array([len(tree.words) for tree in trees])
            for split, trees in self.trees.items()
        }
        super().__init__(tokenizer, splits.identity, lengths)
        self.watch_examples(splits, Tree.text, Tree.content)
        relations = {
            name for trees in self.trees.values() for tree in trees for name in tree.relations
        }
        if unseen := sorted(relations - set(config.id2label.values())):
            add_note(
                f"The relation {', '.join(unseen)} does not occur in the training split, so the "
                "parser cannot predict it. Words with that relation still count in the scores."
            )

    @classmethod
    def load(
        cls,
        data: Splits[Tree],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        train = data.examples["train"]
        tokenizer, values = parser_vocabulary(map(tree_row, train), settings.vocab_size)
        task = cls(data, tokenizer, TiltConfig(**values))
        if not adapter.is_bidirectional:
            add_note(
                "This encoder is causal, so it cannot see the words that follow each word. Ri "
                "and Tsuruoka (2022) parse with bidirectional encoders. To get one, pretrain "
                "with --objective mlm."
            )
        return task

    @classmethod
    def restore(cls, data: Splits[Tree], run: SavedRun) -> Self:
        return cls(data, run.tokenizer, run.adapter.config)

    def head_config(self) -> Json:
        config = self.collator.config
        names = ("characters", "id2label", "label2id", "root_relations")
        return {name: getattr(config, name) for name in names if hasattr(config, name)}

    def collate(self, split: str, rows: Ints) -> Batch:
        trees = [self.trees[split][row] for row in rows]
        if split != "train":
            return self.collator([{"words": tree.forms} for tree in trees])
        batch = self.collator([tree_row(tree) for tree in trees])
        del batch["references"]
        return batch

    def metric_batches(self, split: str) -> list[Callable[[], Batch]]:
        rows = [tree_row(tree) for tree in self.trees[split]]
        size = max(1, METRIC_TOKENS // self.longest)
        return [partial(self.collator, rows[at : at + size]) for at in range(0, len(rows), size)]

    def outputs(self, model: TiltForDependencyParsing, batch: Batch) -> Any:
        """Return a batch's predicted and correct parses, as `compute_metrics` receives them."""
        outputs = type(model).forward(model, **batch)
        ignored = ("loss", *model.config.keys_to_ignore_at_inference)
        return tuple(value for name, value in outputs.items() if name not in ignored)

    def predict(self, model: TiltForDependencyParsing, batch: Batch) -> list[Record]:
        return [{"heads": heads, "relations": names} for heads, names in model.predict(**batch)]

    def metrics(self, split: str, records: list[Record]) -> Json:
        from tilt_hf.tasks.metrics import AttachmentScores

        gold = [tree_row(tree) for tree in self.trees[split]]
        return AttachmentScores(keep_in_memory=True).compute(predictions=records, references=gold)

    def save_predictions(self, run: Path, split: str, records: list[Record]) -> None:
        pairs = zip(self.trees[split], records, strict=True)
        trees = (tree.with_parse(**record) for tree, record in pairs)
        write_text(run / f"{split}_predictions.conllu", "".join(trees))


def parse_sentences(
    model: TiltForDependencyParsing, tokenizer: PreTrainedTokenizerFast, trees: Sequence[Tree]
) -> Iterator[str]:
    """Parse the sentences, and return each one as CoNLL-U text, in the order given."""
    parses: dict[int, Parse] = {}
    for rows in batches_by_length(np.array([len(tree.words) for tree in trees])):
        batch = model.parse([trees[row].forms for row in rows], tokenizer)
        parses.update(zip(rows.tolist(), batch, strict=True))
    return (tree.with_parse(*parses[row]) for row, tree in enumerate(trees))
