"""This package reads, splits, tokenizes and batches the data of a run."""
