"""Comparing models on the same folds, for `zoo compare` and `zoo reproduce`: what to fit, and what to report."""
