"""What a callback remembers of a run, and what it reports of its changes."""
