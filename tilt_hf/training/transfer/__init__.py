"""`transfer`, on a `Trainer`."""
