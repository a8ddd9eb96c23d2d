"""Artificial languages, in NumPy alone: no torch and no Hugging Face."""

# `datasets` caches by URL, and every URL has this in it. Released rows never change, which
# tests/test_formats.py holds. Rows that must differ all the same need a new version here.
DATA_VERSION = "v1"


def data_version() -> dict[str, str]:
    """For the identity of a run on generated data. One that does not say has the first version."""
    return {} if DATA_VERSION == "v1" else {"data_version": DATA_VERSION}
