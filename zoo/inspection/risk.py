"""When the positive class's probability says more than the predicted label does."""

from zoo.datamodules import Target

_RARE = 0.25


def risk_class(target: Target) -> int | None:
    """The positive class, if it has a threshold or is so rare that it is seldom the predicted label."""
    at, shares = target.positive_class, target.base_rate
    is_rare = at is not None and shares is not None and shares[at] < _RARE
    return at if is_rare or target.positive is not None else None
