"""English that every Python has: the sentences of the standard library's documentation strings.

The files are parsed, never imported. The text differs between versions of Python, which a run's
data digests record.
"""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from tilt_hf.errors import require

_SKIPPED = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SENTENCE_BREAK = re.compile(r"(?<=[.?!])\s+(?=[A-Z])")
_TOKEN = re.compile(r"\w+(?:'[a-z]+)?|[^\w\s]")
_FEWEST = 1000


def documentation_sentences() -> list[str]:
    """Distinct prose sentences of 6 to 60 tokens, in lower case, with spaces between tokens."""
    root = Path(sysconfig.get_path("stdlib"))
    found = dict.fromkeys(
        sentence for path in _sources(root) for text in _texts(path) for sentence in prose(text)
    )
    require(
        len(found) >= _FEWEST,
        f"This Python keeps almost no documentation strings in {root}. "
        "Use `tilt-hf transfer --data` with a text file of your own.",
    )
    return list(found)


def prose(text: str) -> Iterator[str]:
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
