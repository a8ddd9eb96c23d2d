"""This module is saved beside a tokenizer that `AutoTokenizer` would otherwise rebuild wrongly.

For some architectures, `AutoTokenizer` applies their own rules and ignores `tokenizer.json`, unless
the folder names a tokenizer class of its own.
"""

from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    """A tokenizer that follows `tokenizer.json` exactly. It adds no behaviour to its base class."""
