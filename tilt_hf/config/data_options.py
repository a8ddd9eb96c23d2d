"""This module declares the settings with which a user overrides how a dataset is read.

Each setting replaces something that tilt_hf would otherwise guess from the files.
"""

from typing import ClassVar

from tilt_hf.config.fields import Options, setting

DATA_FILES = ("train_file", "validation_file", "test_file")
SPLIT_NAMES = ("train_split_name", "validation_split_name", "test_split_name")
SPLIT_SETTINGS = (*DATA_FILES, *SPLIT_NAMES)
# These settings say how files are parsed, so they also apply to other data in the same format.
FORMAT_SETTINGS = ("column_names", "delimiter", "skiprows", "document_separator")
NO_SEPARATOR = "none"


class DataOptions(Options):
    """These settings name the files or splits of a dataset, and say how to parse the files."""

    group_title: ClassVar = "How your data is read"

    # A run's identity covers the splits that result from these settings, and not their values.
    train_file: tuple[str, ...] | None = setting(
        "The files, folders or glob patterns to train on. When you name files, no others are read.",
        None,
        identity=False,
    )
    validation_file: tuple[str, ...] | None = setting(
        "The files, folders or glob patterns to validate on.", None, identity=False
    )
    test_file: tuple[str, ...] | None = setting(
        "The files, folders or glob patterns to test on.", None, identity=False
    )
    train_split_name: str | None = setting(
        "The split of a Hub dataset or a DatasetDict to train on.", None, identity=False
    )
    validation_split_name: str | None = setting(
        "The split of a Hub dataset or a DatasetDict to validate on.", None, identity=False
    )
    test_split_name: str | None = setting(
        "The split of a Hub dataset or a DatasetDict to test on.", None, identity=False
    )
    column_names: tuple[str, ...] | None = setting(
        "The names of the columns of a table that has no header, as in label,text. You can also "
        "refer to a column by its number, counted from 0.",
        None,
        identity=False,
    )
    delimiter: str | None = setting(
        "The character between the cells of a table. Write \\t for a tab. By default it is "
        "detected.",
        None,
        identity=False,
    )
    skiprows: int | None = setting(
        "The number of lines to skip at the top of a table. By default, any title above the "
        "header is skipped.",
        None,
        ge=0,
        identity=False,
    )
    document_separator: str | None = setting(
        f"The text that separates the documents in a file, or {NO_SEPARATOR} to switch "
        "separators off. Write \\n for a line break. The default is <|endoftext|>, if lines end "
        "with it.",
        None,
        identity=False,
    )
