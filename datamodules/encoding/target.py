"""The column to predict: class labels or numbers, to tensors and back."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..names import check_limit, fold, plain, quote
from ..reading.spelling import positions

MAX_CLASSES = 2_000
_LARGEST = 1e32  # of a standardised number, well within float32
_FAR = 100  # a mean this many median absolute deviations from the median has been dragged there by outliers
_IMBALANCE = 1.5  # classes are imbalanced where the largest is more than this many times the smallest

Task = Literal["classification", "regression"]


@dataclass(frozen=True)
class Target:
    """The column to predict.

    Attributes:
        name: As in the training table.
        classes: The user's labels in output order, or None for regression.
        mean, scale: What standardises a number. A constant target has the scale 0, and always comes back as it is.
        floor: The least number that is predicted: 0 where no training row was negative, and else None.
        center: The median, where it is subtracted in place of the mean. Outliers can drag the mean so far from the
            other values that float32 could not tell those apart.
        shares: Each class's share of the training rows, where it is known.
        weighted: Where the training rows had weights, each class's share of those, or else the weighted mean.
        positive, threshold: Of two classes, the one at this position is predicted from this probability up.
            Without a threshold, the likeliest class is.

    Example:
        >>> target = Target("sold", ["no", "yes"])
        >>> target.decode(target.encode(["Yes", "no"])).tolist()
        ['yes', 'no']
    """

    name: str
    classes: list[Any] | None = None
    mean: float = 0.0
    scale: float = 1.0
    floor: float | None = None
    center: float | None = None
    # These change no encoding, so rows need not be encoded again for them.
    shares: list[float] | None = field(default=None, compare=False)
    positive: int | None = field(default=None, compare=False)
    threshold: float | None = field(default=None, compare=False)
    weighted: list[float] | None = field(default=None, compare=False)

    @classmethod
    def of_classes(cls, name: str, labels: NDArray[Any]) -> Self:
        found = distinct(labels)[0]
        check_limit(
            len(found), MAX_CLASSES, f"classes in {name!r}", "choose another target, or task=regression"
        )
        if len(found) < 2:
            raise ValueError(
                f"The target {name!r} has only one class, {quote(found)}; two or more are needed."
            )
        return cls(name, sorted(found, key=lambda label: (isinstance(label, str), label)))

    @classmethod
    def of_numbers(cls, name: str, labels: NDArray[Any], *, robust: bool = False) -> Self:
        """With `robust`, for a loss that ignores outliers, the scale is capped so that they cannot squash the rest."""
        values = _numbers(name, labels)
        size = float(np.abs(values).max()) or 1.0  # squares of the values themselves may overflow
        floor = 0.0 if values.min() >= 0 else None
        values = values / size
        mean, median = float(values.mean()), float(np.median(values))
        center, scale = None, float(values.std())
        distances = np.abs(values[values != median] - median)
        if len(distances) and abs(mean - median) > (far := _FAR * float(np.median(distances))):
            center, scale = median * size, min(scale, far) if robust else scale
        return cls(name, None, mean * size, scale * size, floor, center)

    @property
    def origin(self) -> float:
        """The number that is standardised to 0."""
        return self.mean if self.center is None else self.center

    @property
    def task(self) -> Task:
        return "regression" if self.classes is None else "classification"

    @property
    def n_outputs(self) -> int:
        return 1 if self.classes is None else len(self.classes)

    def spelling_notes(self) -> list[str]:
        """Names the classes that differ only in case or punctuation: one may be a typing error."""
        alike: dict[str, list[str]] = {}
        for label in self.classes or ():
            alike.setdefault(fold(str(label)).rstrip(".,;!"), []).append(label)
        return [
            f"{quote(labels)} are different classes of {self.name!r}; if they mean the same, spell them alike."
            for labels in alike.values()
            if len(labels) > 1
        ]

    def with_base_rate(self, y: Tensor, weights: NDArray[np.float64] | None = None) -> Self:
        """Sets `shares` and `weighted` from these encoded labels, unless training has already set them."""
        if self.shares or self.weighted or not len(y):
            return self
        weights = weights / weights.sum() if weights is not None and weights.any() else None
        if self.classes is None:
            weighted = None if weights is None else [float(self.true_numbers(y) @ weights)]
            return replace(self, weighted=weighted)
        shares = np.bincount(y.numpy(), minlength=self.n_outputs) / len(y)
        weighted = None if weights is None else np.bincount(y.numpy(), weights, self.n_outputs).tolist()
        return replace(self, shares=shares.tolist(), weighted=weighted)

    @property
    def base_rate(self) -> list[float] | None:
        """The constant prediction: each class's share of the training rows, or their mean."""
        return self.weighted or (self.shares if self.classes else [self.mean])

    @property
    def positive_class(self) -> int | None:
        """Of two classes, the one that scores, plots and a threshold are about. None for any other target.

        Unless `positive` names it, it is the rare one, or the second where neither is rare. Rarity goes by weight,
        and by rows where the weights even the classes out.
        """
        if self.n_outputs != 2 or self.positive is not None:
            return self.positive
        uneven = (each for each in (self.weighted, self.shares) if each and are_uneven(each))
        return next((int(np.argmin(each)) for each in uneven), 1)

    def place_of(self, label: Any, purpose: str) -> int:
        """A class's position. Raises ValueError for any other label, saying for what `purpose` it was given."""
        if not self.classes:
            raise ValueError(
                f"{self.name!r} is a number, so there is no class {label!r} {purpose}: leave it out."
            )
        (at,) = positions([label], self.classes)
        if at < 0:
            raise ValueError(f"There is no class {label!r} {purpose}: choose from {quote(self.classes)}.")
        return at

    def threshold_record(self) -> dict[str, Any]:
        """The "positive" label and its "threshold", or nothing."""
        if self.classes is None or self.positive is None:
            return {}
        return {"positive": self.classes[self.positive], "threshold": self.threshold}

    def encode(self, labels: ArrayLike) -> Tensor:
        """Labels (rows,) to int64 class indices, or to float32 standardised numbers."""
        labels = as_labels(labels)
        if self.classes is None:
            numbers = torch.from_numpy(_numbers(self.name, labels) - self.origin) / (self.scale or 1.0)
            return numbers.clamp(-_LARGEST, _LARGEST).float()
        found, codes = distinct(labels)
        indices = positions(found, self.classes)
        if unknown := [label for label, index in zip(found, indices, strict=True) if index < 0]:
            raise ValueError(
                f"{self.name!r} holds {quote(unknown)}, but the classes are {quote(self.classes)}."
            )
        return torch.from_numpy(np.array(indices, dtype=np.int64)[codes])

    def choose(self, expected: Tensor) -> Tensor:
        """The encoded prediction (rows,), from class probabilities or standardised numbers (rows, outputs)."""
        if self.classes is None:
            if self.floor is None or not self.scale:
                return expected[:, 0]
            return expected[:, 0].clamp_min((self.floor - self.origin) / self.scale)
        if self.positive is None or self.threshold is None:
            return expected.argmax(1)
        return torch.where(expected[:, self.positive] >= self.threshold, self.positive, 1 - self.positive)

    def predict(self, expected: Tensor) -> NDArray[Any]:
        """As `choose`, but the user's labels, or numbers in the target's units."""
        return self.decode(expected[:, 0] if self.classes is None else self.choose(expected))

    def true_numbers(self, y: Tensor) -> NDArray[np.float64]:
        """The inverse of `encode`, with no floor. A 0 comes back exactly, since a deviance is steep there."""
        numbers = y.double().numpy() * (self.scale or 1.0) + self.origin
        return np.where((y == self.encode([0.0]).to(y.dtype)).numpy(), 0.0, numbers)

    def decode(self, encoded: Tensor) -> NDArray[Any]:
        """Class indices (rows,) to the user's labels, or standardised numbers to the target's units."""
        encoded = encoded.detach().cpu()
        if self.classes is None:
            return self.numbers(encoded).numpy()
        return np.asarray(as_labels(self.classes)[encoded.numpy()])

    def numbers(self, standardised: Tensor) -> Tensor:
        """In the target's units, as float64. It exports to ONNX, which would round plain numbers to float32."""
        floor = -math.inf if self.floor is None else self.floor
        scale, origin, least = torch.tensor([self.scale, self.origin, floor], dtype=torch.float64).unbind()
        return (standardised.double() * scale + origin).maximum(least)


def are_uneven(totals: ArrayLike) -> bool:
    """Whether classes of these sizes are imbalanced. Empty ones do not count."""
    sizes = np.asarray(totals)
    return bool(sizes.max() > _IMBALANCE * sizes[sizes > 0].min())


def as_labels(labels: Any) -> NDArray[Any]:
    """A vector that keeps each label's type. numpy alone makes text of [1, "a"], and floats of [1, None]."""
    if hasattr(labels, "to_pandas"):  # polars or Arrow
        labels = labels.to_list() if hasattr(labels, "to_list") else labels.to_pandas()
    if hasattr(labels, "iloc") and labels.shape[1:] == (1,):
        labels = labels.iloc[:, 0]
    if hasattr(labels, "isna") and labels.ndim == 1 and not isinstance(labels.dtype, np.dtype):
        boxed = np.where(labels.isna(), np.array(None), labels.astype(object))
        labels = np.array(boxed.tolist()) if set(map(type, boxed)) in ({bool}, {int}, {float}) else boxed
    mixed = isinstance(labels, list | tuple) and len(set(map(type, labels))) > 1
    array = np.asarray(labels, dtype=object if mixed else None)
    if array.ndim == 2 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 1:
        raise ValueError(f"The labels have shape {array.shape}; one label a row is needed.")
    return array


def declares_classes(labels: Any) -> bool:
    """Whether a pandas or polars column has a categorical type."""
    return str(getattr(labels, "dtype", "")).lower().startswith(("categor", "enum", "dictionary"))


def has_label(labels: NDArray[Any]) -> NDArray[np.bool_]:
    return ~pd.isna(labels)


def distinct(labels: NDArray[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """The different labels, and each row's position among them."""
    if labels.dtype == object:
        codes, found = pd.factorize(labels, use_na_sentinel=False)
    else:
        found, codes = np.unique(labels, return_inverse=True)
    return [plain(label) for label in found], codes


def infer_task(labels: NDArray[Any]) -> Task:
    """Whether labels are classes or numbers. Text is always classes, and so are two values of any kind.

    Whole numbers that repeat are classes if there are at most 10, or at most 20 that count up from 0 or 1, or at most
    100 that count up so and are all about equally frequent.
    """
    if labels.dtype == object and all(type(plain(label)) in (int, float) for label in labels):
        labels = labels.astype(np.float64)
    if labels.dtype.kind not in "iuf":
        return "classification"
    values, counts = np.unique(labels, return_counts=True)
    if len(values) <= 2:
        return "classification"
    if (values != np.floor(values)).any() or counts.mean() < 2:
        return "regression"
    numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    even = len(values) <= 100 and counts.min() >= max(5, counts.mean() / 4)
    few = len(values) <= (20 if numbered else 10)
    return "classification" if few or (numbered and even) else "regression"


def _numbers(name: str, labels: NDArray[Any]) -> NDArray[np.float64]:
    try:
        values = labels.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"Regression needs numbers in {name!r} ({error}); try task=classification."
        ) from None
    if not np.isfinite(values).all():
        raise ValueError(f"The target {name!r} holds {values[~np.isfinite(values)][0]}; it must be finite.")
    return values
