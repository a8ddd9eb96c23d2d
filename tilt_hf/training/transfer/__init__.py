"""This package implements `transfer`, with a training loop built on `transformers.Trainer`."""
