"""Saving, loading and resuming a model whose shapes have changed."""
