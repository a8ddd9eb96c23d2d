"""From a study file to its design and its claims."""
