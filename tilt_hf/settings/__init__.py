"""Every setting of a run, defined once for Python and for the command line."""
