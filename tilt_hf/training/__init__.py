"""Pretraining on `accelerate`, and transfer on `Trainer`."""
