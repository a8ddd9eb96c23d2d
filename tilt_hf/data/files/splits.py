"""From the `--data` that a user gave to training, validation and test examples."""

import difflib
import hashlib
import re
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import listed, note
from tilt_hf.reading import content_digest, suffix, text_digest
from tilt_hf.settings.tasks import TaskSpec
from tilt_hf.storage import file_digest
from tilt_hf.tokens import LONG, SPLITS

Example = TypeVar("Example")

ALL_SPLITS = (*SPLITS, LONG)
_SPLIT_WORDS = {"train": ("train",), "validation": ("valid", "dev"), "test": ("test",)}
_HELD_OUT = 0.1  # of one file, for validation and again for test


@dataclass(frozen=True)
class Splits(Generic[Example]):
    """`identity` depends on the examples alone, and not on their files' bytes or paths."""

    examples: dict[str, list[Example]]
    identity: dict[str, Any]
    fingerprints: dict[str, NDArray[np.uint64]]  # of each example's text, to find copies by
    held_out_files: set[str]  # digests of the files with held-out examples, and of their text


@dataclass(frozen=True)
class Reader(Generic[Example]):
    """How a task reads its files."""

    task: TaskSpec
    read: Callable[[Path, str | None], Iterable[Example]]  # a file, in an encoding
    text: Callable[[Example], str]  # what the model sees of an example
    content: Callable[[Example], str]  # that, and its answer
    encoding: str | None = None
    _texts: dict[Path, str] = field(default_factory=dict)  # the digest of each file's text

    @property
    def suffix(self) -> str | None:
        return self.task.data_format.suffix if self.task.data_format else None

    def load(self, data: str) -> Splits[Example]:
        """Named data, a folder of splits, or one file."""
        if data in NAMED_DATA:
            NAMED_DATA[data].require_task(self.task)
            return replace(self, encoding="utf-8")._from_files(data, NAMED_DATA[data].files())
        path = existing(data, NAMED_DATA)
        if not path.is_dir():
            return self.to_splits(
                label(path), divide(self.read_all([path]), self.text, path), [path]
            )
        files = split_files(path, self.suffix)
        require_splits(path, files)
        note_unread(path, files)
        return self._from_files(label(path), files)

    def held_out(self, data: str | None, own: str, own_identity: dict[str, Any]) -> Splits[Example]:
        """What to score a finished run on: `data`, or else `own`, which it was trained with.

        A file that the run has not seen is all test data. A folder needs no training file.
        """
        if data is None or data in NAMED_DATA:
            splits = self.load(data or own)
            require(
                data or splits.identity["sha256"] == own_identity["sha256"],
                f"{own} has changed since this run. Restore it, or give other --data.",
            )
        elif (path := existing(data, NAMED_DATA)).is_dir():
            files = {
                split: paths
                for split, paths in split_files(path, self.suffix).items()
                if split != "train"
            }
            require(files, f"{path} has no file with 'valid', 'dev' or 'test' in its name.")
            splits = self._from_files(label(path), files)
        else:
            examples = self.read_all([path])
            splits = self.to_splits(label(path), {"test": examples}, [path])
            if len(examples) == sum(own_identity["examples"].values()):
                divided = self.to_splits(label(path), divide(examples, self.text, path), [path])
                splits = divided if divided.identity["sha256"] == own_identity["sha256"] else splits
        splits.examples.pop("train", None)
        splits.fingerprints.pop("train", None)
        return splits

    def _from_files(self, name: str, files: dict[str, list[Path]]) -> Splits[Example]:
        examples = {split: self.read_all(files[split]) for split in ALL_SPLITS if split in files}
        held_out = [path for split in ALL_SPLITS[1:] for path in files.get(split, [])]
        return self.to_splits(name, examples, held_out)

    def to_splits(
        self, name: str, examples: dict[str, list[Example]], held_out: list[Path]
    ) -> Splits[Example]:
        digests = {split: _digest(map(self.content, part)) for split, part in examples.items()}
        sizes = {split: len(part) for split, part in examples.items()}
        fingerprints = {
            split: np.array([int(_digest([self.text(one)])[:16], 16) for one in part], np.uint64)
            for split, part in examples.items()
        }
        identity = {"name": name, "sha256": digests, "examples": sizes}
        files = ((file_digest(p), content_digest(p) or "", self._texts[p]) for p in held_out)
        return Splits(examples, identity, fingerprints, set(chain.from_iterable(files)))

    def read_all(self, paths: Sequence[Path]) -> list[Example]:
        examples: list[Example] = []
        for path in paths:
            before = len(examples)
            examples.extend(self.read(path, self.encoding))
            require(len(examples) > before, f"{path} is empty: it holds no examples.")
            self._texts[path] = text_digest(map(self.text, examples[before:]))
        if len(paths) > 1:
            note(f"These files are joined into one split: {listed(p.name for p in paths)}.")
        return examples


def divide(
    examples: list[Example], text: Callable[[Example], str], path: Path
) -> dict[str, list[Example]]:
    """80/10/10 by a hash of the text: no seed changes it, and copies stay in one split."""
    distinct = sorted(set(map(text, examples)), key=lambda seen: _digest([seen]))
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


def _digest(texts: Iterable[str]) -> str:
    running = hashlib.sha256()
    for text in texts:
        running.update(text.encode() + b"\n")
    return running.hexdigest()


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


def split_files(folder: Path, preferred: str | None = None) -> dict[str, list[Path]]:
    """The files of `folder` by the split in their names. Several for one split are its shards."""
    files: dict[str, list[Path]] = {}
    found = sorted(folder.iterdir())
    for path in [path for path in found if suffix(path) == preferred] or found:
        if path.is_file() and not path.name.startswith(".") and (split := _split_of(path)):
            files.setdefault(split, []).append(path)
    for split, paths in files.items():
        require(
            len({re.sub(r"\d+", "", path.name) for path in paths}) == 1,
            f"{folder} has several files for {split}: {', '.join(path.name for path in paths)}. "
            "Keep one, or name shards alike but for their numbers.",
        )
    return files


def note_unread(folder: Path, files: dict[str, list[Path]]) -> None:
    read = set(chain.from_iterable(files.values()))
    others = [p for p in sorted(folder.iterdir()) if p not in read and not p.name.startswith(".")]
    if others:
        note(f"Not read in {label(folder)}: {listed(path.name for path in others)}.")


def require_splits(folder: Path, found: Container[str], wanted: Iterable[str] = SPLITS) -> None:
    for split in wanted:
        require(
            split in found,
            f"{folder} has no file with {' or '.join(map(repr, _SPLIT_WORDS[split]))} in its name. "
            "A folder needs training, validation and test files; one file is split for you.",
        )


def _split_of(path: Path) -> str | None:
    name = path.name.lower()
    if LONG in name:
        return LONG
    for before in ("(?<![a-z])", ""):  # "latest_train" is for training; so is "ptbtrain"
        found = [
            split
            for split, words in _SPLIT_WORDS.items()
            if re.search(f"{before}({'|'.join(words)})", name)
        ]
        require(len(found) < 2, f"The name of {path} could mean {' or '.join(found)}. Rename it.")
        if found:
            return found[0]
    return None
