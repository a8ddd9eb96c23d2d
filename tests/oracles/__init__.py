"""This package holds slow, simple reference implementations for testing the fast code."""
