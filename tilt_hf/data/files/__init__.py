"""This package finds the files or dataset splits that a user has given, and parses them."""
