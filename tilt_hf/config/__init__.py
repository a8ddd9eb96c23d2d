"""This package declares the settings of a training run.

Each is declared once, and serves as a Python keyword, a command-line flag and a key in the file
that describes an experiment (a study).
"""
