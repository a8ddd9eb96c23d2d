"""This package turns a study's finished runs into scores, statistical tests and verdicts."""
