"""Finding the widths of any module, and growing and pruning them.

`tracing` follows each dimension through a step, by the rules of `operations`, and `finding` proves the widths that this
shows. `readings` measures them all in one pass, from which `surgeon` ranks removals and `candidates` new units.
`network` puts these together for the callbacks, and `named` for one width. `pair` is the case of two Linear layers.
"""

from .pair import LinearPair

__all__ = ["LinearPair"]
