"""Resolving what a user gave as data into the files or tables of each split."""

import difflib
import glob
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from tilt_hf.config.data_options import DATA_FILES, SPLIT_NAMES
from tilt_hf.config.tasks import ON_A_LANGUAGE, OWN_SOURCE
from tilt_hf.data.files.csv_tables import TableFormat
from tilt_hf.data.files.hub import HubRepo
from tilt_hf.data.files.layout import (
    HELD_OUT,
    NAMED_SPLITS,
    UNSPLIT,
    Files,
    files_by_split,
    is_program,
    is_readme_or_licence,
    split_named,
    walk,
)
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
from tilt_hf.data.files.objects import DatasetObject, TableSplit
from tilt_hf.data.files.refusals import Fix, error_with_fix
from tilt_hf.data.files.tables import Part, has_columns
from tilt_hf.errors import TiltError, join_names, require
from tilt_hf.reading import TABLES, file_suffix, is_table
from tilt_hf.storage import Json, file_digest
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.registry import LANGUAGES, is_language
from tilt_hf.tokens import HOLDOUT, SPLITS

_NAMES = [*LANGUAGES, *WIKIPEDIAS, *HUB_CORPORA, *NAMED_DATA, *NAMED_PAIRS, *NILM_TASKS]
_FILE_SUFFIXES = (*TABLES, ".txt", ".conllu")
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SAVED = ("dataset_dict.json", "state.json")  # one of which `save_to_disk` writes
_FOR_THE_HUB = ("data_config", "source_config", "source_split", "source_revision")

Data = str | DatasetObject  # a name or a path is a short way to give a dataset
Parts = dict[str, list[Part]]
FileChooser = Callable[[list[Path]], list[Path]]  # of a folder's files, those that a task may read


@dataclass(frozen=True, kw_only=True)
class ReadOptions(TableFormat):
    """The settings that say how data is read."""

    text_column: str = "text"
    text_pair_column: str | None = None
    label_column: str = "label"
    input_column: str | None = None
    classes: tuple[str, ...] | None = None
    good_column: str | None = None
    bad_column: str | None = None
    paradigm_column: str | None = None
    pair_order: str | None = None
    sample_by: str | None = None
    document_separator: str | None = None
    train_file: tuple[str, ...] | None = None
    validation_file: tuple[str, ...] | None = None
    test_file: tuple[str, ...] | None = None
    train_split_name: str | None = None
    validation_split_name: str | None = None
    test_split_name: str | None = None
    data_config: str | None = None
    source_config: str | None = None
    source_split: str = "train"
    source_revision: str | None = None

    @classmethod
    def of(cls, settings: object) -> "ReadOptions":
        """Collect the options from the attributes of a config, in the form that readers use."""
        values = {one.name: getattr(settings, one.name, None) for one in fields(cls)}
        given: Json = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if value is not None
        }
        if names := given.get("column_names"):
            given["column_names"] = tuple(name.strip() for name in ",".join(names).split(","))
        for name in given.keys() & {"delimiter", "document_separator"}:
            given[name] = given[name].replace(r"\t", "\t").replace(r"\n", "\n")
        delimiter = given.get("delimiter", ",")
        require(
            len(delimiter) == 1 and delimiter not in '"\r\n',
            rf"delimiter must be one character, such as ; or \t for a tab, not {delimiter!r}.",
        )
        return cls(**given)

    @property
    def named_files(self) -> dict[str, tuple[str, ...]]:
        """The files that the user has named, by split."""
        named = zip(SPLITS, DATA_FILES, strict=True)
        return {split: files for split, name in named if (files := getattr(self, name))}

    @property
    def split_names(self) -> dict[str, str]:
        """The splits of a dataset that the user has named, by the part that each plays."""
        named = zip(SPLITS, SPLIT_NAMES, strict=True)
        return {split: given for split, name in named if (given := getattr(self, name))}


@dataclass(frozen=True)
class Selection:
    """What to read for each split, and which splits to hold out of the training one."""

    parts: Parts
    held_out: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class DataSource:
    """Where the splits of a user's data are. Nothing of them has been read yet.

    Attributes:
        name: Its name in results, which has no local folder in it.
        options: How it is read.
        files: Its local files, by split or under `UNSPLIT`.
        hub: Its repository, if it is streamed from the Hub.
        root: The folder that the user gave.
        others: What else is in that folder.
        is_benchmark: Whether it is published data, which is neither reordered nor refused.
        tables: The splits of a dataset object.
        token_ids: If its rows hold token ids, each row's, by the text that they decode to.
        label_files: For each of `files` whose labels are in a second file, that file.
    """

    name: str
    options: ReadOptions
    files: Files = field(default_factory=dict)
    hub: HubRepo | None = None
    root: Path | None = None
    others: list[Path] = field(default_factory=list)
    is_benchmark: bool = False
    tables: Mapping[str, TableSplit] = field(default_factory=dict)
    token_ids: Mapping[str, list[int]] | None = None
    label_files: Mapping[Path, Path] = field(default_factory=dict)

    @cached_property
    def version(self) -> str | None:
        """A Hub dataset's commit, or None if the Hub cannot be reached. Other data has ""."""
        return self.hub.commit() if self.hub else ""

    @cached_property
    def _dataset_splits(self) -> Mapping[str, Part]:
        return self.hub.splits() if self.hub else self.tables

    @cached_property
    def parts(self) -> Parts:
        """What each split is read from, or all under `UNSPLIT`. The Hub needs the network."""
        if not (self.hub or self.tables):
            return {split: [*paths] for split, paths in self.files.items()}
        available, named = self._dataset_splits, self.options.split_names
        if self.options.source_split != "train":
            require(not named, "Give source_split or the names of the splits, not both.")
            return {UNSPLIT: [self._dataset_split(self.options.source_split)]}
        unnamed = [name for name in available if name not in named.values()]
        parts: Parts = {}
        for split in NAMED_SPLITS:
            names = [split] if split in unnamed else [n for n in unnamed if split_named(n) == split]
            if names := [named[split]] if split in named else names:
                parts[split] = list(map(self._dataset_split, names))
        if not parts and len(available) > 1:
            raise error_with_fix(
                f"None of the splits of {self.name} is named for training: "
                f"{join_names(available)}. Say which part each plays, as in:",
                dict(zip(SPLIT_NAMES[::2], available, strict=False)),
            )
        if parts.keys() <= {"train"}:
            return {UNSPLIT: parts.get("train") or list(available.values())}
        return parts

    def _dataset_split(self, name: str) -> Part:
        available = self._dataset_splits
        require(
            name in available, f"{self.name} has no split {name}, only {join_names(available)}."
        )
        return available[name]

    def for_training(self, *, needs_test: bool = True) -> Selection:
        """Select the splits of a run that trains. What is missing is held out of training.

        If there is no test split, the validation split gets the final score. It must then not
        choose the weights too, so a `HOLDOUT` split does that.
        """
        parts = self.parts
        if UNSPLIT in parts:
            return Selection({"train": parts[UNSPLIT]}, HELD_OUT)
        if "train" not in parts:
            raise self._no_training_split()
        if not needs_test and len(parts.get("test", ())) > 1 and not self.files:
            parts = {split: parts[split] for split in parts if split != "test"}
        self._require_one_each(parts)
        if "validation" not in parts:
            return Selection(
                parts, HELD_OUT if needs_test and "test" not in parts else HELD_OUT[1:]
            )
        return Selection(parts, (HOLDOUT,) if needs_test and "test" not in parts else ())

    def _no_training_split(self) -> TiltError:
        """Suggest the largest file that is like the held-out ones, or else one of those."""
        kinds = {
            (path.parent, file_suffix(path)) for paths in self.files.values() for path in paths
        }
        files = (path for path in self.others if path.is_file() and not is_readme_or_licence(path))
        alike = [path for path in files if (path.parent, file_suffix(path)) in kinds]
        if alike:
            parts: Parts = {"train": [max(alike, key=lambda path: path.stat().st_size)]}
            parts |= {split: self.parts[split] for split in SPLITS if split in self.parts}
        else:
            parts = dict(zip(("train", "test"), self.parts.values(), strict=False))
        return error_with_fix(
            f"{self.root or self.name} has no train split, only {' and '.join(self.parts)}. To "
            f"train on {self.names(parts['train'])}, pass:",
            self.fix_for(parts),
        )

    def for_scoring(self, *, held_out: bool = False) -> Selection:
        """Select the splits on which a model is scored with no training.

        Files with no splits are all test data. With `held_out` they are split as for training, and
        so is a Hub dataset that has only a training split.
        """
        if UNSPLIT in self.parts:
            is_split = held_out or self.hub
            return self.for_training() if is_split else Selection({"test": self.parts[UNSPLIT]})
        parts = {split: self.parts[split] for split in self.parts if split != "train"}
        self._require_one_each(parts)
        return Selection(parts)

    def _require_one_each(self, parts: Parts) -> None:
        """Refuse to merge splits such as `validation_matched` and `validation_mismatched`."""
        several = {split: parts[split] for split in parts if len(parts[split]) > 1}
        if several and not self.files:
            raise error_with_fix(
                f"{self.name} has several splits for {' and '.join(several)}: "
                f"{self.names(chain(*several.values()))}. Say which to use, as in:",
                self.fix_for({split: several[split][:1] for split in several}),
            )

    def fix_for(self, parts: Parts) -> Fix:
        """Return the settings that would read these parts as these splits."""
        if not self.files:
            names = {part: name for name, part in self._dataset_splits.items()}
            return {f"{split}_split_name": names[parts[split][0]] for split in parts}
        return {f"{split}_file": [self.names([part]) for part in parts[split]] for split in parts}

    def digests(self) -> dict[str, list[list[str]]]:
        """Return the suffix and the digest of each local file or table, by split."""
        if self.tables:
            return {
                split: [[".arrow", part.digest] for part in parts if isinstance(part, TableSplit)]
                for split, parts in self.parts.items()
            }

        def described(path: Path) -> list[str]:
            files = filter(None, (path, self.label_files.get(path)))
            return [file_suffix(path), *map(file_digest, files)]

        return {split: list(map(described, paths)) for split, paths in self.files.items()}

    def request(self) -> list[object]:
        """Return all that decides what is read and what is said of it, apart from `version`."""
        names = self.names(chain(self.others, *self.files.values()), most=10**9)
        content = self.hub.request() if self.hub else self.digests()
        return [self.name, names, list(self.tables), content, repr(self.options), self.is_benchmark]

    def names(self, parts: Iterable[Part], most: int = 10) -> str:
        """List parts by their names, or by their paths within the folder that the user gave."""

        def name_of(part: Part) -> str:
            if self.root and isinstance(part, Path) and part.is_relative_to(self.root):
                return part.relative_to(self.root).as_posix()
            return part.name

        return join_names(map(name_of, parts), most)

    def origins(self, selection: Selection, is_running: bool = False) -> dict[str, str]:
        """Say in words what each split of `selection` is taken from."""
        origins = {split: self.names(parts, 3) for split, parts in selection.parts.items()}
        whole = origins.get("train")
        for split in selection.held_out:
            position = "the end of" if split == selection.held_out[0] else "a later part of"
            origins[split] = f"{position if is_running else 'a fixed sample of'} {whole}"
            origins["train"] = f"{'the start of' if is_running else 'most of'} {whole}"
        return origins

    def left_out(self, selection: Selection) -> str:
        """List what `selection` does not read. A folder none of whose files is read is one item."""
        read = set(chain.from_iterable(selection.parts.values()))
        known = chain(self.others, *self.parts.values(), self._dataset_splits.values())
        used_folders = {f for part in read if isinstance(part, Path) for f in part.parents}

        def outermost(part: Part) -> Part:
            while self.root and isinstance(part, Path) and self.root in part.parents[1:]:
                if part.parent in used_folders:
                    break
                part = part.parent
            return part

        return self.names(dict.fromkeys(outermost(part) for part in known if part not in read))

    def without(self, unfit: Iterable[Path]) -> "DataSource":
        """Return the same data with these files left out."""
        unfit = set(unfit)
        files = {
            split: [path for path in paths if path not in unfit]
            for split, paths in self.files.items()
        }
        return replace(self, files=files, others=sorted({*self.others, *unfit}))

    def without_descriptions(self, columns: list[str]) -> "DataSource":
        """Leave out tables that lack these columns, where they lie among files of other kinds."""
        files = self.files.get(UNSPLIT, [])
        if len(set(map(file_suffix, files))) < 2 or self.options.named_files:
            return self
        is_code = 2 * sum(map(is_program, files)) > len(files)

        def is_data(path: Path) -> bool:
            try:
                return not is_code and has_columns(path, columns, self.options)
            except TiltError:
                if file_suffix(path) == ".json":  # it may have any shape
                    return False
                raise

        unfit = [path for path in files if is_table(path) and not is_data(path)]
        return self.without(unfit) if len(unfit) < len(files) else self


def describe_splits(
    name: str, origins: Mapping[str, str], sizes: Mapping[str, str], left_out: str
) -> str:
    """Return the note that says what was read for each split in `sizes`, and what was not."""
    taken = "; ".join(f"{split} is {origins[split]} ({size})" for split, size in sizes.items())
    return f"In {name}, {taken}." + (f" Left out: {left_out}." if left_out else "")


def task_for_data(task: str, data: str) -> str:
    """Return the task that `task` means on `data`. On a language, some are other tasks."""
    is_generated = data == OWN_SOURCE or (bool(data) and is_language(data))
    return ON_A_LANGUAGE[task].name if task in ON_A_LANGUAGE and is_generated else task


def resolve(data: Data, options: ReadOptions, choose: FileChooser) -> DataSource:
    """Find the splits that `data` stands for. `choose` picks a task's files from a folder's."""
    if isinstance(data, str) and (hub := _hub_repo(data, options)):
        return DataSource(data, options, hub=hub)
    path = None if isinstance(data, DatasetObject) or data in NAMED_DATA else existing_path(data)
    if path and any((path / mark).is_file() for mark in _SAVED) and any(path.glob("**/*.arrow")):
        data, path = DatasetObject.from_disk(path, data_label(path)), None
    require(
        not options.named_files or (path and path.is_dir()),
        f"train_file, validation_file and test_file name files in a folder, and {data} is not "
        "one. Leave it out, or give their folder instead.",
    )
    if isinstance(data, DatasetObject):
        return DataSource(data.name, options, tables=data.splits)
    usual = ReadOptions()
    for name in (*_FOR_THE_HUB, *SPLIT_NAMES):
        cure = f" Name its files with --{name.replace('split_name', 'file')}." * (
            name in SPLIT_NAMES
        )
        is_usual = getattr(options, name) == getattr(usual, name)
        require(is_usual, f"{name} is for a Hub dataset, not for {data}.{cure}")
    if path is None:
        options = replace(options, encoding="utf-8")
        return DataSource(data, options, NAMED_DATA[data].files(), is_benchmark=True)
    if not path.is_dir():
        return DataSource(data_label(path), options, {UNSPLIT: [path]})
    if options.named_files:
        return _named_files(path, options, choose)
    everything, passed_over = walk(path)
    files = files_by_split(path, _chosen(path, everything, choose))
    files = {split: _without_links_to_each_other(paths) for split, paths in files.items()}
    others = sorted({*everything, *passed_over}.difference(*files.values()))
    return DataSource(data_label(path), options, files, root=path, others=others)


def _without_links_to_each_other(files: list[Path]) -> list[Path]:
    real = {path.resolve() for path in files if not path.is_symlink()}
    return [path for path in files if not (path.is_symlink() and path.resolve() in real)]


def _chosen(folder: Path, files: list[Path], choose: FileChooser) -> list[Path]:
    chosen = choose([file for file in files if file.name not in _METADATA])
    names = join_names(path.name for path in files)
    require(
        chosen,
        f"{folder} holds no file that this task can read"
        + (f", only {names}. Name the right ones with --train_file." if files else "."),
    )
    return chosen


def _named_files(folder: Path, options: ReadOptions, choose: FileChooser) -> DataSource:
    """Take exactly the files, folders and patterns that the user has named for each split."""

    def files_of(name: str) -> list[Path]:
        if (folder / name).is_file():
            return [folder / name]
        matches = [name] if (folder / name).exists() else glob.glob(name, root_dir=folder)  # noqa: PTH207
        require(matches, f"There is no file {name} in {folder.resolve()}.")
        paths = [folder / match for match in sorted(matches)]
        files = [file for path in paths for file in (walk(path)[0] if path.is_dir() else [path])]
        return _chosen(
            folder / name, [file for file in files if not is_readme_or_licence(file)], choose
        )

    files = {
        split: list(dict.fromkeys(chain.from_iterable(map(files_of, names))))
        for split, names in options.named_files.items()
    }
    first = next(iter(files.values()))
    name = data_label(first[0] if folder.samefile(Path.cwd()) else folder)
    return DataSource(
        name, options, {UNSPLIT: first} if [*files] == ["train"] else files, root=folder
    )


def _hub_repo(data: str, options: ReadOptions) -> HubRepo | None:
    config, revision = options.source_config or options.data_config, options.source_revision
    files = {split: list(names) for split, names in options.named_files.items()} or None
    if data in WIKIPEDIAS:
        dump = f"20231101.{data.removeprefix('wikipedia_')}"
        return HubRepo("wikimedia/wikipedia", config or dump, revision, data_files=files)
    if corpus := HUB_CORPORA.get(data):
        return HubRepo(corpus.repo, config or corpus.config, revision, corpus.file, files)
    path = Path(data).expanduser()
    is_id = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", data) and file_suffix(path) not in _FILE_SUFFIXES
    return HubRepo(data, config, revision, None, files) if is_id and not path.exists() else None


def existing_path(data: str) -> Path:
    """Return `data` as a path, or refuse it with the known names that are closest to it."""
    path = Path(data).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(data, [name for name in _NAMES if name != data], n=3)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`tilt-hf list` shows the names."
        raise TiltError(
            f"{data!r} is not a known name, and there is no such file or folder. {hint}"
        )
    return path


def data_label(path: Path) -> str:
    """Return the name of a user's file or folder in results, which no named corpus has."""
    return f"./{path.resolve().name}"
