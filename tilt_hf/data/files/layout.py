"""This module decides which files of a folder are data, and which split each belongs to.

Split names follow the convention of `datasets`, whose patterns are used here. That convention alone
would treat `the-acid-test.txt` as a test split and drop the novels beside it, so file names count
as splits only if they share a pattern. A folder that could be read in two ways raises an error.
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

UNSPLIT = "all"  # used in place of a split's name for data that has no splits
NAMED_SPLITS = (*SPLITS, LONG)  # the splits that a file's name can indicate
ALL_SPLITS = (*NAMED_SPLITS, HOLDOUT)
HELD_OUT = ("test", "validation")  # the splits to hold out of unsplit data, in this order
OUTPUT_MARKS = ("run.json", "study.json")  # the files that mark an output folder of tilt_hf
_STUDY_OUTPUTS = ("study.json", "results.jsonl", "runs", "report")
_README_OR_LICENCE = re.compile(r"(readme|licen[cs]e|copying)(_\w+)?(\..*)?", re.I)
_PROGRAMS = re.compile(
    r"\.(py[ix]?|ipynb|sh|[ch](pp)?|cc|cs|go|rs|java|kt|[jt]sx?|rb|php|pl|lua|r)"
)

Files = dict[str, list[Path]]


class SplitName(NamedTuple):
    """The split that a file's path indicates, such as `test` for `data/wiki.test.txt`.

    Attributes:
        split: The name of the split.
        pattern: The path up to the part that names the split, with a star in place of the split's
            word, as in `data/wiki.*.txt`. It ends in a slash if a folder names the split.
    """

    split: str
    pattern: str

    @property
    def is_plain(self) -> bool:
        """Whether the name is only the split's word, as in `test.txt` or `data/test/`."""
        return bool(re.fullmatch(r"(.*/)?\*[-_\d]*(\.[^/]*)?/?", self.pattern))


SplitNames = dict[Path, SplitName]


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return the files under `folder` that may be data, and the paths that were skipped.

    Hidden names, READMEs, licences, links to folders and the outputs of tilt_hf are skipped.
    """
    files = []
    skipped = []
    is_study = (folder / _STUDY_OUTPUTS[0]).is_file()
    for path in sorted(folder.iterdir()):
        if (
            path.name.startswith(".")
            or is_readme_or_licence(path)
            or (is_study and path.name in _STUDY_OUTPUTS)
        ):
            skipped.append(path)
        elif path.is_file():
            files.append(path)
        elif path.is_symlink() or not path.is_dir() or path.name[:2] == "__" or _is_output(path):
            skipped.append(path)
        else:
            inside = walk(path)
            files += inside[0]
            skipped += inside[1]
    return files, skipped


def _is_output(folder: Path) -> bool:
    marks = (folder / name for name in OUTPUT_MARKS)
    return any(mark.is_file() and b'"format_version"' in mark.read_bytes()[:99] for mark in marks)


def is_readme_or_licence(path: Path) -> bool:
    """Return whether this is a README or a licence, which only describes the data."""
    return path.is_file() and bool(_README_OR_LICENCE.fullmatch(path.name))


def is_program(path: Path) -> bool:
    """Return whether the file is source code."""
    return bool(_PROGRAMS.fullmatch(file_suffix(path)))


def files_by_split(folder: Path, files: list[Path]) -> Files:
    """Group the files of a folder by the split that their paths indicate.

    If the paths indicate no splits, all the files are returned under `UNSPLIT`. Only the splits
    nearest to the top of the folder are used, and files in deeper folders are never added to them.
    """
    relative = {path: path.relative_to(folder).as_posix().lower() for path in files}
    non_programs = [path for path in files if not is_program(path)]
    is_code = 2 * len(non_programs) < len(files)  # Then `test/` and `train.py` are no splits.
    by_folder = _find_split_names(files, lambda path: _split_from_folders(relative[path]))
    by_file = _find_split_names(
        [] if is_code else non_programs, lambda path: _split_from_file_name(relative[path])
    )
    depths = {path: relative[path].count("/") for path in files}
    depths |= {path: name.pattern.count("/") - 1 for path, name in by_folder.items()}
    deepest = max(depths.values(), default=0)

    for depth in sorted(set(depths.values())):
        in_folders = {path: name for path, name in by_folder.items() if depths[path] <= depth}
        in_files = {path: name for path, name in by_file.items() if depths[path] <= depth}
        shallow_files = [path for path in non_programs if depths[path] <= depth and not is_code]
        candidates = _folders_and_files(folder, in_folders, in_files), in_files
        for names in (*candidates, _find_unseparated_names(shallow_files, relative)):
            splits = _splits_of(names)
            is_whole = depth == deepest or splits > {"train"}
            if is_whole and _are_splits(names, files if is_code else non_programs, is_code):
                return _group_by_split(folder, names)

    named = by_file | by_folder
    unnamed = [path for path in non_programs if path not in named]
    bare_names = {_without_separators(relative[path]) for path in unnamed}
    looks_like_splits = any(
        name.is_plain or _without_separators(name.pattern) in bare_names for name in named.values()
    )
    if named and not is_code and (looks_like_splits or 2 * len(named) >= len(non_programs)):
        fix = _suggest_files(folder, named)
        if "train_file" not in fix and unnamed:
            largest = max(unnamed, key=lambda path: path.stat().st_size)
            fix = {"train_file": largest.relative_to(folder).as_posix(), **fix}
        raise error_with_fix(
            f"In {folder}, the names of {join_names(relative[path] for path in named)} look like "
            f"splits, but the names of {join_names(relative[path] for path in unnamed)} do not. "
            "To read all the files as one corpus, pass --train_file '*'. Otherwise name the "
            "files of each split, as in:",
            fix,
        )
    return {UNSPLIT: files}


def split_named(name: str) -> str | None:
    """Return the standard name of a dataset's split, such as `validation` for `dev`, or None."""
    split_name = _split_from_file_name(name.lower())
    return split_name.split if split_name else None


def _without_separators(name: str) -> str:
    """Remove separators and stars, so that `corpus.txt` and `corpus_*.txt` become equal."""
    return re.sub(r"[-_. *]", "", name.removesuffix(".gz"))


def _find_split_names(
    files: Iterable[Path], name_of: Callable[[Path], SplitName | None]
) -> SplitNames:
    return {path: name for path in files if (name := name_of(path))}


def _splits_of(names: SplitNames) -> set[str]:
    return {name.split for name in names.values()}


def _folders_and_files(folder: Path, in_folders: SplitNames, in_files: SplitNames) -> SplitNames:
    """Combine splits that are folders, such as `dev/`, with splits that are single files."""
    loose = {path: name for path, name in in_files.items() if path not in in_folders}
    first = in_folders
    second = loose
    if _splits_of(loose) > {"train"} and _are_splits(loose, [*loose, *in_folders], False):
        if _splits_of({p: name for p, name in in_folders.items() if name.is_plain}) > {"train"}:
            raise _several_candidates_error(folder, "train", loose | in_folders)
        first = loose
        second = in_folders
    if not first:
        return {}
    taken = _splits_of(first)
    return first | {
        p: name for p, name in second.items() if name.is_plain and name.split not in taken
    }


def _are_splits(names: SplitNames, files: list[Path], is_code: bool) -> bool:
    """Return whether words such as `train` and `test` in these file names really mean splits.

    They do if every file's name has such a word, or if the names differ only in that word.
    """
    splits = _splits_of(names)
    if names and len(names) >= len(files):
        return True
    if "train" not in splits and is_code:
        return False
    by_pattern = defaultdict(set)
    for name in names.values():
        by_pattern["*" if name.is_plain else re.sub(r"\d+", "", name.pattern)].add(name.split)
    kinds = {(path.parent, file_suffix(path)) for path in names}
    similar_files = [
        p for p in files if p not in names and (is_code or (p.parent, file_suffix(p)) in kinds)
    ]
    return len(splits) > 1 and splits in by_pattern.values() and len(similar_files) <= len(names)


def _group_by_split(folder: Path, names: SplitNames) -> Files:
    """Group files by split. Raise an error if a split's files are not shards of one dataset."""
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
            raise _several_candidates_error(folder, split, names)
    return {UNSPLIT: files["train"]} if files.keys() == {"train"} else files


def _are_shards(paths: list[Path]) -> bool:
    """Return whether file names differ only in a consecutive number, as shards do.

    The numbers in `train_10` and `train_100` are not consecutive, so those files are taken to be
    datasets of two sizes.
    """
    if len({re.sub(r"\d+", "", path.name) for path in paths}) > 1:
        return False
    numbers = zip(*(map(int, re.findall(r"\d+", path.name)) for path in paths), strict=False)
    has_no_gap = all(max(values) - min(values) < len(set(values)) for values in numbers)
    return has_no_gap or all("-of-" in path.name for path in paths)


def _are_domains(paths: list[Path], patterns: set[str]) -> bool:
    """Return whether files are parts of one corpus, as `bnc.train` and `childes.train` are."""
    has_one_ending = len({pattern.rpartition("*")[2] for pattern in patterns}) == 1
    return has_one_ending and len({re.sub(r"\d+", "", pattern) for pattern in patterns}) == len(
        paths
    )


def _named_part(folder: Path, path: Path, name: SplitName) -> str:
    """Return the file or folder in `path` whose name gives the split, such as `dev/`."""
    parts = path.relative_to(folder).parts
    return "/".join(parts[: name.pattern.count("/")] if name.pattern.endswith("/") else parts)


def _suggest_files(folder: Path, names: SplitNames) -> Fix:
    """Suggest a file or folder for each split, preferring short names that share a pattern."""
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
            fix[f"{split}_file"] = min(parts, key=lambda part: (parts[part] != pattern, len(part)))
    return fix


def _several_candidates_error(folder: Path, split: str, names: SplitNames) -> TiltError:
    parts = {_named_part(folder, p, name): None for p, name in names.items() if name.split == split}
    return error_with_fix(
        f"{folder} has several files or folders that could be the {split} split: "
        f"{join_names(parts)}. Name the files of each split. Each flag takes one or more names, "
        "or a pattern. For example:",
        _suggest_files(folder, names),
    )


@cache
def _datasets_patterns() -> tuple[
    dict[str, re.Pattern[str]], dict[str, re.Pattern[str]], dict[str, str]
]:
    """Return the rules by which `datasets` recognises the names of splits.

    Returns:
        A pattern for each split's folder names, a pattern for each split's file names, and the
        split that each word, such as `dev`, stands for.
    """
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


def _replace_with_star(words: Iterable[str], text: str) -> str:
    return re.sub(f"(?<![a-z])({'|'.join(words)})(?![a-z])", "*", text)


def _match_split(text: str, patterns: dict[str, re.Pattern[str]], probe: str) -> SplitName | None:
    """Return the split that one file or folder name indicates, or None unless there is just one."""
    if (pattern := _replace_with_star([LONG], text)) != text:
        return SplitName(LONG, pattern)
    splits = [split for split, pattern in patterns.items() if pattern.match(probe)]
    if len(splits) != 1:
        return None
    words = (word for word, split in _datasets_patterns()[2].items() if split == splits[0])
    return SplitName(splits[0], _replace_with_star(words, text))


def _split_from_folders(relative: str) -> SplitName | None:
    folders = relative.split("/")[:-1]
    for depth, folder in enumerate(folders):
        if name := _split_folder(folder):
            return SplitName(name.split, "/".join([*folders[:depth], name.pattern, ""]))
    return None


@cache
def _split_folder(name: str) -> SplitName | None:
    return _match_split(name, _datasets_patterns()[0], f"{name}/file")


def _split_from_file_name(relative: str) -> SplitName | None:
    """Return the split that a file's name indicates, or None."""
    parent, slash, file = relative.removesuffix(".gz").rpartition("/")
    # The added dot lets a name end in its split, as `childes.train` does.
    name = _match_split(file, _datasets_patterns()[1], f"{file}.")
    return name and SplitName(name.split, parent + slash + name.pattern)


def _find_unseparated_names(files: list[Path], relative: dict[Path, str]) -> SplitNames:
    """Find splits in file names that join the split's name to another word, as `trainset` does."""
    by_pattern: dict[str, SplitNames] = defaultdict(dict)
    for path in files:
        for word, split in _datasets_patterns()[2].items():
            if word in (name := relative[path].removesuffix(".gz")):
                pattern = re.sub(f"[-_ ]?{word}[-_ ]?", "*", name)
                by_pattern[pattern][path] = SplitName(split, pattern)
    groups = (names for names in by_pattern.values() if _splits_of(names) > {"train"})
    return max(groups, key=len, default={})
