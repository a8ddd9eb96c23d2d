"""This module exports the NILM benchmark for lm-evaluation-harness's `--include_path`.

NILM is a set of generated classification tasks that need no language, such as arithmetic.
"""

from collections.abc import Sequence
from pathlib import Path

import yaml

from tilt_hf.data.generated.config import GeneratedConfig
from tilt_hf.errors import require
from tilt_hf.hub.export import export
from tilt_hf.storage import Json, write_text, writing_to
from tilt_hf.tokens import ANSWER, BETWEEN_SHOTS, LONG

# An export into an existing folder compares this file byte for byte, so its text must not change.
_LOADER = '''"""Reads a task's files from beside this one, wherever the folder has been moved to."""

import json
from pathlib import Path

from datasets import Dataset


def load(folder, **_):
    files = (Path(__file__).parent / folder).glob("*.jsonl")
    rows = {path.stem: map(json.loads, path.read_text("utf-8").splitlines()) for path in files}
    return {split: Dataset.from_list(list(part)) for split, part in rows.items()}
'''


def export_tasks(configs: Sequence[GeneratedConfig], folder: Path) -> list[str]:
    """Write generated classification tasks for lm-evaluation-harness, and return their names.

    Each task gets its data and a YAML file. All are tagged with the benchmark's name, so `--tasks
    nilm` runs them together. If a task has an extra test split with longer inputs, that split
    becomes a second task, whose name ends in `_long`.
    """
    files = {"nilm_data.py": _LOADER}
    for data in configs:
        require(
            "label" in data.features,
            f"{data.name} is a language, and the format lm-eval is only for NILM tasks. Choose "
            "another format.",
        )
        export(data, folder / data.name, "jsonl")
        for split in [split for split in ("test", LONG) if split in data.sizes]:
            name = f"nilm_{data.name}{split.removeprefix('test')}"
            described = yaml.safe_dump(_task(name, data, split), sort_keys=False)
            files[f"{name}.yaml"] = f"{described}custom_dataset: !function nilm_data.load\n"
    with writing_to(folder):
        for name, text in files.items():
            is_free = not (folder / name).exists() or (folder / name).read_bytes() == text.encode()
            require(is_free, f"{folder / name} exists already. Use another output_dir.")
            write_text(folder / name, text)
    return [name.removesuffix(".yaml") for name in files if name.endswith(".yaml")]


def _task(name: str, data: GeneratedConfig, split: str) -> Json:
    return {
        "task": name,
        "tag": ["nilm"],
        "dataset_kwargs": {"folder": data.name},
        "output_type": "multiple_choice",
        "test_split": split,
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "fewshot_delimiter": BETWEEN_SHOTS,
        "doc_to_text": "{{text}}" + ANSWER,
        "doc_to_target": "label",
        "doc_to_choice": list(data.features["label"].names),
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        "metadata": {"version": 1},
    }
