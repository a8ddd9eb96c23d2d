"""What `dry_run` gives: a run's settings, its splits, and a few examples as the model gets them."""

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
        unused = EXECUTION_SETTINGS | (
            set() if trains else {*OptimizationOptions.model_fields, "patience", "freeze_encoder"}
        )
        if isinstance(settings, TransferConfig):
            unused |= TaskOptions.model_fields.keys() - settings.task_spec.options.model_fields
        values = {k: v for k, v in settings if k not in unused and v not in (None, ())}
        return cls(
            values, notes, {s: [_shown(tokenizer, r) for r in own] for s, own in ids.items()}
        )

    @classmethod
    def of_task(cls, settings: TransferConfig, notes: list[str], task: Task) -> "Preview":
        rates = ", ".join(f"{rate:.1%} of {split}" for split, rate in task.seen_rates.items())
        seen = [f"Seen in training, by bytes: {rates}."] if rates else []
        ids = {split: task.examples(split, EXAMPLES) for split in task.lengths}
        return cls.of(settings, notes + seen, task.tokenizer, ids, "train" in task.lengths)

    def __str__(self) -> str:
        given = " ".join(f"{name}={json.dumps(value)}" for name, value in self.settings.items())
        lines = [
            "Settings:",
            textwrap.indent(textwrap.fill(given, 98, break_on_hyphens=False), "  "),
        ]
        lines += ["Data:", *(f"  {note}" for note in self.notes)] if self.notes else []
        for split, examples in self.examples.items():
            lines += [f"From {split}, as the model gets it:", *(f"  {one}" for one in examples)]
        return "\n".join([*lines, "Nothing was run."])


def _shown(tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
    """The middle of a long one is left out. A prompt's question is at its end."""

    def text(part: list[int]) -> str:
        if is_word_level(tokenizer):
            return " ".join(tokenizer.convert_ids_to_tokens(part))
        return json.dumps(tokenizer.decode(part), ensure_ascii=False)[1:-1]

    half = _SHOWN_TOKENS // 2
    return text(ids) if len(ids) <= _SHOWN_TOKENS else f"{text(ids[:half])} […] {text(ids[-half:])}"
