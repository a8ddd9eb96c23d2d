"""The tasks that a model can be transferred to or scored on, with their heads and metrics."""
