"""This file is copied into a tokenizer's folder, so that `AutoTokenizer` loads it as saved.

For some architectures, `AutoTokenizer` ignores `tokenizer.json` and rebuilds the tokenizer by the
architecture's rules, unless the folder defines a tokenizer class of its own.
"""

from transformers import PreTrainedTokenizerFast


class SavedTokenizer(PreTrainedTokenizerFast):
    """A tokenizer that follows `tokenizer.json` exactly. It adds no behaviour to its base class."""
