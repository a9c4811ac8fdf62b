"""A file or a frame to typed columns: what each column is, and how its cells are read."""
