"""What pruning has done to a model."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from re import sub

Ruler = tuple[str, str, int, int, int]
"""Where to read a width's size: (layer, tensor, axis, others, per_unit), for size = (length - others) // per_unit."""


@dataclass(frozen=True)
class Summary:
    """A model at one moment.

    Attributes:
        widths: The units of each width, by the name that the layer which makes them had before any block was removed.
        blocks: The names of the children of each stack of residual blocks, likewise. Empty without `blocks=True`.
        parameters: Their number. A teacher's do not count.
        flops: Those of the forward pass on one batch. None for a model that proposes its own removals.
        loss: The mean loss on the rows that pruning measures on. On other rows it rises more.
        latency: The seconds of that forward pass, under `cost="latency"`.
        rulers: Where each width's size can be read from a tensor.

    Example:
        >>> Summary({"net.0": 16}, {}, parameters=147, flops=2048, loss=0.31).widths["net.0"]
        16
    """

    widths: dict[str, int]
    blocks: dict[str, list[str]]
    parameters: int
    flops: int | None
    loss: float
    latency: float | None = None
    rulers: dict[str, Ruler] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class PruningReport:
    """A model just before its first cut, and at the end. Print it for a table.

    Attributes:
        before: The model as it was.
        after: The pruned model. It lacks the widths of the blocks that have gone.

    Example:
        >>> before, after = Summary({"net.0": 16}, {}, 147, 2048, 0.31), Summary({"net.0": 8}, {}, 75, 1024, 0.32)
        >>> print(PruningReport(before, after))
        parameters: 147 -> 75 (51%)
        FLOPs of a batch: 2,048 -> 1,024 (50%)
        loss on the sample: 0.31 -> 0.32
        net.0: 16 -> 8
    """

    before: Summary
    after: Summary

    @property
    def widths(self) -> dict[str, tuple[int, int]]:
        """Each width before and after. One whose block has gone has 0 units."""
        return {name: (size, self.after.widths.get(name, 0)) for name, size in self.before.widths.items()}

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        old, new = self.before, self.after
        yield f"parameters: {old.parameters:,} -> {new.parameters:,} ({new.parameters / max(old.parameters, 1):.0%})"
        if old.flops and new.flops:
            yield f"FLOPs of a batch: {old.flops:,} -> {new.flops:,} ({new.flops / old.flops:.0%})"
        if old.latency and new.latency:
            yield f"latency: {1e3 * old.latency:.4g} -> {1e3 * new.latency:.4g} ms ({new.latency / old.latency:.0%})"
        yield f"loss on the sample: {old.loss:.4g} -> {new.loss:.4g}"
        for stack, names in old.blocks.items():
            left = new.blocks.get(stack, [])
            gone = ", ".join(name for name in names if name not in left)
            line = f"{stack or 'the model'}: {len(names)} -> {len(left)} modules"
            yield f"{line}, without {gone}" if gone else line
        alike: dict[tuple[str, int], dict[str, int]] = {}
        for name, (size, now) in self.widths.items():
            alike.setdefault((pattern(name), size), {})[name] = now
        for (family, size), sizes in alike.items():
            label = f"{family} ({len(sizes)} layers)" if len(sizes) > 1 else next(iter(sizes))
            shown = {*sizes.values()} if len({*sizes.values()}) == 1 else sizes.values()
            yield f"{label}: {size} -> {', '.join(map(str, shown))}"


def pattern(name: str) -> str:
    """What the names of a model's repeated blocks have in common."""
    return sub(r"\d+", "*", name)
