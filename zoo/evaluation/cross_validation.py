"""Fitting and scoring models on shared folds. The results do not depend on the number of parallel workers."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from joblib import Parallel, delayed
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from zoo.datamodules import Raw, as_labels, as_raw, copy_groups, distinct, sample_weights, take
from zoo.evaluation.folds import N_FOLDS, SEEDS, Fold, label_vector, repeated_folds
from zoo.models.numerics.threads import thread_pools
from zoo.models.scoring.metrics import METRICS, Predictions

Record: TypeAlias = dict[str, float]
Measure: TypeAlias = Callable[[Any, "Table"], Record]
"""Further numbers about a fitted model, given its test rows."""

#: The scores that every fold records, and their keys in its record.
RECORDED = {"accuracy": "score", "balanced_accuracy": "balanced_accuracy", "r2": "score", "rmse": "rmse"}
_THREAD_OPTIONS = ("n_jobs", "nthread", "num_threads", "thread_count")


@dataclass(frozen=True)
class Scores:
    """One model's numbers on each fold. `scores["size"]` gives one of them as an array (folds,).

    Attributes:
        records: One for each fold. Each holds "score" (accuracy, or R²), "test_rows", and the CPU times
            "fit_seconds" and "predict_seconds"; then "balanced_accuracy" or "rmse"; and "size" for a model
            that has a `size_`.

    Example:
        >>> Scores([{"score": 0.8}, {"score": 0.9}]).format()
        '0.850 ± 0.071'
    """

    records: list[Record]

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        return np.array([record[name] for record in self.records])

    def __contains__(self, name: str) -> bool:
        return all(name in record for record in self.records)

    @property
    def step(self) -> float:
        """What one test row adds to an accuracy. 0 for R², which has no steps."""
        return 0.0 if "rmse" in self else 1 / float(self["test_rows"].max())

    def mean(self, name: str = "score") -> float:
        return float(self[name].mean())

    def sd(self, name: str = "score") -> float:
        """The sample standard deviation over the folds."""
        return float(self[name].std(ddof=1))

    def format(self, name: str = "score", digits: int = 3) -> str:
        return f"{self.mean(name):.{digits}f} ± {self.sd(name):.{digits}f}"


@dataclass(frozen=True)
class Table:
    """Raw rows, their targets, and perhaps their weights."""

    rows: Raw
    targets: NDArray[Any]
    weights: NDArray[np.float64] | None = None

    @classmethod
    def of(cls, X: Any, y: Any, sample_weight: Any = None) -> "Table":
        rows, targets = as_raw(X), label_vector(y, "y")
        if len(rows) != len(targets):
            raise ValueError(f"X has {len(rows)} rows, but y has {len(targets)} labels.")
        return cls(rows, targets, sample_weights(sample_weight, len(rows)))

    def folds(self, seeds: Iterable[int] = SEEDS, n_folds: int = N_FOLDS, *, stratify: bool) -> list[Fold]:
        """Those of `repeated_folds`, with the copies of a row kept together."""
        groups = copy_groups(self.rows, self.targets)
        return repeated_folds(self.targets, seeds, n_folds, stratify=stratify, groups=groups)

    def take(self, which: NDArray[np.intp]) -> "Table":
        weights = None if self.weights is None else self.weights[which]
        return Table(take(self.rows, which), self.targets[which], weights)


def cross_validate(
    models: Mapping[str, BaseEstimator],
    X: Any,
    y: Any,
    *,
    folds: Sequence[Fold] | None = None,
    sample_weight: Any = None,
    measure: Measure | None = None,
    n_jobs: int | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Scores]:
    """Score every model on the same folds: by default three seeds of five, stratified for classifiers.

    Copies of a row stay in one of the default folds, so that no model is scored on a row that it has learnt.

    Args:
        models: Estimators by name. Each runs on one thread, and a `random_state` of None takes the fold's seed.
        X: The rows, as an array or a frame.
        y: One label or number for each row.
        folds: Other folds, as from `repeated_folds`.
        sample_weight: Each row's weight, in the fits and in the scores.
        measure: Takes a fitted model and its test `rows`, `targets` and `weights`; returns more numbers by name.
        n_jobs: Fits to run at once, as joblib takes it. `joblib.parallel_config` chooses the backend.
        on_progress: Told how many fits are done, and of how many.

    Example:
        >>> from sklearn.dummy import DummyClassifier
        >>> cross_validate({"dummy": DummyClassifier()}, np.eye(10), [0, 1] * 5)["dummy"].mean()
        0.5
    """
    table = Table.of(X, y, sample_weight)
    folds = table.folds(stratify=not are_regressors([*models.values()])) if folds is None else folds
    jobs = [(name, fold) for name in models for fold in folds]
    results = {name: Scores([]) for name in models}
    records = score_folds([(models[name], table, fold) for name, fold in jobs], measure, n_jobs)
    on_progress(0, len(jobs))
    for done, ((name, _), record) in enumerate(zip(jobs, records, strict=True), start=1):
        results[name].records.append(record)
        on_progress(done, len(jobs))
    return results


def are_regressors(models: Sequence[BaseEstimator]) -> bool:
    kinds = {is_regressor(model) for model in models}
    if len(kinds) != 1:
        raise ValueError("The models to compare must be all classifiers or all regressors, and at least one.")
    return bool(kinds.pop())


def score_folds(
    jobs: Sequence[tuple[BaseEstimator, Table, Fold]], measure: Measure | None, n_jobs: int | None
) -> Iterator[Record]:
    """Each job's record, in order, as soon as it is known."""
    # Each fit limits the threads too. But under the threading backend, the first to end would lift the others' limit.
    with one_thread():
        try:
            parallel = Parallel(n_jobs, return_as="generator")
        except ValueError:  # some backends can only return all results at once
            parallel = Parallel(n_jobs)
        yield from parallel(delayed(_score_fold)(*job, measure) for job in jobs)


@contextmanager
def one_thread() -> Iterator[None]:
    """Keeps results reproducible: a sum that is shared between threads rounds differently for each number of them."""
    before = torch.get_num_threads()
    with thread_pools().limit(limits=1):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def _score_fold(model: BaseEstimator, table: Table, fold: Fold, measure: Measure | None) -> Record:
    model = _prepared_clone(model, fold.seed)
    train, test = table.take(fold.train), table.take(fold.test)
    weighting = {} if table.weights is None else {_weight_argument(model): train.weights}
    with one_thread():
        start = time.process_time()
        model.fit(train.rows, train.targets, **weighting)
        fitted = time.process_time()
        predicted = model.predict(test.rows)
        record = {"fit_seconds": fitted - start, "predict_seconds": time.process_time() - fitted}
        if measure:
            record |= measure(model, test)
    rows = predictions_of(model, test, predicted)
    for name in ("r2", "rmse") if is_regressor(model) else ("accuracy", "balanced_accuracy"):
        record[RECORDED[name]] = METRICS[name](rows)
    record["test_rows"] = len(fold.test)
    if (size := getattr(last_step(model), "size_", None)) is not None:
        record["size"] = size
    return {name: float(value) for name, value in record.items()}


def _prepared_clone(model: BaseEstimator, seed: int) -> BaseEstimator:
    """Seeded, and told to use one thread: libraries such as LightGBM overrule the limit on their thread pool."""
    model = clone(model)
    params = model.get_params()
    for name, value in params.items():
        owner, _, option = name.rpartition("__")
        if option == "random_state" and value is None:
            model.set_params(**{name: seed})
        # scikit-learn's own None is kept: it means one thread, and some of its classes warn if they get a number.
        elif option in _THREAD_OPTIONS and (
            value or not params.get(owner, model).__module__.startswith("sklearn.")
        ):
            model.set_params(**{name: 1})
    return model


def last_step(model: BaseEstimator) -> BaseEstimator:
    return last_step(model[-1]) if isinstance(model, Pipeline) else model


def _weight_argument(model: BaseEstimator) -> str:
    if isinstance(model, Pipeline):
        return f"{model.steps[-1][0]}__{_weight_argument(model[-1])}"
    if not has_fit_parameter(model, "sample_weight"):
        raise ValueError(f"The rows have weights, but {type(model).__name__} takes no sample_weight.")
    return "sample_weight"


def predictions_of(
    model: Any, test: Table, predicted: Any, *, ranked: bool = False, positive: Any = None
) -> Predictions:
    """Any estimator's predictions, in the form that the scores take.

    With `ranked`, they include a classifier's probabilities. A class that it was not trained on gets 0.
    """
    predicted = as_labels(predicted)
    if is_regressor(model):
        return Predictions(test.targets.astype(np.float64), predicted.astype(np.float64), test.weights)
    known = model.classes_ if ranked else []
    labels, numbers = distinct(np.concatenate([known, test.targets, predicted], dtype=object))
    columns, truth, predicted = np.split(numbers, [len(known), len(known) + len(predicted)])
    if not ranked:
        return Predictions(truth, predicted, test.weights)
    probabilities = np.zeros((len(truth), len(labels)))
    probabilities[:, columns] = _confidence(model, test.rows)
    at = labels.index(positive) if positive in labels else None
    return Predictions(truth, predicted, test.weights, probabilities, at)


def _confidence(model: Any, rows: Raw) -> NDArray[Any]:
    """(rows, classes): the classifier's probabilities, or else its margins, or else 1 for its predicted class."""
    if hasattr(model, "predict_proba"):
        return np.asarray(model.predict_proba(rows))
    if hasattr(model, "decision_function"):
        margins = np.asarray(model.decision_function(rows))
        return margins if margins.ndim == 2 else np.column_stack([-margins, margins])
    return np.asarray(model.predict(rows)[:, None] == model.classes_)
