"""The settings that say explicitly how data is read. Each switches off the guess for its matter."""

from tilt_hf.config.fields import Options, setting

DATA_FILES = ("train_file", "validation_file", "test_file")
SPLIT_NAMES = ("train_split_name", "validation_split_name", "test_split_name")
SPLIT_SETTINGS = (*DATA_FILES, *SPLIT_NAMES)
# How the files are parsed, which holds for any data of the same kind.
FORMAT_SETTINGS = ("column_names", "delimiter", "skiprows", "document_separator")
NO_SEPARATOR = "none"


class DataOptions(Options):
    """Saying how your data is read"""

    # These enter a run's identity through the splits that they give.
    train_file: tuple[str, ...] | None = setting(
        "the training files, folders or patterns; no other files are then read",
        None,
        identity=False,
    )
    validation_file: tuple[str, ...] | None = setting(
        "the same for validation", None, identity=False
    )
    test_file: tuple[str, ...] | None = setting("the same for the test", None, identity=False)
    train_split_name: str | None = setting(
        "the split of a Hub dataset or a DatasetDict to train on", None, identity=False
    )
    validation_split_name: str | None = setting("the one to validate on", None, identity=False)
    test_split_name: str | None = setting("the one to test on", None, identity=False)
    column_names: tuple[str, ...] | None = setting(
        "of a table that has no header, as in label,text; or give columns by number, from 0",
        None,
        identity=False,
    )
    delimiter: str | None = setting(
        r"the character between cells, with \t for a tab (default: detected)", None, identity=False
    )
    skiprows: int | None = setting(
        "lines to skip at the top of a table (default: any title above its header)",
        None,
        ge=0,
        identity=False,
    )
    document_separator: str | None = setting(
        rf"the text between the documents of a file, with \n for a line end, or {NO_SEPARATOR} "
        "(default: <|endoftext|>, if lines end with it)",
        None,
        identity=False,
    )
