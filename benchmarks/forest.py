"""The forest with its defaults, beside untuned LightGBM on the same folds.

python -m benchmarks.forest
python -m benchmarks.forest --data-dir DIR --seeds 0 --sets letter pendigits spambase magic adult credit_g
"""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.common import REGRESSION_SETS, argument_parser, lightgbm, print_table, run, speedup
from zoo.estimators import SoftForestClassifier, SoftForestRegressor


def rows(args: Namespace) -> Iterator[list[Any]]:
    means = []
    for name in args.sets:
        regression = name in REGRESSION_SETS
        forest = SoftForestRegressor() if regression else SoftForestClassifier()
        models = {"forest": forest, "LightGBM": lightgbm(regression)}
        ours, theirs = run(models, name, args.seeds, args.data_dir, args.jobs).values()
        means.append([ours.mean(), theirs.mean()])
        yield [
            name,
            ours.format(),
            theirs.format(),
            f"{ours.mean('size'):.0f}",
            f"{speedup(theirs, ours):.0f}",
        ]
    yield ["mean", *(f"{mean:.4f}" for mean in np.mean(means, 0)), "", ""]


if __name__ == "__main__":
    header = ["set", "forest", "LightGBM", "leaves", "fit time, in LightGBM's"]
    print_table(header, rows(argument_parser(__doc__).parse_args()))
