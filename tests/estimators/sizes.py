def small(kind):
    """The options that keep a forest or an ensemble small, for a test in which its size does not matter."""
    defaults = kind().get_params()
    return {name: 2 for name in ("n_trees", "n_members") if name in defaults}
