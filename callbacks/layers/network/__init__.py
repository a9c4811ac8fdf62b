"""The engine for whole networks, in which all widths compete by their effect on the loss for their cost.

- `network` is its entry point. `named` adapts it to the option `layers=`, and `depth` to `BlockInsertion`.
- `scope` decides which widths may change, and `report` tells the user.
- `readings` measures every width, with the help of `rare_tokens`. `work` gives the costs in FLOPs and latency.
- From those measurements, `candidates` ranks new units, and `removal` the units and blocks to take out.

The measurements of one pass take up to the weights' own memory, and the rest wait in temporary files. The proof of a
width doubles its layers for a moment, so the peak is about three times the weights.
"""
