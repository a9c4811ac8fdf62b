"""The engine for whole networks, in which all widths compete by their effect on the loss for each parameter.

`network` is its entry point. `readings` measures every width in one pass. From those measurements `candidates` ranks
new units, `surgeon` ranks the removals within a width, and `cuts` orders them across widths. `selection`, `teachers`
and `portable` decide which widths are left alone, and `report` tells the user. `named` serves the option `layers=`.

A trial works on a copy of the weights, and the pass keeps a square matrix of each reader's inputs. Together they take
two to three times the model's own memory.
"""
