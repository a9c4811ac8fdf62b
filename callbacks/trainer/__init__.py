"""Keeping a running Trainer consistent while its model changes shape: optimizers, averages, DDP, other callbacks."""
