"""Exposes the artificial languages and the generated classification tasks as `datasets`."""
