"""This package declares each setting of a run once, for Python, the command line and studies."""
