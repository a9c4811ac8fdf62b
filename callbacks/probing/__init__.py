"""Measuring a model on a sample of rows, with no side effects on it."""
