"""The first run on a new GPU: it times a step, checks the results, and can start a study.

Start it as `python -m benchmarks.gpu`, or with `make gpu`. That process imports no large library,
so it can name a missing one at once, and can save the logs of a child that crashes.
"""
