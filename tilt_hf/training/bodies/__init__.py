"""Loads, checks, freezes and reuses a model's body, which is all but its embeddings and head."""
