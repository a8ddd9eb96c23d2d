"""Doing a study's runs: in warm local workers, or as Slurm jobs."""
