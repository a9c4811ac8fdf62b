"""The gain rule with its defaults, beside the peer, scikit-learn's MLP and LightGBM.

python -m benchmarks.gain --model gal six patterns noise doubling
python -m benchmarks.gain --model tree tables --data-dir DIR
"""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import gmean
from sklearn.base import BaseEstimator

from benchmarks import patterns
from benchmarks.common import (
    LARGER_SETS,
    REGRESSION_SETS,
    SIX_SETS,
    argument_parser,
    lightgbm,
    load,
    mlp,
    peer,
    print_table,
    run,
    speedup,
)
from zoo.estimators import GALClassifier, GALRegressor, SoftTreeClassifier, SoftTreeRegressor
from zoo.fitting import MAX_EPOCHS

Rows = Iterator[list[Any]]

ESTIMATORS = {"gal": (GALClassifier, GALRegressor), "tree": (SoftTreeClassifier, SoftTreeRegressor)}
PATTERN_SEEDS = range(8)
RIVALS = "MLP", "LightGBM"


def ours(model: str, regression: bool = False, **options: Any) -> BaseEstimator:
    return ESTIMATORS[model][regression](**options)


def theirs(model: str) -> BaseEstimator:
    return peer("GALNetwork", max_epochs=150) if model == "gal" else peer("SoftDecisionTree")


def six(args: Namespace) -> Rows:
    yield ["set", "accuracy", "size", "fit, s", "peer's accuracy", "peer's fit, s", "our share of its time"]
    shares = []
    for name in args.sets or SIX_SETS:
        models = {"ours": ours(args.model), "peer": theirs(args.model)}
        us, them = run(models, name, args.seeds, args.data_dir, args.jobs).values()
        shares.append(1 / speedup(us, them))
        seconds = [f"{each.mean('fit_seconds'):.2f}" for each in (us, them)]
        yield [
            name,
            us.format(),
            us.format("size", 1),
            seconds[0],
            them.format(),
            seconds[1],
            f"{shares[-1]:.2f}",
        ]
    yield ["geometric mean", "", "", "", "", "", f"{gmean(shares):.2f}"]


def hard_patterns(args: Namespace) -> Rows:
    yield ["pattern", "least accuracy of 8 seeds", "mean accuracy", "mean size"]
    for make in (patterns.xor, patterns.spirals, patterns.checkerboard):
        fitted = [ours(args.model, random_state=seed).fit(*make(seed)) for seed in PATTERN_SEEDS]
        scores = [each.score(*make(1000 + seed)) for seed, each in enumerate(fitted)]
        size = np.mean([each.size_ for each in fitted])
        yield [make.__name__, f"{min(scores):.3f}", f"{np.mean(scores):.3f}", f"{size:.1f}"]


def noise(args: Namespace) -> Rows:
    yield ["random labels on", "largest size of 8 seeds", "mean size"]
    tables = {"Gaussian noise": patterns.random_labels(0)}
    tables |= {name: load(name, args.data_dir) for name in args.sets or SIX_SETS}
    for name, (X, y) in tables.items():
        sizes = [
            ours(args.model, random_state=seed).fit(X, np.random.default_rng(seed).permutation(y)).size_
            for seed in PATTERN_SEEDS
        ]
        yield [name, max(sizes), f"{np.mean(sizes):.1f}"]


def doubling(args: Namespace) -> Rows:
    limits = MAX_EPOCHS, 2 * MAX_EPOCHS
    yield ["set", *(f"accuracy / size, at most {limit} epochs" for limit in limits)]
    for name in args.sets or SIX_SETS:
        models = {str(limit): ours(args.model, max_epochs=limit) for limit in limits}
        results = run(models, name, args.seeds, args.data_dir, args.jobs)
        yield [name, *(f"{each.format()} / {each.mean('size'):.1f}" for each in results.values())]


def tables(args: Namespace) -> Rows:
    yield ["set", "accuracy or R²", "size", "fit, s", *args.against]
    for name in args.sets or (*LARGER_SETS, *REGRESSION_SETS):
        regression, frame = name in REGRESSION_SETS, hasattr(load(name, args.data_dir)[0], "columns")
        rivals = {"MLP": mlp(regression, frame), "LightGBM": lightgbm(regression), "peer": theirs(args.model)}
        models = {"ours": ours(args.model, regression)} | {rival: rivals[rival] for rival in args.against}
        us, *others = run(models, name, args.seeds, args.data_dir, args.jobs).values()
        seconds = f"{us.mean('fit_seconds'):.1f}"
        yield [name, us.format(), us.format("size", 1), seconds, *(each.format() for each in others)]


STUDIES = {"six": six, "patterns": hard_patterns, "noise": noise, "doubling": doubling, "tables": tables}


def main() -> None:
    parser = argument_parser(__doc__, sets=())
    parser.add_argument("studies", nargs="+", choices=STUDIES)
    parser.add_argument("--model", choices=ESTIMATORS, default="gal")
    parser.add_argument(
        "--against", nargs="*", choices=[*RIVALS, "peer"], default=RIVALS, help="for `tables`"
    )
    args = parser.parse_args()
    ours(args.model).fit(*load("iris"))  # the first fit of a process pays for lazy imports
    for study in args.studies:
        rows = STUDIES[study](args)
        print_table(next(rows), rows)
        print()


if __name__ == "__main__":
    main()
