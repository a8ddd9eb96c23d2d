"""From a study file to its `Design`. YAML nodes never leave this folder."""
