"""Artificial languages, in NumPy alone: no torch and no Hugging Face."""

# `datasets` caches by URL, and every URL has this in it. Released rows never change, which
# tests/test_formats.py holds. Rows that must differ all the same need a new version here.
DATA_VERSION = "v1"
