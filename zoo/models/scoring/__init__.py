"""Measuring a model: the table of scores, their logging, and its columns' importances."""
