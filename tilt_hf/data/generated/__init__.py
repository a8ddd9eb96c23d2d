"""Exposes the artificial languages and the NILM tasks as datasets of the `datasets` library."""
