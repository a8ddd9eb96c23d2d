"""Describes what a run would do, for `dry_run`: its settings, its splits and a few examples."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase

from tilt_hf.config.run import EXECUTION_SETTINGS, OptimizationOptions, RunConfig
from tilt_hf.config.task_options import TaskOptions
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.tokenizers import is_word_level
from tilt_hf.storage import Json
from tilt_hf.tasks.task import Task

EXAMPLES = 3
_SHOWN_TOKENS = 60


@dataclass(frozen=True)
class Preview:
    """The result of a dry run, which prints as the settings, notes on the data, and examples."""

    settings: Json
    notes: list[str]
    examples: dict[str, list[str]]  # by split

    @classmethod
    def of(
        cls,
        settings: RunConfig,
        notes: list[str],
        tokenizer: PreTrainedTokenizerBase,
        ids: Mapping[str, Sequence[list[int]]],
        trains: bool = True,
    ) -> "Preview":
        unused = set(EXECUTION_SETTINGS)
        if not trains:
            unused |= {*OptimizationOptions.model_fields, "patience", "freeze_encoder"}
        if isinstance(settings, TransferConfig):
            unused |= TaskOptions.model_fields.keys() - settings.task_spec.options.model_fields
        values = {k: v for k, v in settings if k not in unused and v not in (None, ())}
        examples = {
            split: [_format_example(tokenizer, row) for row in rows] for split, rows in ids.items()
        }
        return cls(values, notes, examples)

    @classmethod
    def of_task(cls, settings: TransferConfig, notes: list[str], task: Task) -> "Preview":
        rates = ", ".join(f"{rate:.1%} of {split}" for split, rate in task.seen_rates.items())
        seen = (
            [f"The share of held-out text that was seen in training, by bytes, is {rates}."]
            if rates
            else []
        )
        ids = {split: task.examples(split, EXAMPLES) for split in task.lengths}
        return cls.of(settings, notes + seen, task.tokenizer, ids, "train" in task.lengths)

    def __str__(self) -> str:
        settings = " ".join(f"{name}={json.dumps(value)}" for name, value in self.settings.items())
        lines = [
            "Settings:",
            textwrap.indent(textwrap.fill(settings, 98, break_on_hyphens=False), "  "),
        ]
        lines += ["Data:", *(f"  {note}" for note in self.notes)] if self.notes else []
        for split, examples in self.examples.items():
            lines += [
                f"From {split}, as the model gets it:",
                *(f"  {example}" for example in examples),
            ]
        return "\n".join([*lines, "Nothing was run."])


def _format_example(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    """Decode an example for display, leaving out the middle of a long one.

    The end is kept because a prompt's question comes last.
    """

    def text(part: list[int]) -> str:
        if is_word_level(tokenizer):
            return " ".join(tokenizer.convert_ids_to_tokens(part))
        return json.dumps(tokenizer.decode(part), ensure_ascii=False)[1:-1]

    half = _SHOWN_TOKENS // 2
    return text(ids) if len(ids) <= _SHOWN_TOKENS else f"{text(ids[:half])} […] {text(ids[-half:])}"
