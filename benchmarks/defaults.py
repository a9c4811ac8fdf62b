"""Every estimator, with default settings, on generated tables: no fit may crash or lose to a plain baseline.

    python -m benchmarks.defaults --seeds 0 1 2 3 4 --results FILE

A fit is scored on fresh rows by its skill: the share of the best constant's loss that it removes. For a number that
is R², and for classes the same with log loss. One score is *clearly* below another if it is lower by more than 0.05.
On a small table, where the luck of the sample moves scores about that far, the margin is 0.1. A table is small
under 1,000 effective rows, or under 100 rows of a rare class.

    every table      The fit neither crashes nor is clearly worse than the base rate of its training rows.
    linear signal    It is not clearly worse than ridge or logistic regression with a cross-validated penalty, in
                     skill or, for two classes, in AUROC.
    easy signal      It has at least half of the skill of the rule that made the table.
    no signal        The ensemble's `cv_scores_` are not above chance by both the margin and three standard errors.

Less is fair to ask of two models. Nearest neighbours count every column alike and average a few labels, so they must
find a signal only in up to three columns with no noise beside them, and need not match a linear model. A hard tree
gives one probability a leaf and cuts between two groups of classes at a time, so the omnivariate tree is compared with
the linear model by its accuracy, and only for two or three classes.
"""

import argparse
import math
import sys
import time
import warnings
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import xlogy
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegressionCV, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import zoo.estimators
from benchmarks import suite
from benchmarks.default_tables import TABLES, Floats, Sample, Table
from zoo.evaluation.cross_validation import one_thread

# The start of each estimator's class name, by preset.
MODELS = suite.MODELS | {"omnivariate": "OmnivariateTree", "knn": "WeightedKNN"}
MARGIN, SMALL_TABLE_MARGIN = 0.05, 0.1
SMALL_ROWS, SMALL_CLASS = 1000, 100
COLUMNS = [*suite.FIT, "skill", "linear_skill", "true_skill", "seconds", "size", "failures"]

Scores = dict[str, float]


def estimator_class(model: str, table: Table) -> Any:
    """None where the model does not predict numbers."""
    return getattr(zoo.estimators, MODELS[model] + ("Classifier" if table.classes else "Regressor"), None)


def scores_of(predicted: Floats, sample: Sample) -> Scores:
    """The scores to be expected on the fresh rows. Taking the truth for their labels leaves out the labels' luck."""
    truth = sample.truth
    if truth.ndim == 1:
        return {
            "skill": 1 - (np.mean((predicted - truth) ** 2) + sample.noise) / (truth.var() + sample.noise)
        }
    loss, base_loss = (-xlogy(truth, each).sum() for each in (predicted.clip(1e-15), truth.mean(0)))
    scores = {
        "skill": 1 - loss / base_loss,
        "accuracy": truth[np.arange(len(truth)), predicted.argmax(1)].mean(),
    }
    if truth.shape[1] == 2:
        labels = np.repeat([0, 1], len(truth))
        scores["auroc"] = roc_auc_score(labels, np.tile(predicted[:, 1], 2), sample_weight=truth.T.ravel())
    return scores


def fit_and_score(estimator: Any, X: Any, fresh: Any, sample: Sample) -> Scores:
    estimator.fit(X, sample.y, sample_weight=sample.weight)
    if sample.truth.ndim == 1:
        return scores_of(estimator.predict(fresh), sample)
    probabilities = np.zeros_like(sample.truth)  # the training rows may lack a class
    probabilities[:, estimator.classes_] = estimator.predict_proba(fresh)
    return scores_of(probabilities, sample)


@lru_cache(1)
def sample_and_baselines(table: Table, seed: int) -> tuple[Sample, dict[str, Scores]]:
    sample = table.sample(seed)
    base_rate = DummyClassifier() if table.classes else DummyRegressor()
    baselines = {
        "truth": scores_of(sample.truth, sample),
        "base rate": fit_and_score(base_rate, sample.X, sample.fresh, sample),
    }
    if table.signal == "linear":
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        text = make_column_selector(dtype_exclude="number")
        encoder = make_column_transformer((one_hot, text), remainder=StandardScaler()).fit(sample.X)
        penalties = np.logspace(-2, 3, 6)
        linear = (
            LogisticRegressionCV(Cs=1 / penalties, cv=3, scoring="neg_log_loss")
            if table.classes
            else RidgeCV(penalties)
        )
        baselines["linear"] = fit_and_score(linear, *map(encoder.transform, (sample.X, sample.fresh)), sample)
    return sample, baselines


def margin_for(table: Table, sample: Sample) -> float:
    weight = np.ones(table.rows) if sample.weight is None else sample.weight
    small = weight.sum() ** 2 / np.square(weight).sum() < SMALL_ROWS or 0 < table.positives < SMALL_CLASS
    return SMALL_TABLE_MARGIN if small else MARGIN


def lowest_allowed(
    model: str, table: Table, baselines: dict[str, Scores], margin: float
) -> Iterator[tuple[str, float, str]]:
    """Each demand on a model: the score's name, its lowest allowed value, and what falling short of it means."""
    yield "skill", baselines["base rate"]["skill"] - margin, "worse than the base rate"
    has_noise = table.noise_columns or table.noise_categories[0]
    if table.easy and not (model == "knn" and (has_noise or table.columns > 3)):
        yield "skill", baselines["truth"]["skill"] / 2, "missed the signal"
    compared = {"knn": [], "omnivariate": ["accuracy"] if table.classes <= 3 else []}
    for name in compared.get(model, ["skill", "auroc"]):
        if name in baselines.get("linear", {}):
            yield name, baselines["linear"][name] - margin, "worse than a linear model"


def highest_by_chance(table: Table, sample: Sample, margin: float) -> Scores:
    """The cross-validated scores that a table without a signal may get."""
    if not table.classes:
        return {"r2": margin}
    counts = np.bincount(sample.y)
    commonest = counts.max() / table.rows
    highest = {"accuracy": commonest + max(margin, 3 * math.sqrt(commonest * (1 - commonest) / table.rows))}
    if table.classes == 2:
        highest["auroc"] = 0.5 + max(margin, 3 * math.sqrt((table.rows + 1) / 12 / counts.prod()))
    return highest


def try_defaults(model: str, table: Table, seed: int) -> dict[str, Any]:
    """Fits one model on one table. The result's "failures" is empty if it met every demand."""
    with one_thread(), warnings.catch_warnings(action="ignore"):
        sample, baselines = sample_and_baselines(table, seed)
        estimator, start = estimator_class(model, table)(random_state=seed), time.process_time()
        scores = fit_and_score(estimator, sample.X, sample.fresh, sample)
        seconds = time.process_time() - start
    margin = margin_for(table, sample)
    failures = [
        f"{meaning}: {name} {scores[name]:.3f} is under {lowest:.3f}"
        for name, lowest, meaning in lowest_allowed(model, table, baselines, margin)
        if not scores[name] >= lowest
    ]
    if table.signal == "none" and hasattr(type(estimator), "cv_scores_"):
        failures += [
            f"noise scores as signal: cross-validated {name} {estimator.cv_scores_[name]:.3f} is over {highest:.3f}"
            for name, highest in highest_by_chance(table, sample, margin).items()
            if not estimator.cv_scores_[name] <= highest
        ]
    return {
        "skill": scores["skill"],
        "linear_skill": baselines.get("linear", {}).get("skill"),
        "true_skill": baselines["truth"]["skill"],
        "seconds": seconds,
        "size": estimator.size_,
        "failures": "; ".join(failures),
    }


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2, 3, 4])
    parser.add_argument("--models", nargs="+", choices=[*MODELS], default=[*MODELS])
    parser.add_argument("--tables", nargs="+", default=[""], help="those whose name contains any of these")
    parser.add_argument(
        "--results", type=Path, help="a CSV file that keeps the fits, so that a run continues"
    )
    parser.add_argument("--again", action="store_true", help="also repeat the fits that --results has")
    args = parser.parse_args(argv)
    if unknown := [part for part in args.tables if not any(part in name for name in TABLES)]:
        parser.error(f"No table's name contains {unknown[0]!r}. They are: {', '.join(TABLES)}")
    args.tables = [name for name in TABLES if any(part in name for part in args.tables)]
    return args


def main(argv: list[str] | None = None) -> int:
    args = arguments(argv)
    results = suite.Records(args.results, COLUMNS)
    for seed in args.seeds:
        for name in args.tables:
            for model in args.models:
                if estimator_class(model, TABLES[name]) and (
                    args.again or not results.has(name, model, seed)
                ):
                    try:
                        results.add(name, model, seed, **try_defaults(model, TABLES[name], seed))
                    except Exception as error:  # a crash is one more failure, and the other fits go on
                        results.add(name, model, seed, failures=f"crashed: {error!r}")
    fits = results.frame.query("table in @args.tables and model in @args.models and seed in @args.seeds")
    failed = fits[fits["failures"].fillna("") != ""].sort_values(suite.FIT)
    for fit in failed.itertuples():
        print(f"{fit.table}, {fit.model}, seed {fit.seed}: {fit.failures}")
    print(
        f"{len(failed)} of {len(fits)} fits failed. They took {fits['seconds'].sum():.0f} CPU seconds in all."
    )
    return int(len(failed) > 0)


if __name__ == "__main__":
    sys.exit(main())
