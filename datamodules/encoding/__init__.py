"""Typed columns to features, and labels to targets: all that a checkpoint keeps of its data."""
