"""This package implements `pretrain`, with a training loop built on `accelerate`."""
