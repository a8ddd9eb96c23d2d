"""Run folders and their checkpoints, in plain files."""
