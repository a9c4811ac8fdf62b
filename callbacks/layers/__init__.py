"""Growing and pruning the hidden layers of a model. A *width* is a set of units that must change in number together.

- `tracing` finds the widths of any module.
- `pair` is the engine for one dense width: two Linear layers with an element-wise activation between them.
- `network` is the engine for whole networks, in which widths of every kind compete.
"""
