"""Which of a folder's files are data, and which split each belongs to.

Split names follow the convention of `datasets`, whose own patterns are used here. That convention
alone would take `the-acid-test.txt` for a test split and drop the novels beside it, so file names
count as splits only if they share a pattern. A folder that has two readings is refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilt_hf.data.files.refusals import Fix, error_with_fix
from tilt_hf.errors import TiltError, join_names
from tilt_hf.reading import file_suffix
from tilt_hf.tokens import HOLDOUT, LONG, SPLITS

UNSPLIT = "all"  # in place of a split, for data that has none of its own
NAMED_SPLITS = (*SPLITS, LONG)  # those that a file's name can stand for
ALL_SPLITS = (*NAMED_SPLITS, HOLDOUT)
HELD_OUT = ("test", "validation")  # of data that has no splits, in the order that they are filled
OUTPUT_MARKS = ("run.json", "study.json")  # of a folder that tilt_hf writes to
_OF_A_STUDY = ("study.json", "results.jsonl", "runs", "report")
_ABOUT = re.compile(r"(readme|licen[cs]e|copying)(_\w+)?(\..*)?", re.I)
_PROGRAMS = re.compile(
    r"\.(py[ix]?|ipynb|sh|[ch](pp)?|cc|cs|go|rs|java|kt|[jt]sx?|rb|php|pl|lua|r)"
)

Files = dict[str, list[Path]]


class SplitName(NamedTuple):
    """What a path says of its split.

    Attributes:
        split: The split that it names.
        pattern: The path up to that name, with a star in place of the split's word. It ends in a
            slash if a folder names the split.
    """

    split: str
    pattern: str

    @property
    def is_plain(self) -> bool:
        """Whether it is like `test.txt` or `data/test/`, which can hardly mean anything else."""
        return bool(re.fullmatch(r"(.*/)?\*[-_\d]*(\.[^/]*)?/?", self.pattern))


Names = dict[Path, SplitName]


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files at any depth, and what is never data, such as hidden names and our runs."""
    files, passed_over = [], []
    is_study = (folder / _OF_A_STUDY[0]).is_file()
    for path in sorted(folder.iterdir()):
        if (
            path.name.startswith(".")
            or is_readme_or_licence(path)
            or (is_study and path.name in _OF_A_STUDY)
        ):
            passed_over.append(path)
        elif path.is_file():
            files.append(path)
        elif path.is_symlink() or not path.is_dir() or path.name[:2] == "__" or _is_output(path):
            passed_over.append(path)
        else:
            inside = walk(path)
            files += inside[0]
            passed_over += inside[1]
    return files, passed_over


def _is_output(folder: Path) -> bool:
    marks = (folder / name for name in OUTPUT_MARKS)
    return any(mark.is_file() and b'"format_version"' in mark.read_bytes()[:99] for mark in marks)


def is_readme_or_licence(path: Path) -> bool:
    """Return whether this is a README or a licence, which only describes the data."""
    return path.is_file() and bool(_ABOUT.fullmatch(path.name))


def is_program(path: Path) -> bool:
    """Return whether the file is source code."""
    return bool(_PROGRAMS.fullmatch(file_suffix(path)))


def files_by_split(folder: Path, files: list[Path]) -> Files:
    """Return those of `files` that make up the folder's splits, or all of them under `UNSPLIT`.

    The splits nearest to the top are taken. A deeper folder is never merged into them.
    """
    relative = {path: path.relative_to(folder).as_posix().lower() for path in files}
    others = [path for path in files if not is_program(path)]
    is_code = 2 * len(others) < len(files)  # where `test/` and `train.py` are only code
    by_folder = _named(files, lambda path: _in_folder(relative[path]))
    by_file = _named([] if is_code else others, lambda path: _in_file_name(relative[path]))
    depths = {path: relative[path].count("/") for path in files}
    depths |= {path: name.pattern.count("/") - 1 for path, name in by_folder.items()}
    deepest = max(depths.values(), default=0)

    for depth in sorted(set(depths.values())):
        in_folders = {path: name for path, name in by_folder.items() if depths[path] <= depth}
        in_files = {path: name for path, name in by_file.items() if depths[path] <= depth}
        near = [path for path in others if depths[path] <= depth and not is_code]
        candidates = _folders_and_files(folder, in_folders, in_files), in_files
        for names in (*candidates, _joined(near, relative)):
            splits = _splits_of(names)
            is_whole = depth == deepest or splits > {"train"}
            if is_whole and _are_splits(names, files if is_code else others, is_code):
                return _by_split(folder, names)

    named = by_file | by_folder
    unnamed = [path for path in others if path not in named]
    bare_names = {_bare(relative[path]) for path in unnamed}
    has_twin = any(name.is_plain or _bare(name.pattern) in bare_names for name in named.values())
    if named and not is_code and (has_twin or 2 * len(named) >= len(others)):
        fix = _plainest(folder, named)
        if "train_file" not in fix and unnamed:
            largest = max(unnamed, key=lambda path: path.stat().st_size)
            fix = {"train_file": largest.relative_to(folder).as_posix(), **fix}
        raise error_with_fix(
            f"In {folder}, the names of {join_names(relative[path] for path in named)} point to "
            f"splits, but not those of {join_names(relative[path] for path in unnamed)}. To read "
            "all of them as one corpus, pass --train_file '*'. Otherwise name each split's files:",
            fix,
        )
    return {UNSPLIT: files}


def split_named(name: str) -> str | None:
    """Return the split that the name of a dataset's split stands for, as `dev` does."""
    split_name = _in_file_name(name.lower())
    return split_name.split if split_name else None


def _bare(name: str) -> str:
    """Return what `corpus.txt` and `corpus_*.txt` have in common."""
    return re.sub(r"[-_. *]", "", name.removesuffix(".gz"))


def _named(files: Iterable[Path], name_of: Callable[[Path], SplitName | None]) -> Names:
    return {path: name for path in files if (name := name_of(path))}


def _splits_of(names: Names) -> set[str]:
    return {name.split for name in names.values()}


def _folders_and_files(folder: Path, in_folders: Names, in_files: Names) -> Names:
    """Combine folders such as `dev/` with files such as `train.txt`, each for other splits."""
    loose = {path: name for path, name in in_files.items() if path not in in_folders}
    first, second = in_folders, loose
    if _splits_of(loose) > {"train"} and _are_splits(loose, [*loose, *in_folders], False):
        if _splits_of({p: name for p, name in in_folders.items() if name.is_plain}) > {"train"}:
            raise _several_sets(folder, "train", loose | in_folders)
        first, second = loose, in_folders
    if not first:
        return {}
    taken = _splits_of(first)
    return first | {
        p: name for p, name in second.items() if name.is_plain and name.split not in taken
    }


def _are_splits(names: Names, files: list[Path], is_code: bool) -> bool:
    """Return whether every file names a split, or the names differ in the split's word alone."""
    splits = _splits_of(names)
    if names and len(names) >= len(files):
        return True
    if "train" not in splits and is_code:
        return False
    by_pattern = defaultdict(set)
    for name in names.values():
        by_pattern["*" if name.is_plain else re.sub(r"\d+", "", name.pattern)].add(name.split)
    kinds = {(path.parent, file_suffix(path)) for path in names}
    rivals = [
        p for p in files if p not in names and (is_code or (p.parent, file_suffix(p)) in kinds)
    ]
    return len(splits) > 1 and splits in by_pattern.values() and len(rivals) <= len(names)


def _by_split(folder: Path, names: Names) -> Files:
    """Group the files, and refuse a split that has several which are not its shards."""
    files = {split: [p for p in names if names[p].split == split] for split in NAMED_SPLITS}
    files = {split: paths for split, paths in files.items() if paths}
    patterns = {split: {names[path].pattern for path in paths} for split, paths in files.items()}
    for split, paths in files.items():
        if any(pattern.endswith("/") for pattern in patterns[split]):
            is_one_set = len({_named_part(folder, path, names[path]) for path in paths}) == 1
        else:
            in_every_split = all(others == patterns[split] for others in patterns.values())
            is_one_set = len({path.parent for path in paths}) == 1 and (
                _are_shards(paths) or (in_every_split and _are_domains(paths, patterns[split]))
            )
        if not is_one_set:
            raise _several_sets(folder, split, names)
    return {UNSPLIT: files["train"]} if files.keys() == {"train"} else files


def _are_shards(paths: list[Path]) -> bool:
    """Return whether the names differ only in a running number. Sizes such as 10 and 100 do not."""
    if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
        return False
    numbers = zip(*(map(int, re.findall(r"\d+", path.name)) for path in paths), strict=False)
    has_no_gap = all(max(values) - min(values) < len(set(values)) for values in numbers)
    return has_no_gap or all("-of-" in path.name for path in paths)


def _are_domains(paths: list[Path], patterns: set[str]) -> bool:
    """Return whether these are parts of one corpus, as `bnc.train` and `childes.train` are."""
    has_one_ending = len({pattern.rpartition("*")[2] for pattern in patterns}) == 1
    return has_one_ending and len({re.sub(r"\d+", "", one) for one in patterns}) == len(paths)


def _named_part(folder: Path, path: Path, name: SplitName) -> str:
    """Return the file or the folder that names the split of `path`."""
    parts = path.relative_to(folder).parts
    return "/".join(parts[: name.pattern.count("/")] if name.pattern.endswith("/") else parts)


def _plainest(folder: Path, names: Names) -> Fix:
    """Suggest one file or folder for each split: the shortest name, beside the training one."""
    fix: dict[str, str] = {}
    for split in SPLITS:
        parts = {
            _named_part(folder, path, name): name.pattern
            for path, name in names.items()
            if name.split == split
        }
        if split == "train" or "train_file" not in fix:
            pattern = parts.get(min(parts, key=len, default=""))
        if parts:
            fix[f"{split}_file"] = min(parts, key=lambda one: (parts[one] != pattern, len(one)))
    return fix


def _several_sets(folder: Path, split: str, names: Names) -> TiltError:
    parts = {_named_part(folder, p, name): None for p, name in names.items() if name.split == split}
    return error_with_fix(
        f"{folder} has several files or folders for {split}: {join_names(parts)}. Name those that "
        "each split consists of. A flag takes several, or a pattern. For example:",
        _plainest(folder, names),
    )


@cache
def _convention() -> tuple[dict[str, re.Pattern[str]], dict[str, re.Pattern[str]], dict[str, str]]:
    """Return the patterns for folders and for files, by split, and the split of each word."""
    from datasets import data_files
    from fsspec.utils import glob_translate

    folders, files = (
        {str(s): re.compile("|".join(map(glob_translate, globs))) for s, globs in kind.items()}
        for kind in (
            data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME,
            data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME,
        )
    )
    keywords = data_files.SPLIT_KEYWORDS.items()
    return folders, files, {word: str(split) for split, words in keywords for word in words}


def _starred(words: Iterable[str], text: str) -> str:
    return re.sub(f"(?<![a-z])({'|'.join(words)})(?![a-z])", "*", text)


def _name(text: str, patterns: dict[str, re.Pattern[str]], probe: str) -> SplitName | None:
    """Return what one part of a path names, or None if it names no split or two."""
    if (pattern := _starred([LONG], text)) != text:
        return SplitName(LONG, pattern)
    splits = [split for split, pattern in patterns.items() if pattern.match(probe)]
    if len(splits) != 1:
        return None
    words = (word for word, split in _convention()[2].items() if split == splits[0])
    return SplitName(splits[0], _starred(words, text))


def _in_folder(relative: str) -> SplitName | None:
    folders = relative.split("/")[:-1]
    for depth, folder in enumerate(folders):
        if name := _split_folder(folder):
            return SplitName(name.split, "/".join([*folders[:depth], name.pattern, ""]))
    return None


@cache
def _split_folder(name: str) -> SplitName | None:
    return _name(name, _convention()[0], f"{name}/file")


def _in_file_name(relative: str) -> SplitName | None:
    """Return what a file's name says. The dot lets it end in its split, as `childes.train` does."""
    parent, slash, file = relative.removesuffix(".gz").rpartition("/")
    name = _name(file, _convention()[1], f"{file}.")
    return name and SplitName(name.split, parent + slash + name.pattern)


def _joined(files: list[Path], relative: dict[Path, str]) -> Names:
    """Find names that are the same but for a split's word, as `trainset` and `testset` are."""
    by_pattern: dict[str, Names] = defaultdict(dict)
    for path in files:
        for word, split in _convention()[2].items():
            if word in (name := relative[path].removesuffix(".gz")):
                pattern = re.sub(f"[-_ ]?{word}[-_ ]?", "*", name)
                by_pattern[pattern][path] = SplitName(split, pattern)
    groups = (names for names in by_pattern.values() if _splits_of(names) > {"train"})
    return max(groups, key=len, default={})
