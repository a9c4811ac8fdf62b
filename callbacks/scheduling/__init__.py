"""How long a run is, when a callback acts in it, and a learning-rate schedule that follows growth."""
