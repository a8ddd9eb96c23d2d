"""Implements the warm start, which teaches a decoder to copy from its context before real text.

The teaching is a short pretraining run on made-up languages, called the lessons. This package also
implements `tilt-hf warm-start`, an experiment that measures whether a warm start helps.
"""
