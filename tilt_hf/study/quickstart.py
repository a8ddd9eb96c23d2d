"""The built-in study `quickstart`, on the English of Python's documentation: no download."""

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
from tilt_hf.study.report.findings import describe_verdict
from tilt_hf.study.report.wording import format_score
from tilt_hf.study.study import Study

CORPUS, TARGET = "python_docs.txt", "python_docs"
_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
_TOKEN = re.compile(r"\w+(?:'[a-z]+)?|[^\w\s]")
_FEWEST = 1000
_LAYERS = {
    "markov_topics": "pretrained on markov_topics",
    "shuffled/markov_topics": "the same weights, shuffled",
    "random": "random",
}


class Outcome(NamedTuple):
    scores: dict[str, str]  # each arm's mean test perplexity, by what its frozen layers are
    findings: list[str]
    page: Path


def run_quickstart(path: Path, seeds: range, max_steps: int | None) -> Outcome:
    study = Study(
        "quickstart", path, seeds=seeds, max_steps=max_steps, data={CORPUS: _write_corpus(path)}
    )
    status, page = study.run(), study.report()
    require(not status["failed"], f"Some runs failed. `tilt-hf status {path}` says why.")
    folder = StudyFolder(path)
    scores = Scores(folder, folder.plan())
    means = {
        _LAYERS[arm.source]: format_score(scores.sample(arm, "perplexity"), "perplexity")
        for arm in scores.arms(TARGET)
    }
    return Outcome(means, list(map(describe_verdict, judge(scores))), page)


def _write_corpus(folder: Path) -> Path:
    corpus = folder / CORPUS
    if corpus.is_file():
        return corpus
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        require(
            all(path.name.startswith(".") for path in folder.iterdir()),
            f"{folder} is not empty and is not a quickstart's. Use a new or empty output_dir.",
        )
        write_text(corpus, "\n".join(documentation_sentences()) + "\n")
    return corpus


def documentation_sentences() -> list[str]:
    """Distinct prose sentences of 6 to 60 tokens, in lower case, with spaces between tokens.

    The standard library's files are parsed, never imported. They differ between versions of Python.
    """
    root = Path(sysconfig.get_path("stdlib"))
    found = dict.fromkeys(
        sentence
        for path in _sources(root)
        for text in _texts(path)
        for sentence in prose_sentences(text)
    )
    require(
        len(found) >= _FEWEST,
        f"This Python keeps almost no documentation strings in {root}. "
        "Use `tilt-hf transfer --data` with a text file of your own.",
    )
    return list(found)


def prose_sentences(text: str) -> Iterator[str]:
    """The sentences of `text` that read as English, not as code or a table."""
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


def _sources(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.name not in _SKIPPED and path.is_dir():
            yield from _sources(path)


def _texts(path: Path) -> Iterator[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return
    is_manual = path.parent.name == "pydoc_data"  # the language reference, as string constants
    for node in ast.walk(tree):
        if isinstance(node, _DOCUMENTED):
            yield ast.get_docstring(node) or ""
        elif is_manual and isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
