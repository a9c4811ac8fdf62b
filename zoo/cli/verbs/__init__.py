"""One module for each verb, with a `run(argv)` that raises ValueError or OSError for bad input."""
