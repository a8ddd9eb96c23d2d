"""`pretrain`, on an `accelerate` loop."""
