"""From natural text to cached sentences of word ids."""
