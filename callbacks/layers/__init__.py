"""Growing and pruning the hidden layers of a model. A *width* is a set of units that must change in number together.

- `tracing` finds the widths of any module.
- `pair` is the engine for one dense width: two Linear layers with an element-wise activation between them.
- `network` is the engine for whole networks, in which widths of every kind compete.

The pair engine serves `GALNetwork` and the width that `layers=` names. It grows much smaller layers, which fit
worse when the learning rate is low. So without `layers=`, even a single hidden layer goes to the whole-network engine.
"""
