"""Parses a study file into a `Design`. No code outside this package handles YAML nodes."""
