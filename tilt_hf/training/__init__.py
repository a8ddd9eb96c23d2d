"""Runs pretraining, which is built on `accelerate`, and transfer, which is built on `Trainer`."""
