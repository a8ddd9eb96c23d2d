"""The texts in a user's file: plain lines, or one column of a table."""

from collections.abc import Iterator
from pathlib import Path

from tilt_hf.data.files.tables import as_text, is_table, table_rows
from tilt_hf.errors import require
from tilt_hf.reading import lines, suffix


def documents(path: Path, column: str = "text") -> Iterator[str]:
    """Each line of a text file, or each row's `column`, exactly as it is written."""
    require(
        suffix(path) != ".conllu",
        f"{path} is a treebank, not running text. It is for --task parse.",
    )
    if is_table(path):
        return (as_text(text, where) for where, (text,) in table_rows(path, [column]))
    return (line for _, line in lines(path))
