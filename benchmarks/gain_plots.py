"""The gain rule's two figures: predicted against realised gain, and accuracy against size.

python -m benchmarks.gain_plots calibration curves --model gal
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr

from benchmarks.common import argument_parser, load, print_table, run
from benchmarks.gain import ESTIMATORS, ours

PRICES = (1, 2, 5, 15, 50, 200)
OTHER_RULES = {"threshold": "s", "validation": "^"}
REFERENCE = {"schedule": "constant", "lr": 0.01, "regularization": 0, "prune": False}
REFERENCE_SETTINGS: dict[str, dict[str, Any]] = {
    "gal": REFERENCE
    | {"activation": "sigmoid", "optimizer": "sgd", "batch_size": 32, "max_hidden": 50, "val_fraction": 0.2},
    "tree": REFERENCE | {"batch_size": 64, "max_depth": 4, "val_fraction": 0.1},
}


def calibration(args: Namespace) -> Figure:
    figure = Figure(figsize=(5.5, 4.5), layout="constrained")
    axes = figure.subplots()
    every = []
    for name in args.sets:
        X, y = load(name, args.data_dir)
        gains = [
            (change.predicted_gain, change.realised_gain)
            for seed in args.seeds
            for change in ours(args.model, random_state=seed).fit(X, y).history_
            if change.action == "grow" and change.realised_gain is not None
        ]
        if gains:
            axes.scatter(*zip(*gains, strict=True), s=18, alpha=0.8, label=name)
        every += gains
    predicted, realised = np.array(every).T
    diagonal = np.geomspace(predicted.min(), predicted.max())
    axes.plot(diagonal, diagonal, color="gray", linewidth=1, label="as predicted")
    axes.set(xscale="log", xlabel="predicted gain, nats", ylabel="realised gain, nats")
    axes.set_yscale("symlog", linthresh=10)
    axes.legend()
    summary = [
        len(every),
        f"{spearmanr(predicted, realised).statistic:.2f}",
        f"{np.median(realised / predicted):.1f}",
        f"{np.mean(realised > 0):.0%}",
    ]
    print_table(["growths", "rank correlation", "median realised / predicted", "lowered the loss"], [summary])
    return figure


def curves(args: Namespace) -> Figure:
    figure = Figure(figsize=(3.4 * len(args.sets), 3.2), layout="constrained")
    models = {f"price {price}": ours(args.model, price=price) for price in PRICES}
    models |= {
        rule: ours(args.model, growth_policy=rule, **REFERENCE_SETTINGS[args.model]) for rule in OTHER_RULES
    }
    rows = []
    for name, axes in zip(args.sets, figure.subplots(1, len(args.sets), squeeze=False)[0], strict=True):
        results = run(models, name, args.seeds, args.data_dir, args.jobs)
        points = {arm: (scores.mean("size"), scores.mean()) for arm, scores in results.items()}
        axes.plot(*zip(*[*points.values()][: len(PRICES)], strict=True), "o-", label="gain, by price")
        for rule, marker in OTHER_RULES.items():
            axes.plot(*points[rule], marker, label=rule)
        axes.set(title=name, xlabel="hidden units" if args.model == "gal" else "leaves", ylabel="accuracy")
        rows.append([name, *(f"{score:.3f} / {size:.1f}" for size, score in points.values())])
    figure.axes[0].legend()
    print_table(["set", *models], rows)
    return figure


FIGURES = {"calibration": calibration, "curves": curves}


def main() -> None:
    parser = argument_parser(__doc__, sets=("digits", "vehicle", "segment", "satimage"))
    parser.add_argument("figures", nargs="+", choices=FIGURES)
    parser.add_argument("--model", choices=ESTIMATORS, default="gal")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the figures")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    for name in args.figures:
        FIGURES[name](args).savefig(args.output / f"gain-{args.model}-{name}.png", dpi=90)


if __name__ == "__main__":
    main()
