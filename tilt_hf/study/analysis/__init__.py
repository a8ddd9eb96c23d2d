"""This package computes scores from a study's finished runs, and tests the study's hypotheses."""
