"""Features that need the labels: target statistics, the parts of a date, and embeddings. Start at `deriving`."""
