"""Which of two classes a reader watches, and when its probability says more than the predicted label does."""

from zoo.datamodules import Target

_RARE = 0.25


def risk_class(target: Target) -> int | None:
    """Of two classes, the one that has a threshold, or else one that was rare in training."""
    if target.positive is not None or not target.shares or len(target.shares) != 2:
        return target.positive
    return target.shares.index(min(target.shares)) if min(target.shares) < _RARE else None


def watched_class(target: Target) -> int | None:
    """Of two classes, the `risk_class`, or else the second. None for more classes, or a number."""
    if target.n_outputs != 2:
        return None
    return 1 if (at := risk_class(target)) is None else at
