"""The one way in for data: a name, a file, a folder or a Hub id becomes its splits."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from tilt_hf.config.tasks import ON_A_LANGUAGE, OWN_SOURCE
from tilt_hf.data.files.hub import HubRepo
from tilt_hf.data.files.layout import (
    ALL_SPLITS,
    UNSPLIT,
    files_by_split,
    is_program,
    split_named,
    walk,
)
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
from tilt_hf.data.files.objects import DatasetObject, TableSplit
from tilt_hf.data.files.splitting import HELD_OUT
from tilt_hf.data.files.tables import Part, has_columns
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import listed
from tilt_hf.reading import TABLES, is_table, suffix
from tilt_hf.storage import Json, file_digest
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.registry import LANGUAGES, is_language

_NAMES = [*LANGUAGES, *WIKIPEDIAS, *HUB_CORPORA, *NAMED_DATA, *NAMED_PAIRS, *NILM_TASKS]
_FILE_SUFFIXES = (*TABLES, ".txt", ".conllu")
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")

Data = str | DatasetObject  # a name or a path is a short way to give a dataset
Parts = dict[str, list[Part]]
Chooser = Callable[[list[Path]], list[Path]]  # of a folder's files, those that a task may read


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The settings that say how data is read."""

    text_column: str = "text"
    label_column: str = "label"
    input_column: str | None = None
    classes: tuple[str, ...] | None = None
    good_column: str | None = None
    bad_column: str | None = None
    paradigm_column: str | None = None
    pair_order: str | None = None
    encoding: str | None = None
    sample_by: str | None = None
    data_config: str | None = None
    source_config: str | None = None
    source_split: str = "train"
    source_revision: str | None = None

    @classmethod
    def of(cls, settings: object) -> "ReadOptions":
        values = {f.name: getattr(settings, f.name, None) for f in fields(cls)}
        given: Json = {name: value for name, value in values.items() if value is not None}
        return cls(**given)


@dataclass(frozen=True)
class Selection:
    """What to read, and which splits to hold out of the first part."""

    parts: Parts
    held_out: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class DataSource:
    """What the user's data stands for. Nothing of it has been read yet."""

    name: str  # fit to publish: no local folder is in it
    options: ReadOptions
    files: dict[str, list[Path]] = field(default_factory=dict)
    hub: HubRepo | None = None
    root: Path | None = None  # the folder that the user gave
    others: list[Path] = field(default_factory=list)  # in that folder
    is_benchmark: bool = False  # whether it is published data, which stays as it is
    tables: Mapping[str, TableSplit] = field(default_factory=dict)  # of a dataset object
    # If its rows hold token ids: each row's, by the text that they decode to.
    token_ids: Mapping[str, list[int]] | None = None

    @cached_property
    def _streams(self) -> Mapping[str, Part]:
        return self.hub.splits() if self.hub else self.tables

    @cached_property
    def parts(self) -> Parts:
        """By split, or under `UNSPLIT`. For a Hub dataset this needs the network."""
        if not (self.hub or self.tables):
            return {split: [*paths] for split, paths in self.files.items()}
        streams, wanted = self._streams, self.options.source_split
        if wanted != "train":
            require(wanted in streams, f"{self.name} has no split {wanted}: {listed(streams)}.")
            return {UNSPLIT: [streams[wanted]]}
        found: Parts = {}
        for split in ALL_SPLITS:
            names = [split] if split in streams else [n for n in streams if split_named(n) == split]
            found |= {split: [streams[name] for name in names]} if names else {}
        if found.keys() <= {"train"}:
            require(
                found or len(streams) == 1,
                f"None of the splits of {self.name} is named for training: {listed(streams)}.",
            )
            return {UNSPLIT: found.get("train") or list(streams.values())}
        return found

    def for_training(self, *, needs_test: bool = True) -> Selection:
        if UNSPLIT in self.parts:
            return Selection({"train": self.parts[UNSPLIT]}, HELD_OUT)
        for split in ("train", "test") if needs_test else ("train",):
            require(
                split in self.parts,
                f"{self.root or self.name} has no {split} split, only {' and '.join(self.parts)}. "
                + (
                    "Add that split, or give a single Dataset, which is split for you."
                    if self.tables
                    else f"Add a file with '{split}' in its name, or give one file, which is "
                    "split for you."
                ),
            )
        return Selection(self.parts, () if "validation" in self.parts else ("validation",))

    def for_scoring(self, *, held_out: bool = False) -> Selection:
        """Files with no splits are all test data. With `held_out`, they are split as for training.

        So is a Hub dataset that has only a training split.
        """
        if UNSPLIT in self.parts:
            is_split = held_out or self.hub
            return self.for_training() if is_split else Selection({"test": self.parts[UNSPLIT]})
        return Selection({split: own for split, own in self.parts.items() if split != "train"})

    def digests(self) -> dict[str, list[list[str]]]:
        if self.tables:
            return {
                split: [[".arrow", part.digest] for part in parts if isinstance(part, TableSplit)]
                for split, parts in self.parts.items()
            }
        return {s: [[suffix(p), file_digest(p)] for p in paths] for s, paths in self.files.items()}

    def version(self) -> str | None:
        """A Hub dataset's commit, or None if the Hub cannot be reached."""
        return self.hub.commit() if self.hub else ""

    def names(self, parts: Iterable[Part], most: int = 10) -> str:
        root = self.root
        return listed(
            (
                part.relative_to(root).as_posix() if root and isinstance(part, Path) else part.name
                for part in parts
            ),
            most,
        )

    def summary(self, selection: Selection, sizes: dict[str, str], is_running: bool = False) -> str:
        """What was taken for each split in `sizes`, and what was left out."""
        taken = []
        for split, size in sizes.items():
            names = self.names(selection.parts.get(split) or selection.parts["train"], 3)
            if split in selection.held_out or (split == "train" and selection.held_out):
                places = {"train": "the start of", "validation": "a later part of"}
                hashed = "most of" if split == "train" else "a fixed sample of"
                names = f"{places.get(split, 'the end of') if is_running else hashed} {names}"
            taken.append(f"{split} is {names} ({size})")
        read = set(chain.from_iterable(selection.parts.values()))
        known = chain(self.others, *self.parts.values(), self._streams.values())
        unread = [part for part in dict.fromkeys(known) if part not in read]
        return f"In {self.name}, {'; '.join(taken)}." + (
            f" Left out: {self.names(unread)}." if unread else ""
        )

    def without(self, unfit: Iterable[Path]) -> "DataSource":
        unfit = set(unfit)
        files = {
            s: [path for path in paths if path not in unfit] for s, paths in self.files.items()
        }
        return replace(self, files=files, others=sorted({*self.others, *unfit}))

    def without_descriptions(self, columns: list[str]) -> "DataSource":
        """Among files of other kinds, a table that lacks these columns only describes them."""
        files = self.files.get(UNSPLIT, [])
        is_code = 2 * sum(map(is_program, files)) > len(files)

        def is_data(path: Path) -> bool:
            try:
                return not is_code and has_columns(path, columns, self.options.encoding)
            except TiltError:
                if suffix(path) == ".json":  # it may have any shape
                    return False
                raise

        if len(set(map(suffix, files))) < 2:
            return self
        unfit = [path for path in files if is_table(path) and not is_data(path)]
        return self.without(unfit) if len(unfit) < len(files) else self


def task_for_data(task: str, data: str) -> str:
    """Return the task that `task` means on `data`. On a language, some are other tasks."""
    is_generated = data == OWN_SOURCE or (bool(data) and is_language(data))
    return ON_A_LANGUAGE[task].name if task in ON_A_LANGUAGE and is_generated else task


def resolve(data: Data, options: ReadOptions, choose: Chooser) -> DataSource:
    """Find the splits that `data` stands for. `choose` picks a task's files from a folder's."""
    if isinstance(data, DatasetObject):
        return DataSource(data.name, options, tables=data.splits)
    if hub := _hub_repo(data, options):
        return DataSource(data, options, hub=hub)
    path = Path() if data in NAMED_DATA else existing(data)
    if data not in NAMED_DATA and (saved := DatasetObject.from_disk(path, label(path))):
        return resolve(saved, options, choose)
    usual = ReadOptions()
    for name in ("data_config", "source_config", "source_split", "source_revision"):
        is_usual = getattr(options, name) == getattr(usual, name)
        require(is_usual, f"{name} is for a Hub dataset, not for {data}.")
    if data in NAMED_DATA:
        options = replace(options, encoding="utf-8")
        return DataSource(data, options, NAMED_DATA[data].files(), is_benchmark=True)
    if not path.is_dir():
        return DataSource(label(path), options, {UNSPLIT: [path]})
    found, passed_over = walk(path)
    chosen = choose([file for file in found if file.name not in _METADATA])
    require(chosen, f"{path} holds no file that this task can read.")
    files = files_by_split(path, chosen)
    others = sorted({*found, *passed_over}.difference(*files.values()))
    return DataSource(label(path), options, files, root=path, others=others)


def _hub_repo(data: str, options: ReadOptions) -> HubRepo | None:
    config, revision = options.source_config or options.data_config, options.source_revision
    if data in WIKIPEDIAS:
        dump = f"20231101.{data.removeprefix('wikipedia_')}"
        return HubRepo("wikimedia/wikipedia", config or dump, revision)
    if corpus := HUB_CORPORA.get(data):
        return HubRepo(corpus.repo, config or corpus.config, revision, corpus.file)
    path = Path(data).expanduser()
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and suffix(path) not in _FILE_SUFFIXES
    return HubRepo(data, config, revision) if is_id and not path.exists() else None


def existing(data: str) -> Path:
    path = Path(data).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(data, [name for name in _NAMES if name != data], n=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`tilt-hf list` shows the names."
        raise TiltError(
            f"{data!r} is not a known name, and there is no such file or folder. {hint}"
        )
    return path


def label(path: Path) -> str:
    """A user's file or folder in results. It can never be taken for the name of a full corpus."""
    return f"./{path.resolve().name}"
