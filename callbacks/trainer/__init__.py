"""Keeping a live Trainer whole while its model changes shape."""
