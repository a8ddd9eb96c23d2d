"""This package draws a report's dot plots, curves and heat map with matplotlib."""
