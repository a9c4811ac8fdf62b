"""The engine for whole networks, in which all widths compete by their effect on the loss for their cost.

`network` is its entry point. `readings` measures every width. From those measurements `candidates` ranks new units,
`surgeon` ranks the removals within a width, and `cuts` orders them across widths. `work` gives the costs in FLOPs and
latency, `aiming` meets a budget in the latter, and `dropping` sets whole blocks against units. `selection`, `teachers`
and `portable` decide what is left alone, and `report` tells the user. `named` serves the option `layers=`.

The measurements of one pass take up to the weights' own memory, and the rest wait on a `shelf`. The proof of a width
doubles its layers for a moment, so the peak is about three times the weights.
"""
