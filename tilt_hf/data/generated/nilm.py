"""Defines the dataset `nilm`, which has one config for each generated classification task."""

from typing import Any, ClassVar, Self

import datasets
import pyarrow as pa

from tilt_hf.data.audit import audit_splits
from tilt_hf.data.generated.config import GeneratedConfig, Shard, size_or_default
from tilt_hf.data.labelled import nilm_splits
from tilt_hf.errors import require
from tilt_hf.storage import Json
from tilt_hf.synthetic.nilm.examples import MAX_EXAMPLES, NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, describe_task


class NilmConfig(GeneratedConfig):
    """One generated classification task with its seed and split sizes, as a dataset config."""

    repo = "nilm"
    names: ClassVar = list(NILM_TASKS)
    published_names: ClassVar = names
    about: ClassVar = {
        "title": "NILM: classification tasks that need no language",
        "summary": "These are the tasks of Madasu & Srivastava (2022), generated anew from their "
        "definitions. The classes are balanced, and no input is in two splits. In a config whose "
        "name ends in `_hard`, each negative example is a positive one with one small change, and "
        "the split `test_long` has longer inputs than any in training.",
        "columns": {
            "text": "The problem as a short English question.",
            "input": "The problem without the question, with spaces between its symbols.",
            "label": "The class. In a yes/no task, 1 means yes.",
        },
        "method": "The figures come from `tilt-hf audit`. A shortcut is a simple feature of "
        "`input`, such as its length. Its score is the test accuracy of a standard scikit-learn "
        "classifier that sees only that feature.",
        "tasks": ["text-classification"],
    }
    shard_rows = MAX_EXAMPLES

    def __init__(self, examples: NilmExamples, sizes: dict[str, int]) -> None:
        self.name = examples.name
        self.examples = examples
        self.sizes = sizes
        self.description = describe_task(self.name, examples.task)
        text = datasets.Value("string")
        label = datasets.ClassLabel(names=list(examples.task.classes))
        self.features = datasets.Features({"text": text, "input": text, "label": label})

    @classmethod
    def from_name(
        cls,
        name: str,
        num_sentences: int | None = None,
        num_held_out: int | None = None,
        **settings: Any,
    ) -> Self:
        given = {key: value for key, value in settings.items() if value is not None}
        examples = NilmExamples(name, given.pop("seed", 0))
        require(
            not given,
            "A NILM task takes only the sizes of its splits and a seed. Remove "
            f"{', '.join(given)}.",
        )
        sizes = {
            split: size_or_default(size, num_sentences, "The training size")
            if split == "train"
            else size_or_default(size, num_held_out, "num_held_out")
            for split, size in examples.sizes.items()
        }
        require(
            max(sizes.values()) <= MAX_EXAMPLES,
            f"A split of a NILM task may have at most {MAX_EXAMPLES:,} examples, but "
            f"{max(sizes.values()):,} were requested.",
        )
        return cls(examples, sizes)

    def settings(self) -> Json:
        task = self.examples.task
        code = {"sha256": task.sha256, "helpers_sha256": task.helpers_sha256}
        return {"seed": self.examples.seed} | (code if task.sha256 else {})

    def table(self, shard: Shard) -> pa.Table:
        # Use a new generator each time, because `datasets` may ask for shards from several threads.
        rows = NilmExamples(self.examples.requested_name, self.examples.seed).rows(
            shard.split, shard.start, shard.stop
        )
        return pa.Table.from_pylist(rows, self.features.arrow_schema)

    def statistics(self) -> dict[str, float | None]:
        report = audit_splits(nilm_splits(self.examples, self.sizes), self.examples.task)
        test = report["splits"]["test"]
        flaws = {
            "wrong labels": test["wrong_labels"],
            "test inputs in train": test["also_in_train"],
        }
        return flaws | {"conflicting inputs": report["conflicting_inputs"]} | report["shortcuts"]
