"""Fitting a text's scores: a ridge regression of the targets on its n-grams, once without each fold.

The table's numbers and flags are in the regression too, as *covariates*, so that what they explain is no noise to the
text. A score is the n-grams' part alone. A training row gets it from the fit without its own fold, and a new row from
the mean of all fits. The penalty is lowered for as long as the out-of-fold error falls.

The *evidence* is what the text gains over the covariates, in standard errors, on the rows whose text is in no other
fold. A person's name that merely comes back with the same label gains nothing there.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack
from torch import Tensor
from torch.nn.functional import embedding_bag

from ...source import Indices
from ..derived.out_of_fold import TrainingLabels
from ..scaling import Scaling
from .column import TextColumn
from .ngrams import Vocabulary, are_numbered, distinct_texts

Matrix = NDArray[np.float32]

_N_FITS = 5  # the labels' folds are merged into this many, since each fold costs one fit
_PENALTIES = (27, 9, 3, 1, 0.3, 0.1, 0.03)  # for rows of length 1, from hardly any signal to hardly any noise
# The solver's steps at each penalty. It starts from the last solution, and a closer one predicts no better.
_STEPS = 3
MOST_SCORES = 200  # the most frequent classes get one, since each takes a weight for every n-gram
_MOST_COVARIATES, _ROWS_PER_COVARIATE = 32, 20  # more would be slow, or would fit noise


class TextRidge:
    """The fits for one column's `cells`, beside the same rows' `others` (rows, features) and `labels`.

    Attributes:
        outputs: The positions of the target's outputs that get a score.
        scores: These rows' scores, out of fold and centred, (rows, outputs).
        evidence: The text's gain in standard errors.
    """

    def __init__(self, cells: Any, others: Matrix, labels: TrainingLabels) -> None:
        self._classes, self.outputs = labels.target.classes, labels.outputs(MOST_SCORES)
        folds = labels.folds % _N_FITS
        # As for a quantile, far outliers are clipped. One would otherwise decide the weights of its words.
        y = np.stack([*map(replace(labels, quantile=0.5).column, self.outputs)], 1)
        y = ((y - y.mean(0)) / (y.std() or 1)).astype(np.float32)
        texts, codes = distinct_texts(cells)
        self._numbered = are_numbered(texts)
        if self._numbered:
            texts, codes = distinct_texts(cells, numbered=True)
        self._vocabulary = Vocabulary.fit(texts)
        x = vstack([*self._vocabulary.vectors([texts[at] for at in codes])], "csr")
        # All fits are solved side by side, as (rows, fits, outputs). In each, one fold weighs nothing.
        weights = labels.weights[:, None] * (folds[:, None] != np.arange(_N_FITS))
        solutions = _ridge_path(x, *map(_tensor, (_covariates(others, y), y, weights)))
        errors = []
        for solution, misses in solutions:
            errors.append(labels.weights * np.square(_own_fold(misses.numpy(), folds)).sum(1))
            if len(errors) > 2 and errors[-1].sum() >= errors[-2].sum():
                errors.pop()
                break
            self._weights = solution.numpy()
        new = is_new(codes, folds)  # rows that share a text count as one
        gains = np.bincount(np.unique(codes[new], return_inverse=True)[1], (errors[0] - errors[-1])[new], 1)
        self.evidence = float(gains.sum() / (gains.std() * math.sqrt(len(gains)) or math.inf))
        scores = _times(x, _tensor(self._weights)).numpy()
        self._means = scores.mean(0)
        self.scores = _own_fold(scores - self._means, folds)

    def held_out_scores(self, cells: Any, folds: Indices) -> Matrix:
        """The same as `scores`, for other training rows."""
        texts, codes = distinct_texts(cells, self._numbered)
        scores = torch.cat([_times(x, _tensor(self._weights)) for x in self._vocabulary.vectors(texts)])
        return _own_fold(scores.numpy()[codes] - self._means, folds % _N_FITS)

    def columns(self, name: str) -> Iterator[TextColumn]:
        """A fitted column for each output whose scores differ between rows."""
        weights, centers = self._weights.mean(1).astype("<f2"), self._means.mean(0).tolist()
        for output, own, center, scores in zip(self.outputs, weights.T, centers, self.scores.T, strict=True):
            if own.any() and (spread := float(scores.std())):
                yield TextColumn(
                    name,
                    scaling=Scaling.linear(center, spread),
                    minimum=center + float(scores.min()),
                    maximum=center + float(scores.max()),
                    output=output,
                    label=str(self._classes[output]) if self._classes else "",
                    numbered=self._numbered,
                    weights=own.tobytes(),
                    **self._vocabulary._asdict(),
                )


def is_new(codes: Indices, folds: Indices) -> NDArray[np.bool_]:
    """For each row, whether its text is in no other fold."""
    seen = np.zeros((codes.max() + 1, folds.max() + 1), bool)
    seen[codes, folds] = True
    return np.asarray(seen.sum(1)[codes] == 1)


def _covariates(others: Matrix, y: Matrix) -> Matrix:
    """A constant, and the features that are most correlated with `y`."""
    others = others - others.mean(0)
    strength = np.square(y.T @ others).sum(0) / (others.var(0) + 1e-6)
    chosen = np.argsort(-strength, kind="stable")[: min(_MOST_COVARIATES, len(y) // _ROWS_PER_COVARIATE)]
    return np.asarray(np.c_[np.ones(len(y), np.float32), others[:, chosen]])


def _ridge_path(
    x: csr_array, covariates: Tensor, y: Tensor, weights: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """The n-grams' weights and all rows' residuals: without the text, and then at each penalty.

    By conjugate gradients, after the covariates are projected out of both `x` and `y` (Frisch, Waugh and Lovell).
    """
    unexplained, transposed = _projection(covariates, weights), x.T.tocsr()
    misses = unexplained(y[:, None].expand(-1, _N_FITS, -1))
    pull = _times(transposed, weights[..., None] * misses)  # minus the gradient of the squared error
    solution = torch.zeros_like(pull)
    yield solution, misses
    for penalty in _PENALTIES:
        solution, direction, size = solution.clone(), torch.zeros_like(pull), pull.new_ones(1)
        for _ in range(_STEPS):
            descent = pull.sub(solution, alpha=penalty)
            size, before = descent.square().sum(0).clamp_min(1e-20), size
            direction = descent.addcmul_(direction, size / before)
            moved = unexplained(_times(x, direction))
            curvature = (weights[..., None] * moved.square()).sum(0) + penalty * direction.square().sum(0)
            step = size / curvature.clamp_min(1e-20)
            solution.addcmul_(step, direction)
            misses = misses - step * moved
            pull = _times(transposed, weights[..., None] * misses)
        yield solution, misses


def _projection(covariates: Tensor, weights: Tensor) -> Callable[[Tensor], Tensor]:
    """Takes (rows, fits, outputs) to its residuals after each fit's least squares on the covariates."""
    weighted = weights.T[:, None].double() * covariates.T
    solver = (torch.linalg.pinv(weighted @ covariates.double(), rtol=1e-6) @ weighted).float()
    return lambda z: z - (covariates @ (solver @ z.transpose(0, 1))).transpose(0, 1)


def _times(x: csr_array, dense: Tensor) -> Tensor:
    """`x @ dense` for a `dense` of any shape. With many classes, this is several times as fast as scipy's product."""
    indices, starts, data = map(torch.from_numpy, (x.indices, x.indptr[:-1], x.data))
    product = embedding_bag(indices, dense.flatten(1), starts, mode="sum", per_sample_weights=data)
    return product.view(len(starts), *dense.shape[1:])


def _own_fold(by_fit: Matrix, folds: Indices) -> Matrix:
    """From (rows, fits, outputs), each row's (rows, outputs) of the fit that left it out."""
    return by_fit[np.arange(len(folds)), folds]


def _tensor(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(array).float()
