"""This package implements the commands `tilt-hf describe` and `tilt-hf inspect`.

The first computes statistics of a dataset, and the second measures what attention heads do.
"""
