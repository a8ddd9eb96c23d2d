"""A module that the user's layers import."""

SCALE = 1.0
