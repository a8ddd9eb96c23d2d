"""Carries out a study's runs, either in long-lived local worker processes or as Slurm jobs."""
