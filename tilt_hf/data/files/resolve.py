"""This module finds the files or tables of each split in the data that a user has given."""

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

_KNOWN_NAMES = [*LANGUAGES, *WIKIPEDIAS, *HUB_CORPORA, *NAMED_DATA, *NAMED_PAIRS, *NILM_TASKS]
_FILE_SUFFIXES = (*TABLES, ".txt", ".conllu")
_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SAVE_TO_DISK_FILES = ("dataset_dict.json", "state.json")
_HUB_SETTINGS = ("data_config", "source_config", "source_split", "source_revision")

Data = str | DatasetObject  # a known name, a path, a Hub id or a dataset object
Parts = dict[str, list[Part]]
FileChooser = Callable[[list[Path]], list[Path]]  # picks the files that a task can read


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
        """Build the reading options from the attributes of a run's settings."""
        values = {option.name: getattr(settings, option.name, None) for option in fields(cls)}
        options: Json = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if value is not None
        }
        if names := options.get("column_names"):
            options["column_names"] = tuple(name.strip() for name in ",".join(names).split(","))
        for name in options.keys() & {"delimiter", "document_separator"}:
            options[name] = options[name].replace(r"\t", "\t").replace(r"\n", "\n")
        delimiter = options.get("delimiter", ",")
        require(
            len(delimiter) == 1 and delimiter not in '"\r\n',
            rf"delimiter must be one character, such as ; or \t for a tab, not {delimiter!r}.",
        )
        return cls(**options)

    @property
    def named_files(self) -> dict[str, tuple[str, ...]]:
        """The files that the user has named with `train_file` and the like, by split."""
        named = zip(SPLITS, DATA_FILES, strict=True)
        return {split: files for split, name in named if (files := getattr(self, name))}

    @property
    def split_names(self) -> dict[str, str]:
        """The user's names for a dataset's splits, from `train_split_name` and the like."""
        named = zip(SPLITS, SPLIT_NAMES, strict=True)
        return {split: value for split, name in named if (value := getattr(self, name))}


@dataclass(frozen=True)
class Selection:
    """The files or tables to read for each split, and the splits that the data lacks.

    Each split in `held_out`, such as `validation`, is made by taking rows from the training data.
    """

    parts: Parts
    held_out: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class DataSource:
    """A description of where a user's data is. None of its rows has been read yet.

    Attributes:
        name: The data's name in results. It never includes the path of a local folder.
        options: The settings that say how the data is read.
        files: The local files by split, or all under `UNSPLIT` if the data has no splits.
        hub: The repository, if the data is streamed from the Hub.
        root: The folder that the user gave.
        others: The paths in that folder that are not read.
        is_benchmark: Whether this is a published benchmark. Its rows keep their order, and are not
            checked for a user's mistakes.
        tables: The splits, if the data is a dataset object.
        token_ids: If the rows hold token ids, a mapping from each row's decoded text to its ids.
        label_files: A mapping from each file whose labels are in a second file to that file.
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
        """The commit of a Hub dataset, None if the Hub cannot be reached, or "" for local data."""
        return self.hub.commit() if self.hub else ""

    @cached_property
    def _dataset_splits(self) -> Mapping[str, Part]:
        return self.hub.splits() if self.hub else self.tables

    @cached_property
    def parts(self) -> Parts:
        """The files or tables of each split, or all under `UNSPLIT` if the data has no splits.

        For a Hub dataset, this needs the network.
        """
        if not (self.hub or self.tables):
            return {split: [*paths] for split, paths in self.files.items()}
        available = self._dataset_splits
        named = self.options.split_names
        if self.options.source_split != "train":
            require(
                not named,
                "source_split cannot be combined with train_split_name, validation_split_name or "
                "test_split_name. Give one or the other, not both.",
            )
            return {UNSPLIT: [self._dataset_split(self.options.source_split)]}
        unnamed = [name for name in available if name not in named.values()]
        parts: Parts = {}
        for split in NAMED_SPLITS:
            names = [split] if split in unnamed else [n for n in unnamed if split_named(n) == split]
            if names := [named[split]] if split in named else names:
                parts[split] = list(map(self._dataset_split, names))
        if not parts and len(available) > 1:
            raise error_with_fix(
                f"None of the splits of {self.name} has a usual name such as train or test. Its "
                f"splits are {join_names(available)}. Say which to use for what, as in:",
                dict(zip(SPLIT_NAMES[::2], available, strict=False)),
            )
        if parts.keys() <= {"train"}:
            return {UNSPLIT: parts.get("train") or list(available.values())}
        return parts

    def _dataset_split(self, name: str) -> Part:
        available = self._dataset_splits
        require(
            name in available,
            f"{self.name} has no split {name}. Its splits are {join_names(available)}.",
        )
        return available[name]

    def for_training(self, *, needs_test: bool = True) -> Selection:
        """Select the splits for a run that trains. Missing ones are taken from the training rows.

        If there is no test split, the final score is measured on the validation split. Choosing the
        best checkpoint on that split too would inflate the score, so an extra split (`HOLDOUT`) is
        taken from the training rows for that choice.
        """
        parts = self.parts
        if UNSPLIT in parts:
            return Selection({"train": parts[UNSPLIT]}, HELD_OUT)
        if "train" not in parts:
            raise self._no_training_split_error()
        if not needs_test and len(parts.get("test", ())) > 1 and not self.files:
            parts = {split: parts[split] for split in parts if split != "test"}
        self._require_one_each(parts)
        if "validation" not in parts:
            return Selection(
                parts, HELD_OUT if needs_test and "test" not in parts else HELD_OUT[1:]
            )
        return Selection(parts, (HOLDOUT,) if needs_test and "test" not in parts else ())

    def _no_training_split_error(self) -> TiltError:
        """Return an error that suggests what to train on when the data has no training split.

        It suggests the largest unused file that has the same folder and suffix as the validation or
        test files. If there is none, it suggests training on one of the existing splits.
        """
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
        """Select the splits on which a model is scored without any training.

        Files that have no splits are all test data, unless `held_out` is true. Then they are split
        as they would be for training. A Hub dataset that has only a training split is always split
        in that way.
        """
        if UNSPLIT in self.parts:
            is_split = held_out or self.hub
            return self.for_training() if is_split else Selection({"test": self.parts[UNSPLIT]})
        parts = {split: self.parts[split] for split in self.parts if split != "train"}
        self._require_one_each(parts)
        return Selection(parts)

    def _require_one_each(self, parts: Parts) -> None:
        """Raise an error if several splits of a dataset would be merged into one.

        MNLI's `validation_matched` and `validation_mismatched` are an example.
        """
        several = {split: parts[split] for split in parts if len(parts[split]) > 1}
        if several and not self.files:
            raise error_with_fix(
                f"{self.name} has several splits for {' and '.join(several)}: "
                f"{self.names(chain(*several.values()))}. Say which to use, as in:",
                self.fix_for({split: several[split][:1] for split in several}),
            )

    def fix_for(self, parts: Parts) -> Fix:
        """Return the settings that a user would pass to read `parts` as the data's splits."""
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

        def suffix_and_digests(path: Path) -> list[str]:
            files = filter(None, (path, self.label_files.get(path)))
            return [file_suffix(path), *map(file_digest, files)]

        return {split: list(map(suffix_and_digests, paths)) for split, paths in self.files.items()}

    def request(self) -> list[object]:
        """Return the values that, with `version`, form the cache key of this data."""
        names = self.names(chain(self.others, *self.files.values()), limit=10**9)
        content = self.hub.request() if self.hub else self.digests()
        return [self.name, names, list(self.tables), content, repr(self.options), self.is_benchmark]

    def names(self, parts: Iterable[Part], limit: int = 10) -> str:
        """Join the names of files or tables for a message. Paths are relative to `root`."""

        def name_of(part: Part) -> str:
            if self.root and isinstance(part, Path) and part.is_relative_to(self.root):
                return part.relative_to(self.root).as_posix()
            return part.name

        return join_names(map(name_of, parts), limit)

    def origins(self, selection: Selection, is_running: bool = False) -> dict[str, str]:
        """Describe where each split comes from, such as "a fixed sample of reviews.csv"."""
        origins = {split: self.names(parts, 3) for split, parts in selection.parts.items()}
        whole = origins.get("train")
        for split in selection.held_out:
            position = "the end of" if split == selection.held_out[0] else "a later part of"
            origins[split] = f"{position if is_running else 'a fixed sample of'} {whole}"
            origins["train"] = f"{'the start of' if is_running else 'most of'} {whole}"
        return origins

    def left_out(self, selection: Selection) -> str:
        """List the files and splits that `selection` does not read, for a message.

        If none of a subfolder's files is read, only the subfolder is listed.
        """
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

    def without(self, excluded: Iterable[Path]) -> "DataSource":
        """Return the same data with these files left out."""
        excluded = set(excluded)
        files = {
            split: [path for path in paths if path not in excluded]
            for split, paths in self.files.items()
        }
        return replace(self, files=files, others=sorted({*self.others, *excluded}))

    def without_descriptions(self, columns: list[str]) -> "DataSource":
        """Leave out tables that lack `columns`, if the folder mixes files of several types.

        Such tables are usually metadata that is shipped beside the data.
        """
        files = self.files.get(UNSPLIT, [])
        if len(set(map(file_suffix, files))) < 2 or self.options.named_files:
            return self
        is_code = 2 * sum(map(is_program, files)) > len(files)

        def is_data(path: Path) -> bool:
            try:
                return not is_code and has_columns(path, columns, self.options)
            except TiltError:
                if file_suffix(path) == ".json":  # A JSON file of metadata may have any structure.
                    return False
                raise

        excluded = [path for path in files if is_table(path) and not is_data(path)]
        return self.without(excluded) if len(excluded) < len(files) else self


def describe_splits(
    name: str, origins: Mapping[str, str], sizes: Mapping[str, str], left_out: str
) -> str:
    """Return a message that says where each split came from, and which files were not read."""
    descriptions = "; ".join(
        f"{split} is {origins[split]} ({size})" for split, size in sizes.items()
    )
    return f"In {name}, {descriptions}." + (f" Left out: {left_out}." if left_out else "")


def task_for_data(task: str, data: str) -> str:
    """Return the name of the task to run when a user asks for `task` on `data`.

    This is `task` itself, unless `data` is an artificial language or the model's own pretraining
    data, and the task has a separate version for such data.
    """
    is_generated = data == OWN_SOURCE or (bool(data) and is_language(data))
    return ON_A_LANGUAGE[task].name if task in ON_A_LANGUAGE and is_generated else task


def resolve(data: Data, options: ReadOptions, choose: FileChooser) -> DataSource:
    """Find the files or tables of each split of `data`, without reading any rows.

    Args:
        data: A known name, a path, a Hub id or a dataset object.
        options: The settings that say how the data is read.
        choose: A function that picks, from a folder's files, those that the task can read.
    """
    if isinstance(data, str) and (hub := _hub_repo(data, options)):
        return DataSource(data, options, hub=hub)
    path = None if isinstance(data, DatasetObject) or data in NAMED_DATA else existing_path(data)
    if (
        path
        and any((path / mark).is_file() for mark in _SAVE_TO_DISK_FILES)
        and any(path.glob("**/*.arrow"))
    ):
        data = DatasetObject.from_disk(path, data_label(path))
        path = None
    require(
        not options.named_files or (path and path.is_dir()),
        f"train_file, validation_file and test_file name files inside a folder, but {data} is not "
        "a folder. Leave out --data or --source, or set it to the folder that holds those files.",
    )
    if isinstance(data, DatasetObject):
        return DataSource(data.name, options, tables=data.splits)
    defaults = ReadOptions()
    for name in (*_HUB_SETTINGS, *SPLIT_NAMES):
        advice = "Leave it out."
        if name in SPLIT_NAMES:
            advice = f"Name the split's files with --{name.replace('split_name', 'file')}."
        is_default = getattr(options, name) == getattr(defaults, name)
        require(is_default, f"{name} is for a Hub dataset, and {data} is not one. {advice}")
    if path is None:
        options = replace(options, encoding="utf-8")
        return DataSource(data, options, NAMED_DATA[data].files(), is_benchmark=True)
    if not path.is_dir():
        return DataSource(data_label(path), options, {UNSPLIT: [path]})
    if options.named_files:
        return _named_files(path, options, choose)
    everything, passed_over = walk(path)
    files = files_by_split(path, _choose_files(path, everything, choose))
    files = {split: _without_links_to_each_other(paths) for split, paths in files.items()}
    others = sorted({*everything, *passed_over}.difference(*files.values()))
    return DataSource(data_label(path), options, files, root=path, others=others)


def _without_links_to_each_other(files: list[Path]) -> list[Path]:
    """Drop symbolic links to other files of the list, whose text would be read twice."""
    real = {path.resolve() for path in files if not path.is_symlink()}
    return [path for path in files if not (path.is_symlink() and path.resolve() in real)]


def _choose_files(folder: Path, files: list[Path], choose: FileChooser) -> list[Path]:
    chosen = choose([file for file in files if file.name not in _METADATA])
    names = join_names(path.name for path in files)
    require(
        chosen,
        f"{folder} holds no file that this task can read"
        + (f", only {names}. Name the right ones with --train_file." if files else "."),
    )
    return chosen


def _named_files(folder: Path, options: ReadOptions, choose: FileChooser) -> DataSource:
    """Return a `DataSource` of exactly the files, folders and patterns that the user has named."""

    def files_of(name: str) -> list[Path]:
        if (folder / name).is_file():
            return [folder / name]
        matches = [name] if (folder / name).exists() else glob.glob(name, root_dir=folder)  # noqa: PTH207
        require(matches, f"There is no file {name} in {folder.resolve()}.")
        paths = [folder / match for match in sorted(matches)]
        files = [file for path in paths for file in (walk(path)[0] if path.is_dir() else [path])]
        return _choose_files(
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
    config = options.source_config or options.data_config
    revision = options.source_revision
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
    """Return `data` as a path. If it does not exist, raise an error that suggests known names."""
    path = Path(data).expanduser()
    if not path.exists():
        close = difflib.get_close_matches(
            data, [name for name in _KNOWN_NAMES if name != data], n=3
        )
        hint = f"Did you mean {' or '.join(close)}?" if close else "`tilt-hf list` shows the names."
        raise TiltError(
            f"{data!r} is not a known name, and there is no such file or folder. {hint}"
        )
    return path


def data_label(path: Path) -> str:
    """Return the name under which a user's file or folder appears in results.

    It starts with `./`, so that it cannot be mistaken for a built-in name such as `ptb`.
    """
    return f"./{path.resolve().name}"
