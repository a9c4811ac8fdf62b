"""Finding the widths of any module.

`tracer` runs a training step and follows each tensor dimension, as a symbol from `dims`, through torch's basic
operations by the rules of `operations`. `finding` then verifies each width by running the model at other sizes.
`widths` describes the result, and makes the edits that change a width's number of units. `tally` gives the model's
cost at other sizes. `skips` sees residual connections in the same trace, and `stacks` verifies their blocks.
"""
