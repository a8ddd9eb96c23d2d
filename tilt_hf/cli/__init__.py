"""This package is the command line. It imports heavy libraries only when a command needs them."""
