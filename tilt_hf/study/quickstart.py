"""Runs the built-in study `quickstart`, whose English text comes from Python's own docstrings.

The text is already on every machine, so the quickstart downloads nothing.
"""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilt_hf.errors import require
from tilt_hf.storage import write_text, writing_to
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.report.content import status_warnings
from tilt_hf.study.report.findings import describe_verdict
from tilt_hf.study.report.wording import format_score
from tilt_hf.study.study import Study

CORPUS = "python_docs.txt"
TARGET = "python_docs"
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
_TOKEN = re.compile(r"\w+(?:'[a-z]+)?|[^\w\s]")
_MIN_SENTENCES = 1000
_ARM_DESCRIPTIONS = {
    "markov_topics": "pretrained on markov_topics",
    "shuffled/markov_topics": "the same weights, shuffled",
    "random": "random",
}


class Outcome(NamedTuple):
    """The results that `tilt-hf quickstart` prints."""

    # Each arm's mean test perplexity, keyed by a description of its frozen layers.
    scores: dict[str, str]
    warnings: list[str]
    findings: list[str]
    page: Path


def run_quickstart(path: Path, seeds: range, max_steps: int | None) -> Outcome:
    """Run the quickstart study in the folder `path`, write its report, and return its results."""
    study = Study(
        "quickstart", path, seeds=seeds, max_steps=max_steps, data={CORPUS: _write_corpus(path)}
    )
    status = study.run()
    page = study.report()
    require(
        not status["failed"],
        f"Some runs of the quickstart failed. Run `tilt-hf status {path}` to see why.",
    )
    folder = StudyFolder(path)
    scores = Scores(folder, folder.plan())
    means = {
        _ARM_DESCRIPTIONS[arm.source]: format_score(scores.sample(arm, "perplexity"), "perplexity")
        for arm in scores.arms(TARGET)
    }
    return Outcome(means, status_warnings(scores), list(map(describe_verdict, judge(scores))), page)


def _write_corpus(folder: Path) -> Path:
    """Write the English corpus into `folder` unless it is there already, and return its path."""
    corpus = folder / CORPUS
    if corpus.is_file():
        return corpus
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require(
            all(path.name.startswith(".") for path in folder.iterdir()),
            f"{folder} is not empty, and does not hold an earlier quickstart. Use a new or empty "
            "output_dir.",
        )
        write_text(corpus, "\n".join(documentation_sentences()) + "\n")
    return corpus


def documentation_sentences() -> list[str]:
    """Return the distinct English sentences in the docstrings of Python's standard library.

    Each has 6 to 60 tokens, in lower case and separated by spaces. The library's files are parsed
    and never imported. The sentences differ between versions of Python.
    """
    root = Path(sysconfig.get_path("stdlib"))
    sentences = dict.fromkeys(
        sentence
        for path in _python_files(root)
        for text in _documentation_strings(path)
        for sentence in prose_sentences(text)
    )
    require(
        len(sentences) >= _MIN_SENTENCES,
        "The quickstart takes its English text from the docstrings of Python's standard library, "
        f"but {root} has almost none. Use `tilt-hf transfer --data` with a text file of your own.",
    )
    return list(sentences)


def prose_sentences(text: str) -> Iterator[str]:
    """Yield the sentences of `text` that look like English prose, and not like code or a table."""
    for paragraph in re.split(r"\n\s*\n", text):
        if ">>>" in paragraph:
            continue
        for sentence in _SENTENCE_BREAK.split(paragraph.strip()):
            tokens = _TOKEN.findall(sentence.lower())
            is_whole = sentence[:1].isupper() and sentence.endswith((".", "?", "!"))
            if is_whole and 6 <= len(tokens) <= 60:
                words = sum(token.isalpha() for token in tokens)
                if words >= 0.7 * len(tokens):
                    yield " ".join(tokens)


def _python_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in _SKIPPED and path.is_dir():
            yield from _python_files(path)


def _documentation_strings(path: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return
    # This package holds the language reference as string constants.
    is_manual = path.parent.name == "pydoc_data"
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED):
            yield ast.get_docstring(node) or ""
        elif is_manual and isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
