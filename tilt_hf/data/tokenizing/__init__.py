"""The tokenizers of our own models."""
