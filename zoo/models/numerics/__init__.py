"""The limits of the machine: its memory, its floating point and its threads."""
