"""The suite of real tables: each model's error and fit time, as ratios to default CatBoost's.

    python -m benchmarks.suite --data-dir DIR --models gal_ensemble gal:price=4,prune=false --results FILE

DIR holds a NAME.csv.gz for each table, with the target last: text for classes, else numbers. Its rivals.csv has
CatBoost's and LightGBM's errors and CPU seconds, and `--fit-rivals` adds those that it lacks.

For each seed, 30% of the rows are held out, stratified for classes. The error is 1 - AUC for two classes, log loss
for more, and RMSE for numbers. A model's score is the geometric mean, over tables and seeds, of its error divided by
CatBoost's, each ratio held between 2/3 and 3/2. Times are CPU seconds on one thread. LightGBM is timed beside each
fit, and CatBoost's recorded time is scaled by how much slower or faster LightGBM ran than in the record.
"""

import argparse
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy.stats import gmean
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score
from sklearn.model_selection import train_test_split

import zoo.estimators
from benchmarks.common import cpu_seconds, print_table
from benchmarks.rivals import RIVALS, rival, with_dates_as_numbers
from zoo.evaluation.cross_validation import one_thread

# The start of each estimator's class name, by preset.
MODELS = {
    "gal_ensemble": "GALEnsemble",
    "soft_forest": "SoftForest",
    "soft_tree": "SoftTree",
    "gal": "GAL",
    "hme": "MixtureOfExperts",
}
LABELS = {"catboost": "CatBoost", "lightgbm": "LightGBM", "realmlp": "RealMLP", **MODELS, "hme": "Mixture"}
LARGE_TABLES = ("flights",)
TEST_SHARE = 0.3
RATIO_LIMITS = 2 / 3, 3 / 2
FIT = ["table", "model", "seed"]
RIVAL_COLUMNS = [*FIT, "error", "seconds"]
RESULT_COLUMNS = [*RIVAL_COLUMNS, "lightgbm_seconds", "loss_over_base_rate", "size"]


def read_table(path: Path) -> tuple[pd.DataFrame, NDArray[Any]]:
    X = pd.read_csv(path, keep_default_na=False, na_values=[""])
    return X, X.pop(X.columns[-1]).to_numpy()


@dataclass
class Split:
    """One seed's training and test rows of one table."""

    X: pd.DataFrame
    y: NDArray[Any]
    seed: int

    def __post_init__(self) -> None:
        self.regression = self.y.dtype.kind in "if"
        self.train, self.test = train_test_split(
            np.arange(len(self.y)),
            test_size=TEST_SHARE,
            random_state=self.seed,
            stratify=None if self.regression else self.y,
        )

    def measure(self, estimator: Any, X: pd.DataFrame) -> dict[str, float]:
        """The error, the fit's CPU seconds, and the log loss or squared error as a share of the base rate's."""
        rows, labels = X.iloc[self.train], self.y[self.train]
        with one_thread():
            start = time.process_time()
            estimator.fit(rows, labels)
            seconds = time.process_time() - start
            error, loss = self.error_and_loss(estimator, X)
        base_rate = (DummyRegressor if self.regression else DummyClassifier)().fit(rows, labels)
        return {
            "error": error,
            "seconds": seconds,
            "loss_over_base_rate": loss / self.error_and_loss(base_rate, X)[1],
        }

    def measure_rival(self, name: str) -> dict[str, float]:
        X = with_dates_as_numbers(self.X)
        return self.measure(rival(name, X.iloc[self.train], self.regression, self.seed), X)

    @cached_property
    def lightgbm_seconds(self) -> float:
        X = with_dates_as_numbers(self.X).iloc[self.train]
        (_, prepare), (_, model) = rival("lightgbm", X, self.regression, self.seed).steps
        rows, labels = prepare.transform(X), self.y[self.train]
        return cpu_seconds(lambda: model.fit(rows, labels))

    def error_and_loss(self, fitted: Any, X: pd.DataFrame) -> tuple[float, float]:
        rows, truth = X.iloc[self.test], self.y[self.test]
        if self.regression:
            loss = mean_squared_error(truth, fitted.predict(rows))
            return loss**0.5, loss
        probabilities, classes = fitted.predict_proba(rows), fitted.classes_
        loss = log_loss(truth, probabilities, labels=classes)
        return 1 - roc_auc_score(truth == classes[1], probabilities[:, 1]) if len(
            classes
        ) == 2 else loss, loss


class Records:
    """Fits, kept in a CSV file if one is given, so that a run continues. Of two alike, the later counts."""

    def __init__(self, path: Path | None, columns: list[str]) -> None:
        self.path, self.columns = path, columns
        self.rows = pd.read_csv(path).to_dict("records") if path and path.exists() else []

    @property
    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.rows, columns=self.columns).drop_duplicates(FIT, keep="last")

    def has(self, *fit: Any) -> bool:
        return any(fit == tuple(row[key] for key in FIT) for row in self.rows)

    def add(self, *fit: Any, **measured: Any) -> None:
        self.rows.append(dict(zip(FIT, fit, strict=True)) | measured)
        if self.path:
            row = pd.DataFrame(self.rows[-1:], columns=self.columns)
            row.to_csv(self.path, mode="a", header=not self.path.exists(), index=False, float_format="%.6g")


def estimator_for(model: str, regression: bool, seed: int) -> Any:
    """From a preset's name, which options may follow: gal:price=4,prune=false."""
    name, _, options = model.partition(":")
    if name not in MODELS:
        raise SystemExit(f"There is no model {name!r}. Choose from {', '.join(MODELS)}.")
    kind = getattr(zoo.estimators, MODELS[name] + ("Regressor" if regression else "Classifier"))
    return kind(random_state=seed, **yaml.safe_load("{" + options.replace("=", ": ") + "}"))


def warm_up(model: str) -> None:
    """A process's first fit also pays for imports."""
    X = pd.DataFrame({"number": np.arange(60.0), "text": ["a", "b", "c"] * 20})
    estimator_for(model, True, 0).set_params(max_epochs=1).fit(X, X["number"])
    rival("lightgbm", X, True, 0).fit(X, X["number"])


def fit_what_is_missing(args: argparse.Namespace, rivals: Records, results: Records) -> None:
    warmed_up = set()
    for table in args.tables:
        for seed in args.seeds:
            split = Split(*read_table(args.data_dir / f"{table}.csv.gz"), seed)
            for name in RIVALS:
                if args.fit_rivals and not rivals.has(table, name, seed):
                    measured = split.measure_rival(name)
                    if name == "lightgbm":
                        measured["seconds"] = split.lightgbm_seconds
                    rivals.add(table, name, seed, **measured)
            if not all(rivals.has(table, name, seed) for name in RIVALS):
                print(f"Skipping seed {seed} of {table}, which rivals.csv lacks. --fit-rivals adds it.")
                continue
            for model in args.models:
                if args.again or not results.has(table, model, seed):
                    if model not in warmed_up:
                        warm_up(model)
                        warmed_up.add(model)
                    estimator = estimator_for(model, split.regression, seed)
                    measured = split.measure(estimator, split.X)
                    measured |= {"lightgbm_seconds": split.lightgbm_seconds, "size": estimator.size_}
                    results.add(table, model, seed, **measured)


def beside_catboost(results: pd.DataFrame, rivals: pd.DataFrame) -> pd.DataFrame:
    """Our fits and the rivals', each with CatBoost's error, and the seconds that it would have taken there."""
    recorded = rivals.pivot(index=["table", "seed"], columns="model", values=["error", "seconds"])
    fits = pd.concat([results, rivals]).set_index(["table", "seed"])
    recorded = recorded.reindex(fits.index)
    fits["lightgbm_seconds"] = fits["lightgbm_seconds"].astype(float).fillna(recorded["seconds", "lightgbm"])
    fits["catboost_seconds"] = (
        recorded["seconds", "catboost"] * fits["lightgbm_seconds"] / recorded["seconds", "lightgbm"]
    )
    fits["error_ratio"] = fits["error"] / recorded["error", "catboost"]
    fits["time_ratio"] = fits["seconds"] / fits["catboost_seconds"]
    return fits.reset_index().astype(dict.fromkeys(["seconds", "error_ratio", "time_ratio"], float))


def scores(fits: pd.DataFrame) -> pd.DataFrame:
    """A row for each model, the best first."""

    def summarise(own: pd.DataFrame) -> pd.Series:
        return pd.Series(
            {
                "fits": len(own),
                "score": gmean(own["error_ratio"].clip(*RATIO_LIMITS)),
                "time": gmean(own["time_ratio"]),
                "summed time": own["seconds"].sum() / own["catboost_seconds"].sum(),
                "time in LightGBM's": gmean(own["seconds"] / own["lightgbm_seconds"]),
                "worst loss": own["loss_over_base_rate"].max(),
            }
        )

    return fits.groupby("model").apply(summarise).sort_values("score")


def print_fits(fits: pd.DataFrame) -> None:
    header = [
        "table",
        "model",
        "error",
        "in CatBoost's",
        "seconds",
        "in CatBoost's",
        "loss in base rate's",
        "size",
    ]
    columns = ["error", "error_ratio", "seconds", "time_ratio", "loss_over_base_rate", "size"]
    means = fits.groupby(["table", "model"])[columns].mean()
    print_table(header, ([*names, *(f"{value:.4g}" for value in row)] for names, row in means.iterrows()))


def print_scores(summary: pd.DataFrame) -> None:
    header = [
        "model",
        "fits",
        "score",
        "time in CatBoost's",
        "summed time in CatBoost's",
        "time in LightGBM's",
    ]
    print_table(
        [*header, "worst loss in base rate's"],
        (
            [model, int(fits), *("" if pd.isna(value) else f"{value:.3f}" for value in values)]
            for model, (fits, *values) in summary.iterrows()
        ),
    )


def plot(summary: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.85", linewidth=1, zorder=0)
    axes.axvline(1, color="0.85", linewidth=1, zorder=0)
    for model, row in summary.iterrows():
        colour = "tab:blue" if str(model).partition(":")[0] in MODELS else "0.4"
        point = row["time"], row["score"]
        axes.scatter(*point, color=colour, s=45)
        label = LABELS.get(str(model), str(model))
        beside = (summary["time"] / row["time"]).between(1, 3, "right")
        crowded = (beside & ((summary["score"] - row["score"]).abs() < 0.01)).any()
        side = {"xytext": (-7, 0), "ha": "right"} if crowded else {"xytext": (7, 0), "ha": "left"}
        axes.annotate(label, point, textcoords="offset points", va="center", color=colour, **side)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="CPU time to fit (CatBoost = 1)", ylabel="Error (CatBoost = 1)")
    axes.set_title("Default settings on real tables: lower and further left is better", fontsize="medium")
    axes.margins(0.18, 0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the tables and rivals.csv")
    parser.add_argument(
        "--models", nargs="*", default=[*MODELS], help="presets, each with options if you like"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tables", nargs="+", help=f"by default all but {', '.join(LARGE_TABLES)}")
    parser.add_argument(
        "--results", type=Path, help="a CSV file that keeps the fits, so that a run continues"
    )
    parser.add_argument("--again", action="store_true", help="also repeat the fits that --results has")
    parser.add_argument("--fit-rivals", action="store_true", help="add to rivals.csv what it lacks")
    parser.add_argument("--plot", type=Path, help="an image file for error against fit time")
    args = parser.parse_args(argv)
    present = sorted(path.name.removesuffix(".csv.gz") for path in args.data_dir.glob("*.csv.gz"))
    args.tables = args.tables or [name for name in present if name not in LARGE_TABLES]
    if absent := [name for name in args.tables or ["NAME"] if name not in present]:
        parser.error(f"{args.data_dir} has no {absent[0]}.csv.gz")
    return args


def main(argv: list[str] | None = None) -> None:
    args = arguments(argv)
    rivals, results = (
        Records(args.data_dir / "rivals.csv", RIVAL_COLUMNS),
        Records(args.results, RESULT_COLUMNS),
    )
    fit_what_is_missing(args, rivals, results)
    asked = "table in @args.tables and seed in @args.seeds"
    ours, theirs = results.frame.query(f"{asked} and model in @args.models"), rivals.frame.query(asked)
    if theirs.empty:
        raise SystemExit("rivals.csv has none of these tables and seeds. --fit-rivals adds them.")
    fits = beside_catboost(ours, theirs)
    print_fits(fits[fits["model"].isin(args.models or RIVALS)])
    print()
    print_scores(scores(fits))
    if args.plot:
        plot(scores(fits)).savefig(args.plot, dpi=130)


if __name__ == "__main__":
    main()
