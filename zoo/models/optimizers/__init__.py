"""The optimizers that see through correlated inputs: one each for GAL and the mixture, the trees, and the ensemble."""
