"""The ensemble on tables with free text, against TF-IDF under a linear model.

    python -m benchmarks.text --data-dir DIR

Every NAME.csv.gz in the folder is a table with its target last, and one more is generated, in which numbers and text
both matter. A random 30% of the rows is the test. The error is 1 - AUC for two classes, log loss for more, and RMSE
for numbers. The rival takes character 2- to 4-grams within words of each column of text, and standardised numbers,
under scikit-learn's ridge or logistic regression. "Tuned" is its least error over a few penalties, chosen on the test
rows themselves, so that no tuning of it could do much better. Time is CPU seconds to fit and predict.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.common import argument_parser, cpu_seconds, print_table
from zoo.estimators import GALEnsembleClassifier, GALEnsembleRegressor

OTHER_PENALTIES = (10, 3, 0.3, 0.1, 0.03)


def generated(n_rows: int = 5000) -> pd.DataFrame:
    """Five of a remark's twelve words set its tone, which adds to the target and changes the effect of a number."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice([*"abcdefghiklmnoprstu"], rng.integers(3, 9))) for _ in range(2000)])
    chosen = np.c_[rng.integers(100, size=(n_rows, 5)), rng.integers(100, 2000, (n_rows, 7))]
    tone, x = rng.normal(size=100)[chosen[:, :5]].sum(1) / 5**0.5, rng.normal(size=(n_rows, 4))
    target = tone * (1 + x[:, 0] / 2) + np.sin(2 * x[:, 1]) + x[:, 2] + rng.normal(size=n_rows) / 2
    remarks = [" ".join(each) for each in words[rng.permuted(chosen, axis=1)]]
    return pd.DataFrame(x, columns=[*"abcd"]).assign(remark=remarks, target=target)


def rival(X: pd.DataFrame, regression: bool, penalty: float = 1.0) -> Any:
    inputs = make_column_transformer(
        *(
            (TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4)), name)
            for name in X.select_dtypes(exclude="number")
        ),
        remainder=make_pipeline(SimpleImputer(), StandardScaler()),
    )
    return make_pipeline(inputs, Ridge(penalty) if regression else LogisticRegression(C=1 / penalty))


def error_and_seconds(model: Any, split: list[Any]) -> tuple[float, float]:
    X, X_test, y, y_test = split
    predict, found = "predict_proba" if hasattr(model, "predict_proba") else "predict", []
    seconds = cpu_seconds(lambda: found.append(getattr(model.fit(X, y), predict)(X_test)))
    if predict == "predict":
        return root_mean_squared_error(y_test, found[0]), seconds
    if len(model.classes_) == 2:
        return 1 - roc_auc_score(y_test, found[0][:, 1]), seconds
    return log_loss(y_test, found[0], labels=model.classes_), seconds


def measure(name: str, table: pd.DataFrame, seeds: list[int], tuned: bool) -> list[str]:
    X, y = table.iloc[:, :-1], table.iloc[:, -1]
    X = X.fillna(dict.fromkeys(X.select_dtypes(exclude="number"), ""))
    regression, results = y.dtype.kind in "if", []
    for seed in seeds:
        split = train_test_split(X, y, test_size=0.3, random_state=seed, stratify=None if regression else y)
        score = partial(error_and_seconds, split=split)
        ours = score((GALEnsembleRegressor if regression else GALEnsembleClassifier)(random_state=seed))
        theirs = score(rival(X, regression))
        others = [score(rival(X, regression, each))[0] for each in OTHER_PENALTIES * tuned]
        results.append([*ours, *theirs, min(theirs[0], *others) if tuned else np.nan])
    error, seconds, their_error, their_seconds, best = np.mean(results, 0)
    errors = [f"{each:.4g}" for each in (error, their_error, best)]
    return [name, f"{len(y):,}", *errors, f"{seconds:.1f}", f"{seconds / their_seconds:.2f}"]


def main() -> None:
    parser = argument_parser(__doc__, sets=())
    parser.add_argument("--tuned", action="store_true", help="also tune the rival, which is slow")
    options = parser.parse_args()
    paths = sorted(options.data_dir.glob("*.csv.gz")) if options.data_dir else []
    read = partial(pd.read_csv, keep_default_na=False, na_values=[""])
    tables = {path.name.removesuffix(".csv.gz"): read(path) for path in paths} | {"generated": generated()}
    GALEnsembleRegressor().fit(np.eye(20), np.arange(20.0))  # the first fit also imports and warms up
    print_table(
        ["table", "rows", "ours", "TF-IDF", "tuned", "our seconds", "times TF-IDF's"],
        (measure(name, tables[name], options.seeds, options.tuned) for name in options.sets or tables),
    )


if __name__ == "__main__":
    main()
