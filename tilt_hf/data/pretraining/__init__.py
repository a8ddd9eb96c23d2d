"""From a source to the batches of a pretraining objective."""
