"""Targets of transfer. Each is its data, its head and its metric."""
