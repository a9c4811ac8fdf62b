"""What the benchmarks share: the data sets, the models to beat, and ratios of CPU time."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import zoo.datamodules
from zoo.evaluation import Scores, cross_validate, repeated_folds
from zoo.evaluation.cross_validation import are_regressors, one_thread
from zoo.evaluation.folds import SEEDS

SIX_SETS = ("iris", "wine", "digits", "vehicle", "segment", "satimage")
LARGER_SETS = ("letter", "pendigits", "spambase", "magic", "adult", "credit_g")
REGRESSION_SETS = ("abalone", "concrete")

warnings.filterwarnings("ignore", category=ConvergenceWarning)


def argument_parser(description: str | None, sets: Iterable[str] = SIX_SETS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--sets", nargs="+", default=[*sets], help="the data sets, by name")
    parser.add_argument("--seeds", nargs="+", type=int, default=[*SEEDS], help="each gives five folds")
    parser.add_argument("--data-dir", type=Path, help="holds NAME.csv.gz for each set that is not built in")
    parser.add_argument("--jobs", type=int, default=1, help="folds to run at once")
    return parser


def load(name: str, data_dir: Path | None = None) -> tuple[Any, NDArray[Any]]:
    """Raw rows and targets: an array where all columns are numbers, else a frame with its text as categories."""
    if built_in := getattr(zoo.datamodules, f"{name.title().replace('_', '')}DataModule", None):
        frame, y = built_in().raw()
    elif data_dir and (path := next(Path(data_dir).rglob(f"{name}.csv.gz"), None)):
        frame = pd.read_csv(path)
        y = frame.pop(frame.columns[-1]).to_numpy()
    else:
        raise SystemExit(f"{name} is not built in: give a --data-dir that holds {name}.csv.gz.")
    text = frame.select_dtypes(exclude="number").columns
    return frame.astype(dict.fromkeys(text, "category")) if len(text) else frame.to_numpy(float), y


def run(
    models: dict[str, BaseEstimator],
    name: str,
    seeds: Iterable[int] = SEEDS,
    data_dir: Path | None = None,
    jobs: int = 1,
    **options: Any,
) -> dict[str, Scores]:
    """The protocol on one set: five shared folds for each seed."""
    X, y = load(name, data_dir)
    folds = repeated_folds(y, seeds, stratify=not are_regressors([*models.values()]))
    return cross_validate(models, X, y, folds=folds, n_jobs=jobs, **options)


def peer(name: str, **options: Any) -> BaseEstimator:
    """A `neural-trees` estimator, by class name, behind the standardisation that it needs."""
    import neural_trees

    return make_pipeline(StandardScaler(), getattr(neural_trees, name)(**options))


def lightgbm(regression: bool = False) -> BaseEstimator:
    """Untuned. It takes categories and missing cells as they are."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    return (LGBMRegressor if regression else LGBMClassifier)(n_jobs=1, verbose=-1)


def mlp(regression: bool = False, frame: bool = False) -> BaseEstimator:
    """scikit-learn's MLP with its defaults, on standardised numbers and, for a `frame`, one-hot categories."""
    inputs = make_pipeline(SimpleImputer(), StandardScaler())
    if frame:
        one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        inputs = make_column_transformer(
            (one_hot, make_column_selector(dtype_include="category")), remainder=inputs
        )
    if regression:
        return make_pipeline(inputs, TransformedTargetRegressor(MLPRegressor(), transformer=StandardScaler()))
    return make_pipeline(inputs, MLPClassifier())


def cpu_seconds(call: Callable[[], Any], repeats: int = 1) -> float:
    """The least CPU time of `repeats` calls, on one thread."""
    times = []
    with one_thread():
        for _ in range(repeats):
            start = time.process_time()
            call()
            times.append(time.process_time() - start)
    return min(times)


def speedup(ours: Scores, theirs: Scores, what: str = "fit_seconds") -> float:
    """How many times as fast we are on the same folds."""
    return theirs.mean(what) / ours.mean(what)


def print_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Markdown, each row as soon as it is known."""
    print("|", " | ".join(header), "|\n|" + " --- |" * len(header))
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
