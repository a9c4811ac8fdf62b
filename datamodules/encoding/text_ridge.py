"""Fitting a text's scores: a ridge regression of the targets on its n-grams, once without each fold.

The table's numbers and flags are in the regression too, so that what they explain is no noise to the text. A score is
the n-grams' part alone. A training row gets it from the fit without its own fold, and a new row from the mean of all
fits. The penalty is the one with the least out-of-fold error.

The *evidence* is what the text gains, in standard errors, on rows whose text is in no other fold. A name that merely
comes back with the same label gains nothing there.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from ..source import Indices
from .ngrams import Vocabulary, distinct_texts
from .out_of_fold import TrainingLabels
from .scaling import CLIP, Scaling
from .text import TextColumn

Matrix = NDArray[np.float32]

_N_FITS = 5  # the labels' folds are merged into so many, since each takes a fit
_PENALTIES = (27, 9, 3, 1, 0.3, 0.1, 0.03)  # tried in this order until the error rises
_TOLERANCE, _MOST_STEPS = 0.2, 30  # of the solver: a closer solution predicts no better
_MOST_SCORES = 100  # the most frequent classes get one, since each takes a weight for every n-gram
_MOST_COVARIATES, _ROWS_PER_COVARIATE = 32, 20  # more would be slow, or would fit noise
_COVARIATE_LENGTH = 20.0  # of each one's column, so that even the largest penalty hardly shrinks it


class TextRidge:
    """The fits for one column's `cells`, beside the same rows' `labels` and `others` (rows, features).

    Attributes:
        outputs: Those that get a score.
        scores: These rows' own, out of fold and centred, (rows, outputs).
    """

    def __init__(self, cells: Any, others: Matrix, labels: TrainingLabels) -> None:
        self._target, folds = labels.target, labels.folds % _N_FITS
        self.outputs = labels.outputs
        if labels.target.n_outputs > 2:
            self.outputs = sorted(np.argsort(-np.bincount(labels.y), kind="stable")[:_MOST_SCORES].tolist())
        # As for a quantile, far outliers are clipped. One would otherwise decide the weights of its words.
        y = np.stack([*map(replace(labels, quantile=0.5).column, self.outputs)], 1)
        y = ((y - y.mean(0)) / (y.std() or 1)).astype(np.float32)
        texts, codes = distinct_texts(cells)
        self._vocabulary, covariates = Vocabulary.fit(texts), _covariates(others, y)
        blocks, start = [], 0
        for block in self._vocabulary.vectors([texts[at] for at in codes]):
            blocks.append(hstack([csr_array(covariates[start : (start := start + block.shape[0])]), block]))
        # All fits are solved side by side: a column for each fit and output, in which that fit's fold weighs nothing.
        weights = labels.weights[:, None] * (folds[:, None] != np.arange(_N_FITS).repeat(y.shape[1]))
        problem = np.tile(y, _N_FITS), weights.astype(np.float32)

        def errors(x: list[Any], solution: Matrix) -> Any:
            return labels.weights * np.square(y - _own_fold(_product(x, solution), folds)).sum(1)

        solution, least = None, np.full(len(y), np.inf)
        for penalty in _PENALTIES:
            solution = _solve(blocks, *problem, penalty, solution)
            if (found := errors(blocks, solution)).sum() >= least.sum():
                break
            best, best_penalty, least = solution, penalty, found
        without_text = errors([covariates], _solve([covariates], *problem, best_penalty, None))
        new = is_new(codes, folds)
        gains = np.bincount(np.unique(codes[new], return_inverse=True)[1], (without_text - least)[new])
        self.evidence = (
            float(gains.sum() / (gains.std() * math.sqrt(len(gains)) + 1e-300)) if new.any() else 0.0
        )
        best[: covariates.shape[1]] = 0
        scores, self._weights = _product(blocks, best), best[covariates.shape[1] :]
        self._means = scores.mean(0)
        self.scores = _own_fold(scores - self._means, folds)

    def held_out_scores(self, cells: Any, folds: Indices) -> Matrix:
        """The same as `scores`, for other training rows."""
        texts, codes = distinct_texts(cells)
        scores = np.concatenate([block @ self._weights for block in self._vocabulary.vectors(texts)])
        return _own_fold(scores[codes] - self._means, folds % _N_FITS)

    def columns(self, name: str) -> Iterator[TextColumn]:
        """One for each output whose scores differ between rows."""
        by_fit = (_N_FITS, len(self.outputs))
        weights = self._weights.reshape(-1, *by_fit).mean(1).astype("<f2")
        centers = self._means.reshape(by_fit).mean(0).tolist()
        for output, own, center, scores in zip(self.outputs, weights.T, centers, self.scores.T, strict=True):
            if own.any() and (spread := float(scores.std())):
                scaling = Scaling(center - CLIP * spread, center + CLIP * spread, center, spread)
                low, high = center + float(scores.min()), center + float(scores.max())
                label = str(self._target.classes[output]) if self._target.classes else ""
                own_fields = {"output": output, "label": label, "weights": own.tobytes()}
                yield TextColumn(name, False, scaling, low, high, **own_fields, **self._vocabulary._asdict())


def is_new(codes: Indices, folds: Indices) -> NDArray[np.bool_]:
    """For each row, whether its text is in no other fold."""
    seen = np.zeros((codes.max() + 1, folds.max() + 1), bool)
    seen[codes, folds] = True
    return np.asarray(seen.sum(1)[codes] == 1)


def _covariates(others: Matrix, y: Matrix) -> Matrix:
    """An orthogonal basis, which is quick to solve for, of a constant and the features most correlated with `y`."""
    others = others - others.mean(0)
    strength = np.square(y.T @ others).sum(0) / (others.var(0) + 1e-6)
    chosen = np.argsort(-strength, kind="stable")[: min(_MOST_COVARIATES, len(y) // _ROWS_PER_COVARIATE)]
    basis, sizes, _ = np.linalg.svd(np.c_[np.ones(len(y)), others[:, chosen]], full_matrices=False)
    return np.asarray(_COVARIATE_LENGTH * basis[:, sizes > 1e-4 * sizes[0]], np.float32)


def _own_fold(by_fit: Matrix, folds: Indices) -> Matrix:
    """From (rows, fits * outputs), the (rows, outputs) of the fit that left each row out."""
    return by_fit.reshape(len(folds), _N_FITS, -1)[np.arange(len(folds)), folds]


def _product(blocks: list[Any], solution: Matrix) -> Matrix:
    return np.concatenate([block @ solution for block in blocks])


def _solve(blocks: list[Any], y: Matrix, weights: Matrix, penalty: float, start: Matrix | None) -> Matrix:
    """Weighted ridge regressions of each column of `y` on a matrix in `blocks` of rows, by conjugate gradients."""
    ends = np.cumsum([block.shape[0] for block in blocks])

    def gradient(misses: Matrix, solution: Matrix) -> Matrix:
        total = penalty * solution
        for block, own in zip(blocks, np.split(weights * misses, ends[:-1]), strict=True):
            total += block.T @ own
        return total

    def dots(left: Matrix, right: Matrix) -> Matrix:
        return np.asarray(np.einsum("ij,ij->j", left, right).clip(1e-20))

    solution = np.zeros((blocks[0].shape[1], y.shape[1]), np.float32) if start is None else start.copy()
    direction = residual = -gradient(_product(blocks, solution) - y, solution)
    size = dots(residual, residual)
    for _ in range(_MOST_STEPS):
        curved = gradient(_product(blocks, direction), direction)
        step = size / dots(direction, curved)
        solution += step * direction
        residual = residual - step * curved
        size, before = dots(residual, residual), size
        # The residual over the penalty bounds the distance from the exact solution.
        if size.sum() <= (_TOLERANCE * penalty) ** 2 * dots(solution, solution).sum():
            break
        direction = residual + size / before * direction
    return solution
