"""Two optimizers that see through correlated inputs: Muon for the ensemble, and Shampoo for the other models."""
