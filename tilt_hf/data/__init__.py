"""Datasets, corpora, tokenizers and batches."""
