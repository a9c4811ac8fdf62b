"""Handling a batch of unknown structure: tensors in any nest of tuples, lists, dicts and dataclasses."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.apply_func import apply_to_collection  # type: ignore[attr-defined]
from torch import Tensor

_LONG = 64  # a row with more entries than this may take much memory to run
_SHORT = 16  # positions enough for attention and pooling to mix several


def map_tensors(batch: Any, function: Callable[[Tensor], Any]) -> Any:
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def tensors_within(value: Any) -> Iterator[Tensor]:
    """The tensors in nested containers. Unlike `tensors_in` it rebuilds no container, so any output is safe."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_within(each)
    elif is_dataclass(value):
        slots = {each.name: getattr(value, each.name, None) for each in fields(value)}
        yield from tensors_within(getattr(value, "__dict__", slots))


def tensors_in(batch: Any) -> list[Tensor]:
    """The tensors of a batch, in the order in which `map_tensors` visits them."""
    found: list[Tensor] = []
    map_tensors(batch, lambda tensor: found.append(tensor) or tensor)  # type: ignore[func-returns-value]
    return found


def copied(batch: Any) -> Any:
    """A batch that a step may pop from or change in place."""
    return map_tensors(batch, Tensor.clone)


def joined(batches: Sequence[Any]) -> Any:
    """One batch with the rows of all. What does not have an entry for each row is the first batch's."""
    n_rows = count_rows(batches[0])
    alike = zip(*map(tensors_in, batches), strict=True)
    tensors = (torch.cat(each) if each[0].shape[:1] == (n_rows,) else each[0] for each in alike)
    return map_tensors(batches[0], lambda _: next(tensors))


def some_rows(batch: Any, rows: slice) -> Any:
    """A batch of those `rows`. What does not have an entry for each row stays whole."""
    n_rows = count_rows(batch)
    return map_tensors(batch, lambda each: each[rows].contiguous() if each.shape[:1] == (n_rows,) else each)


def has_long_rows(batch: Any) -> bool:
    return any(each.shape[1:].numel() > _LONG for each in tensors_within(batch))


def shortened(batch: Any) -> list[Any]:
    """The batch with its long sequences cut to their start, and to their end. Empty if it has none.

    A sequence is the second axis of tokens (rows, length), or of vectors (rows, length, features).
    """
    tensors = [*tensors_within(batch)]
    sequences = (
        each for each in tensors if each.ndim == 3 or (each.ndim == 2 and not each.is_floating_point())
    )
    lengths = {each.shape[1] for each in sequences if each.shape[1] > _LONG}
    # Other whole numbers may be positions, and on a GPU an index that is out of range ends the process.
    indices = (
        each for each in tensors if lengths.isdisjoint(each.shape[1:]) and not each.is_floating_point()
    )
    if not lengths or any(not each.is_cpu and each.ge(_SHORT).any() for each in indices):
        return []

    def cut(part: slice, tensor: Tensor) -> Tensor:
        parts = (part if at and size in lengths else slice(None) for at, size in enumerate(tensor.shape))
        return tensor[(*parts,)].contiguous()

    return [map_tensors(batch, partial(cut, part)) for part in (slice(_SHORT), slice(-_SHORT, None))]


def spaced(tensor: Tensor, most: int) -> Tensor:
    """At most `most` entries from all over a tensor."""
    # An odd stride, so that they do not all lie in one column.
    return tensor.detach().flatten()[:: tensor.numel() // most + 1 | 1]


def is_close(expected: Tensor, found: Tensor, relative: float, absolute: float = 0.0) -> bool:
    """Whether the norm of the difference is within the tolerances. Entries that are not finite count as zero."""
    expected, found = (each.float().nan_to_num(0, 0, 0) for each in (expected, found))
    return bool((expected - found).norm() <= relative * expected.norm() + absolute)


def count_rows(batch: Any) -> int:
    """The length of the first tensor that has one."""
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def count_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
