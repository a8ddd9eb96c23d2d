"""Saved beside a tokenizer for an architecture whose `AutoTokenizer` would replace it."""

from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    """Exactly what `tokenizer.json` says. It loads the same whether or not this file is run."""
