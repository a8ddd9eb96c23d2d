"""Loads, checks, freezes and transplants a model's body: all but its embeddings and head."""
