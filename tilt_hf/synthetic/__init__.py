"""Artificial languages, in NumPy alone: no torch and no Hugging Face."""
