"""From finished runs to scores, statistics and verdicts."""
