"""What each feature costs through the estimator, a Trainer and the command, beside LightGBM.

    python -m benchmarks.interfaces --rows 1000 300000 --models gal soft_tree network

The table is generated: numbers, text, dates and gaps, with a count and a rare class to predict. A cell is CPU seconds
on one thread and, in brackets, its ratio to the plain fit through the same interface. A row that starts with "fit"
includes the fit, so the feature's own cost is what exceeds 1. The estimator and LightGBM train on all rows, and the
other two hold out their default shares. The command runs in this process, with its files. Imports are not counted.
"network" is a transformer that is grown and pruned in one pass over so many pieces of text.
"""

import argparse
import io
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from lightgbm import Booster
from lightning.pytorch import Trainer, seed_everything

from benchmarks import network_interfaces
from benchmarks.common import cpu_seconds, lightgbm, print_table
from benchmarks.generated import SILENT
from benchmarks.rivals import with_dates_as_numbers
from benchmarks.suite import MODELS, estimator_for
from zoo import cli
from zoo.checkpoints import load_model
from zoo.cli.lightning import ZooCLI
from zoo.datamodules import DataWarning, TableDataModule
from zoo.decisions import choose_threshold, fit_intervals
from zoo.estimators import load
from zoo.fitting import MAX_EPOCHS, quiet
from zoo.inspection import Overview, explain, export, feature_importances

Steps = dict[str, Callable[[], Any]]
"""Each feature's name and what does it, in the order to run them in."""

LOSSES = ("absolute", "quantile", "poisson", "tweedie")
SPLITS = {"time": "day", "group": "shop"}
TARGETS = ["sold", "late"]
ONE_ROW, ONE_DICT = "predict one row", "predict one dict"
MONOTONE, DEADLINE = "fit, with a monotone column", "fit, with max_time of 2 s"
SEASON, TEXT = "fit, with a declared season", "fit, with free text"
CONSTRAINED, RISING = ("gal", "gal_ensemble"), '--model.monotonic_cst {"number0":1}'


def generate(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    numbers, days = rng.normal(size=(8, rows)).round(3), rng.integers(1000, size=rows)
    region, shop = rng.integers(6, size=rows), rng.integers(min(500, rows // 10), size=rows)
    signal = np.sin(2 * numbers[0]) + numbers[1] * numbers[2] / 2 + np.abs(numbers[3]) + (days % 7 < 2)
    signal += region / 3 + rng.normal(size=500)[shop] / 2
    signal = (signal - signal.mean()) / signal.std()
    frame = pd.DataFrame(numbers.T).add_prefix("number")
    frame = frame.assign(region=[f"region {at}" for at in region], shop=[f"shop {at}" for at in shop])
    frame[["number1", "region"]] = frame[["number1", "region"]].mask(rng.random((rows, 2)) < 0.05)
    return frame.assign(
        day=(np.datetime64("2022-01-01") + days).astype(str),
        sold=rng.poisson(10 * np.exp(signal / 2)),
        late=np.where(2 * signal + rng.logistic(size=rows) > 4, "yes", "no"),
    )


def with_remarks(table: pd.DataFrame) -> pd.DataFrame:
    """Eight words a row, of which the first tells something of the count."""
    words = np.random.default_rng(1).zipf(1.3, (len(table), 8)) % 5000
    words[:, 0] = 5000 + table.sold // 5
    return table.assign(remark=[" ".join(f"word{each}" for each in row) for row in words])


def inspecting(model: Callable[[], Any], X: pd.DataFrame, preset: str, **seen: Any) -> Steps:
    steps: Steps = {
        "importances": lambda: feature_importances(model(), X),
        "explain every row": lambda: explain(model(), X, counterfactuals=False),
        **({"explain, with counterfactuals": lambda: explain(model(), X)} if preset == "soft_tree" else {}),
        "report": lambda: Overview(model(), **{name: get() for name, get in seen.items()}).save(
            "report.html"
        ),
    }
    return steps | {
        f"export {kind}": lambda kind=kind: export(model(), f"model{kind}") for kind in exports(preset)
    }


def exports(preset: str) -> list[str]:
    return [".onnx", ".json", ".py"] if preset == "soft_tree" else [".onnx"]


def through_estimator(preset: str, table: pd.DataFrame) -> Steps:
    X, one = table.drop(columns=TARGETS), table[:1].drop(columns=TARGETS)
    model, with_intervals = estimator_for(preset, True, 0), estimator_for(preset, True, 0)

    with_text, row = with_remarks(table).drop(columns=TARGETS), one.iloc[0].to_dict()

    def fit(target: str = "sold", X: pd.DataFrame = X, **options: Any) -> None:
        estimator_for(preset, target == "sold", 0).set_params(**options).fit(X, table[target])

    return {
        "fit": lambda: model.fit(X, table.sold),
        **{f"fit, split by {way}": partial(fit, **{way: column}) for way, column in SPLITS.items()},
        **{f"fit, {loss} loss": partial(fit, loss=loss) for loss in LOSSES},
        TEXT: partial(fit, X=with_text),
        SEASON: partial(fit, time="day", season="year"),
        **({MONOTONE: partial(fit, monotonic_cst={"number0": 1})} if preset in CONSTRAINED else {}),
        DEADLINE: partial(fit, max_time=2),
        "fit, with intervals": lambda: with_intervals.set_params(intervals=True).fit(X, table.sold),
        "fit, two classes": partial(fit, "late"),
        "fit, two classes and a threshold": partial(fit, "late", threshold="f1"),
        "predict every row": lambda: model.predict(X),
        ONE_ROW: lambda: model.predict(one),
        ONE_DICT: lambda: model.predict(row),
        "predict intervals": lambda: with_intervals.predict_interval(X),
        "save": lambda: model.save("estimator.ckpt"),
        "load": lambda: load("estimator.ckpt"),
        **inspecting(lambda: model, X, preset, held_out=lambda: (X, table.sold)),
    }


def through_trainer(preset: str, table: pd.DataFrame) -> Steps:
    X, one = table.drop(columns=TARGETS), table[:1].drop(columns=TARGETS)
    plain: dict[str, Any] = {}

    with_text, row = with_remarks(table).drop(columns=TARGETS), one.iloc[0].to_dict()

    def prepared(
        target: str = "sold",
        model_options: str = "",
        then: Any = None,
        X: pd.DataFrame = X,
        max_time: Any = None,
        **split: str,
    ) -> Callable[[], Any]:
        cli = ZooCLI(
            "fit", f"--config {preset} --data IrisDataModule --seed_everything false {model_options}".split()
        )
        model, callbacks = cli.model, cli.callbacks

        def fit() -> dict[str, Any]:
            seed_everything(0, verbose=False)
            data = TableDataModule(X.join(table[target]), target, **split)
            trainer = Trainer(
                accelerator="cpu", max_epochs=MAX_EPOCHS, max_time=max_time, callbacks=callbacks, **SILENT
            )
            trainer.fit(model, data)
            if then:
                then(model, data)
            return {"model": model, "data": data, "trainer": trainer}

        return fit

    fit, intervals, with_intervals = prepared(), prepared(then=fit_intervals), dict[str, Any]()
    return {
        "fit": lambda: plain.update(fit()),
        **{f"fit, split by {way}": prepared(**{way: column}) for way, column in SPLITS.items()},
        **{f"fit, {loss} loss": prepared(model_options=f"--model.loss {loss}") for loss in LOSSES},
        TEXT: prepared(X=with_text),
        SEASON: prepared(time="day", season="year"),
        **({MONOTONE: prepared(model_options=RISING)} if preset in CONSTRAINED else {}),
        DEADLINE: prepared(max_time={"seconds": 2}),
        "fit, with intervals": lambda: with_intervals.update(intervals()),
        "fit, two classes": prepared("late"),
        "fit, two classes and a threshold": prepared("late", then=partial(choose_threshold, threshold="f1")),
        "predict every row": lambda: plain["model"].predict(X),
        ONE_ROW: lambda: plain["model"].predict(one),
        ONE_DICT: lambda: plain["model"].predict(row),
        "predict intervals": lambda: with_intervals["model"].predict_interval(X),
        "save": lambda: plain["trainer"].save_checkpoint("trainer.ckpt", weights_only=False),
        "load": lambda: load_model("trainer.ckpt"),
        **inspecting(lambda: plain["model"], X, preset, data=lambda: plain["data"]),
    }


def through_command(preset: str, table: pd.DataFrame) -> Steps:
    """Its plain fit also measures the intervals and saves, and every other verb loads."""
    for target in TARGETS:
        table.drop(columns=TARGETS).join(table[target]).to_csv(f"{target}.csv", index=False)
    table[:1].to_csv("one.csv", index=False)
    with_remarks(table).drop(columns="late").to_csv("remarks.csv", index=False)
    fit, checkpoint = f"fit --config {preset} --trainer.accelerator cpu", "runs/version_0/best.ckpt"
    count, classes = (f"{fit} --data.path {target}.csv --data.target {target}" for target in TARGETS)
    predict = f"predict --ckpt_path {checkpoint} --output predictions.csv --data.path"
    commands = {
        "fit": count,
        **{f"fit, split by {way}": f"{count} --data.{way} {column}" for way, column in SPLITS.items()},
        **{f"fit, {loss} loss": f"{count} --model.loss {loss}" for loss in LOSSES},
        TEXT: f"{fit} --data.path remarks.csv --data.target sold",
        SEASON: f"{count} --data.time day --data.season year",
        **({MONOTONE: f"{count} {RISING}"} if preset in CONSTRAINED else {}),
        DEADLINE: f"{count} --trainer.max_time 00:00:00:02",
        "fit, and refit on the test rows": f"{count} --refit true",
        "fit, two classes": classes,
        "fit, two classes and a threshold": f"{classes} --threshold f1",
        "predict every row": f"{predict} sold.csv",
        ONE_ROW: f"{predict} one.csv",
        "predict intervals": f"{predict} sold.csv --interval 0.8",
        "importances": f"show {checkpoint}",
        "explain, with counterfactuals"
        if preset == "soft_tree"
        else "explain every row": f"explain {checkpoint} --data.path sold.csv",
        "report": f"show {checkpoint} --output report.html",
        **{f"export {kind}": f"export {checkpoint} --output model{kind}" for kind in exports(preset)},
    }
    return run_as_commands(commands)


def run_as_commands(commands: dict[str, str]) -> Steps:
    def zoo(command: str) -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
            code = cli.main(command.split())
        if code:
            raise SystemExit(errors.getvalue())

    return {name: partial(zoo, command) for name, command in commands.items()}


def through_lightgbm(preset: str, table: pd.DataFrame) -> Steps:
    """Its text is made categories, and its dates numbers, before the clock starts."""
    X = with_dates_as_numbers(table.drop(columns=TARGETS)).astype({"region": "category", "shop": "category"})
    model, one = lightgbm(regression=True), X[:1]

    def fit(loss: str) -> None:
        lightgbm(True).set_params(objective=loss.replace("absolute", "l1"), alpha=0.5).fit(X, table.sold)

    return {
        "fit": lambda: model.fit(X, table.sold),
        **{f"fit, {loss} loss": partial(fit, loss) for loss in LOSSES},
        MONOTONE: lambda: (
            lightgbm(True).set_params(monotone_constraints=[1] + [0] * (X.shape[1] - 1)).fit(X, table.sold)
        ),
        "fit, two classes": lambda: lightgbm().fit(X, table.late),
        "predict every row": lambda: model.predict(X),
        ONE_ROW: lambda: model.predict(one),
        "save": lambda: model.booster_.save_model("lightgbm.txt"),
        "load": lambda: Booster(model_file="lightgbm.txt"),
        "importances": lambda: model.feature_importances_,
        "explain every row": lambda: model.predict(X, pred_contrib=True),
    }


INTERFACES = {
    "estimator": through_estimator,
    "Trainer": through_trainer,
    "command": through_command,
    "LightGBM": through_lightgbm,
}
NETWORK_INTERFACES: dict[str, Callable[[int], Steps]] = {
    "Trainer": network_interfaces.through_trainer,
    "command": lambda rows: run_as_commands(network_interfaces.commands(rows)),
}


def measure(
    preset: str, rows: int, interfaces: list[str], only: tuple[str, ...]
) -> dict[str, dict[str, float]]:
    """Seconds by interface and feature, for the plain fit and the features that start with one of `only`."""
    table, seconds = generate(rows), {}
    needed = ["fit", "fit, with intervals"] if "predict intervals".startswith(only) else ["fit"]
    with tempfile.TemporaryDirectory() as folder, chdir(folder), quiet():
        for interface in (each for each in interfaces if preset != "network" or each in NETWORK_INTERFACES):
            steps = (
                NETWORK_INTERFACES[interface](rows)
                if preset == "network"
                else INTERFACES[interface](preset, table)
            )
            seconds[interface] = {
                name: cpu_seconds(step, 20 if name in (ONE_ROW, ONE_DICT) and interface != "command" else 1)
                for name, step in steps.items()
                if name in needed or name.startswith(only)
            }
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", type=int, default=[1000, 300_000])
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "network"], default=["gal", "network"])
    parser.add_argument("--through", nargs="+", choices=INTERFACES, default=[*INTERFACES])
    parser.add_argument("--only", nargs="+", default=[""], help="how the names of the features to time start")
    args = parser.parse_args()
    warnings.simplefilter("ignore", DataWarning)
    measure("gal", 200, args.through[:1], ("report", "export"))  # pays for the imports
    for preset in args.models:
        for rows in args.rows:
            seconds = measure(preset, rows, args.through, tuple(args.only))
            print_table(
                [f"{preset}, {rows:,} rows", *seconds],
                (
                    [
                        name,
                        *(
                            f"{each[name]:.3g} ({each[name] / each['fit']:.2g})" if name in each else ""
                            for each in seconds.values()
                        ),
                    ]
                    for name in dict.fromkeys(name for each in seconds.values() for name in each)
                ),
            )
            print()


if __name__ == "__main__":
    main()
