"""Pruning for speed: `prune` beside other rules at the same measured latency. See `__main__`."""
