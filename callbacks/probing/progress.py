"""Saying how far a long pass has come."""

from collections.abc import Iterator, Sequence
from time import monotonic
from typing import TypeVar

from lightning.pytorch.utilities import rank_zero_info

QUIET_SECONDS = 10.0  # a pass that is shorter says nothing, and a longer one does not flood a log

T = TypeVar("T")


def with_progress(items: Sequence[T], task: str) -> Iterator[T]:
    start = last = monotonic()
    for done, item in enumerate(items):
        if done and (now := monotonic()) - last >= QUIET_SECONDS:
            last, left = now, (now - start) * (len(items) - done) / done
            rank_zero_info(f"{task}: {done} of {len(items)}, about {left:.0f} s to go")
        yield item
