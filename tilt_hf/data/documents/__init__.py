"""Whole documents in a subword tokenizer's ids, for language modelling as decoders do it."""
