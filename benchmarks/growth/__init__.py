"""Grown networks beside fixed ones, in held-out loss against CPU time."""
