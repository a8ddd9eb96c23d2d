"""Pretraining and transfer share this code for processes, hardware, optimizers and checkpoints."""
