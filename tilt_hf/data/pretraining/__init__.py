"""Reads the data that a model is pretrained on, and turns it into training batches."""
