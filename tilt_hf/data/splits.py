"""From the `--data` that a user gave to training, validation and test examples."""

import difflib
import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from tilt_hf.data.named import NAMED_DATA
from tilt_hf.errors import TiltError, require
from tilt_hf.tokens import SPLITS

Example = TypeVar("Example")

_MARKS = {"train": ("train",), "validation": ("valid", "dev"), "test": ("test",)}
_HELD_OUT = 0.1  # of one file, for validation and again for test


@dataclass(frozen=True)
class Splits(Generic[Example]):
    """`name` has no folders in it, so that it can be published."""

    name: str
    examples: dict[str, list[Example]]

    def describe(self, content: Callable[[Example], str]) -> dict[str, Any]:
        """What identifies the data: its examples, not the bytes or the paths that held them."""
        return {
            "name": self.name,
            "sha256": {
                split: digest(map(content, examples)) for split, examples in self.examples.items()
            },
            "examples": {split: len(examples) for split, examples in self.examples.items()},
        }


def digest(texts: Iterable[str]) -> str:
    running = hashlib.sha256()
    for text in texts:
        running.update(text.encode() + b"\n")
    return running.hexdigest()


def load_splits(
    data: str, task: str, read: Callable[[Path], Iterable[Example]], text: Callable[[Example], str]
) -> Splits[Example]:
    """Named data, a folder of splits, or one file. `text` is what the model sees of an example."""
    if data in NAMED_DATA:
        named = NAMED_DATA[data]
        require(named.task == task, f"{data} is data for the task {named.task}, not for {task}.")
        name, files = data, named.files()
    else:
        path = existing(data, NAMED_DATA)
        if not path.is_dir():
            return Splits(label(path), split_one_file(read_all([path], read), text, path))
        name, files = label(path), split_files(path)
        for split in SPLITS:
            require(
                split in files,
                f"{path} has no file with {' or '.join(map(repr, _MARKS[split]))} in its name. "
                "A folder needs training, validation and test files; one file is split for you.",
            )
    return Splits(name, {split: read_all(files[split], read) for split in SPLITS})


def held_out_splits(
    data: str | None,
    own_data: str,
    own_identity: dict[str, Any],
    task: str,
    read: Callable[[Path], Iterable[Example]],
    text: Callable[[Example], str],
    content: Callable[[Example], str],
) -> Splits[Example]:
    """What to score a finished run on: `data`, or else the data that it was trained with.

    A file that the run has not seen is all test data. A folder needs no training file.
    """

    def is_own(splits: Splits[Example]) -> bool:
        return bool(splits.describe(content)["sha256"] == own_identity["sha256"])

    if data is None or data in NAMED_DATA:
        splits = load_splits(data or own_data, task, read, text)
        require(
            data or is_own(splits),
            f"{own_data} has changed since this run. Pass it as --data to score it as it is now.",
        )
    elif (path := existing(data, NAMED_DATA)).is_dir():
        files = split_files(path)
        files.pop("train", None)
        require(files, f"{path} has no file with 'valid', 'dev' or 'test' in its name.")
        splits = Splits(label(path), {split: read_all(files[split], read) for split in files})
    else:
        examples = read_all([path], read)
        splits = Splits(label(path), {"test": examples})
        if len(examples) == sum(own_identity["examples"].values()):
            divided = Splits(label(path), split_one_file(examples, text, path))
            splits = divided if is_own(divided) else splits
    return Splits(splits.name, {s: splits.examples[s] for s in SPLITS[1:] if s in splits.examples})


def label(path: Path) -> str:
    """A user's file or folder in results. It can never be taken for the name of a full corpus."""
    return f"./{path.resolve().name}"


def existing(data: str, names: Iterable[str]) -> Path:
    path = Path(data).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(data, list(names), n=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`tilt-hf list` shows the names."
        raise TiltError(
            f"{data!r} is not a known name, and there is no such file or folder. {hint}"
        )
    return path


def read_all(paths: Sequence[Path], read: Callable[[Path], Iterable[Example]]) -> list[Example]:
    examples: list[Example] = []
    for path in paths:
        before = len(examples)
        examples.extend(read(path))
        require(len(examples) > before, f"{path} is empty: it holds no examples.")
    return examples


def split_files(folder: Path) -> dict[str, list[Path]]:
    """The files of `folder` by the split in their names. Several for one split are its shards."""
    files: dict[str, list[Path]] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and (split := _split_of(path)):
            files.setdefault(split, []).append(path)
    for split, paths in files.items():
        require(
            len({re.sub(r"\d+", "", path.name) for path in paths}) == 1,
            f"{folder} has several files for {split}: {', '.join(path.name for path in paths)}. "
            "Keep one, or name shards alike but for their numbers.",
        )
    return files


def _split_of(path: Path) -> str | None:
    name = path.name.lower()
    for before in ("(?<![a-z])", ""):  # "latest_train" is for training; so is "ptbtrain"
        found = [
            split
            for split, marks in _MARKS.items()
            if re.search(f"{before}({'|'.join(marks)})", name)
        ]
        require(len(found) < 2, f"The name of {path} could mean {' or '.join(found)}. Rename it.")
        if found:
            return found[0]
    return None


def split_one_file(
    examples: list[Example], text: Callable[[Example], str], path: Path
) -> dict[str, list[Example]]:
    """80/10/10 by a hash of the text: no seed changes it, and copies stay in one split."""
    distinct = sorted({text(example) for example in examples}, key=lambda text: digest([text]))
    require(
        len(distinct) >= len(SPLITS),
        f"{path} has only {len(distinct)} different examples, too few to split in three.",
    )
    size = max(1, round(_HELD_OUT * len(distinct)))
    held_out = dict.fromkeys(distinct[:size], "test")
    held_out |= dict.fromkeys(distinct[size : 2 * size], "validation")
    splits: dict[str, list[Example]] = {split: [] for split in SPLITS}
    for example in examples:
        splits[held_out.get(text(example), "train")].append(example)
    return splits
