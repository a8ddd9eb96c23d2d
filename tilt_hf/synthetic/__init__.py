"""Generates artificial languages with NumPy, without importing torch or Hugging Face code."""

# `datasets` caches files by URL, and the URL of every generated file contains this version.
# Released rows must never change, which tests/test_formats.py checks. If they ever have to, this
# version must change too.
DATA_VERSION = "v1"


def data_version() -> dict[str, str]:
    """Return the version of the data generators, as a dict to add to a run's saved description.

    The dict is empty for the first version, so a description without it means version 1.
    """
    return {} if DATA_VERSION == "v1" else {"data_version": DATA_VERSION}
