"""Measuring a model on a sample of rows, without leaving a trace."""
