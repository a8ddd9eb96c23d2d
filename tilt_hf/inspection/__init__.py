"""This package implements `describe`, which measures data, and `inspect`, which measures heads."""
