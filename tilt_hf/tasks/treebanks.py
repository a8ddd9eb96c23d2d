"""Provides the dataset, vocabulary and collator that train the parser in any `Trainer`."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tilt_hf.data.batches import Batch, add_special_tokens
from tilt_hf.data.files.treebank import Tree, read_trees
from tilt_hf.data.tokenizers import (
    counts_above_one,
    most_frequent_words,
    tokenizer_config_values,
    word_tokenizer,
)
from tilt_hf.errors import require
from tilt_hf.models import TiltConfig
from tilt_hf.models.parser import ROOT, named_parses, parser_inputs
from tilt_hf.storage import Json
from tilt_hf.tokens import IGNORE, Ragged

if TYPE_CHECKING:
    from datasets import Dataset
    from transformers import EvalPrediction

# This stands for a gold relation that the parser lacks, so that no prediction matches it.
_UNKNOWN_RELATION = -1


def tree_row(tree: Tree) -> Json:
    """Convert a parsed sentence to a dictionary with the columns that `read_conllu` returns."""
    return {
        "words": tree.forms,
        "heads": tree.heads,
        "relations": tree.relations,
        "punctuation": tree.punctuation,
    }


def read_conllu(
    path: str | os.PathLike[str], encoding: str | None = None, *, skip_non_trees: bool = False
) -> "Dataset":
    """Read a CoNLL-U file as a dataset with one row for each sentence.

    Comments, multiword ranges such as `2-3` and empty nodes such as `4.1` are left out.

    Args:
        path: The file. It may be compressed.
        encoding: The file's encoding, if it is not Unicode.
        skip_non_trees: Whether to leave out the sentences that have several roots or a cycle, and
            say how many there are. Older treebanks often have sentences with several roots.

    Returns:
        A dataset with the columns `words`, `heads`, `relations` and `punctuation`. Each holds a
        list with one value for each word. Heads count words from 1, and the root's head is 0.

    Raises:
        TiltError: If the file is missing or empty, or a sentence is not a tree with one root. The
            message names the line.

    Examples:
        >>> from tilt_hf import read_conllu
        >>> train = read_conllu("en_ewt-ud-train.conllu")
    """
    from datasets import Dataset

    file = Path(path).expanduser()
    require(file.is_file(), f"{file} is not a file. Give the path of one CoNLL-U file.")
    rows = [tree_row(tree) for tree in read_trees(file, encoding, skip_non_trees=skip_non_trees)]
    require(rows, f"{file} has no sentences.")
    return Dataset.from_list(rows)


def parser_vocabulary(
    treebank: Iterable[Mapping[str, Any]], vocab_size: int | None = None
) -> tuple[PreTrainedTokenizerFast, Json]:
    """Build a parser's tokenizer, and the values of its config, from the training sentences.

    Words and characters that occur only once stay unknown, so that the vector for unknown ones is
    trained too.

    Args:
        treebank: The rows of `read_conllu`.
        vocab_size: The maximum number of words. By default, all that occur at least twice are kept.

    Returns:
        The tokenizer, and keywords for `TiltConfig`: the vocabulary's size, the special ids, the
        characters and the relations.

    Raises:
        TiltError: If the treebank has no sentences.

    Examples:
        >>> from tilt_hf import TiltConfig, TiltForDependencyParsing, parser_vocabulary
        >>> train = [{"words": ["Cats", "nap"], "heads": [2, 0], "relations": ["nsubj", "root"]}]
        >>> tokenizer, values = parser_vocabulary(train * 2)
        >>> model = TiltForDependencyParsing(TiltConfig(bidirectional=True, **values))
    """
    forms: list[str] = []
    arcs: set[tuple[str, bool]] = set()  # each relation, and whether its head is the root
    for row in treebank:
        forms += row["words"]
        arcs.update(zip(row["relations"], (head == 0 for head in row["heads"]), strict=True))
    require(forms, "The treebank has no sentences.")
    words = most_frequent_words(counts_above_one(Counter(map(str.lower, forms))), vocab_size)
    tokenizer = word_tokenizer(words, add_eos=True, lowercase=True)
    relations = sorted({relation for relation, _ in arcs})
    values = tokenizer_config_values(tokenizer) | {
        "characters": "".join(sorted(counts_above_one(Counter("".join(forms))))),
        "id2label": dict(enumerate(relations)),
        "label2id": {name: index for index, name in enumerate(relations)},
    }
    roots = sorted(relation for relation, is_root in arcs if is_root)
    if roots != [ROOT] and not any((relation, False) in arcs for relation in roots):
        values["root_relations"] = roots
    return tokenizer, values


class DataCollatorForDependencyParsing:
    """Turn the rows of `read_conllu` into batches for `TiltForDependencyParsing`.

    `Trainer` needs `remove_unused_columns=False`, or it drops the words before they get here. Rows
    that have only `words` give a batch to parse. A relation that the config lacks adds nothing to
    the loss, but its word is scored like any other.

    Args:
        tokenizer: The parser's tokenizer.
        config: The parser's config, which has its characters and relations.

    Raises:
        TiltError: On a call, if the rows have no `words`, or the config has none of their
            relations.

    Examples:
        >>> from tilt_hf import DataCollatorForDependencyParsing
        >>> from transformers import Trainer, TrainingArguments
        >>> collator = DataCollatorForDependencyParsing(tokenizer, model.config)
        >>> trainer = Trainer(
        ...     model,
        ...     TrainingArguments("parser", remove_unused_columns=False),
        ...     data_collator=collator,
        ...     train_dataset=train,
        ...     eval_dataset=dev,
        ...     compute_metrics=collator.compute_metrics,
        ... )
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: TiltConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self._relation_ids = {name: index for index, name in config.id2label.items()}
        # LAS ignores subtypes, so any id of the same main type stands for a gold relation.
        self._type_ids = {_main_type(name): index for name, index in self._relation_ids.items()}

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Batch:
        require(
            all("words" in row for row in rows),
            "The rows have no column 'words'. Set remove_unused_columns=False in "
            "TrainingArguments, or Trainer drops it.",
        )
        batch = parser_inputs(
            [row["words"] for row in rows], self.tokenizer, self.config.characters
        )
        if "heads" not in rows[0]:
            return batch
        require(
            all(len(row["words"]) == len(row["heads"]) == len(row["relations"]) for row in rows),
            "In each row, words, heads and relations must have the same length.",
        )
        relations = [row["relations"] for row in rows]
        heads = _aligned_tensor(row["heads"] for row in rows)
        labels = _aligned_tensor(
            [self._relation_ids.get(name, IGNORE) for name in row] for row in relations
        )
        require(
            bool((labels != IGNORE).any()),
            f"None of the dependency relations in this batch, such as {relations[0][0]!r}, is in "
            "the config's id2label. Build the config from the values that parser_vocabulary "
            "returns.",
        )
        types = _aligned_tensor(
            [self._type_ids.get(_main_type(name), _UNKNOWN_RELATION) for name in row]
            for row in relations
        )
        punctuation = _aligned_tensor(
            row.get("punctuation", [0] * len(row["words"])) for row in rows
        )
        references = torch.stack([heads, types, punctuation], dim=2)
        return batch | {"heads": heads, "labels": labels, "references": references}

    def decode(self, predictions: Any) -> list[Json]:
        """Turn what `Trainer.predict` gathered into parses.

        Args:
            predictions: The `predictions` of its result.

        Returns:
            The `heads` and the `relations` of each sentence.
        """
        parses = predictions[0] if isinstance(predictions, tuple) else predictions
        named = named_parses(torch.as_tensor(parses), self.config)
        return [{"heads": heads, "relations": relations} for heads, relations in named]

    def compute_metrics(self, prediction: "EvalPrediction") -> Json:
        """Score the parses that `Trainer` gathered. Pass this method as its `compute_metrics`.

        Args:
            prediction: What `Trainer` passes to `compute_metrics`.

        Returns:
            The scores of `AttachmentScores`.
        """
        from tilt_hf.tasks.metrics import AttachmentScores

        gold = []
        for sentence in np.asarray(prediction.predictions[1]):
            heads, types, punctuation = sentence[sentence[:, 0] != IGNORE].T.tolist()
            relations = [self.config.id2label.get(index, "_") for index in types]
            marks = [bool(mark) for mark in punctuation]
            gold.append({"heads": heads, "relations": relations, "punctuation": marks})
        parses = self.decode(prediction.predictions)
        return AttachmentScores(keep_in_memory=True).compute(predictions=parses, references=gold)


def _main_type(relation: str) -> str:
    return relation.partition(":")[0]


def _aligned_tensor(rows: Iterable[Sequence[int]]) -> torch.Tensor:
    """Pad per-word values into a [batch, length] tensor that lines up with the input ids.

    The start token, the end token and the padding get a value that the loss ignores.
    """
    return add_special_tokens(Ragged.from_rows(rows), IGNORE, IGNORE, IGNORE)
