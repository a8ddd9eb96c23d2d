"""Studies: grids of pretraining and transfer runs that together answer one question.

The package `file` parses a study file into a `Design`, and `expansion` turns that into a `Plan`
that lists every run. The `executors` carry out the runs in a `StudyFolder`. Then `analysis`
computes statistics from their results, and `report` presents them.
"""
