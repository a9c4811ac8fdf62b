"""Small checkpoints that every later release must open, each beside the predictions that it gave.

Before a release, `python -m tests.cli.saved` writes that version's folder. Leave earlier folders as they are.
"""

import tomllib
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

from zoo.checkpoints import load_model
from zoo.cli import main, presets

FOLDER = Path(__file__).parent / "checkpoints"
SMALL = {"soft_forest": ["--model.n_trees", "3"], "gal_ensemble": ["--model.n_members", "2"]}


def training_rows(n_rows=150):
    rng = np.random.default_rng(0)
    size, colour = rng.normal(size=n_rows).round(3), rng.choice(["red", "green", "blue"], n_rows)
    days = rng.integers(0, 365, n_rows)
    amount = size + (colour == "red") + days / 365
    return pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.05, np.nan, size),
            "colour": colour,
            "day": (np.datetime64("2024-01-01") + days).astype(str),
            "amount": (100 * amount).round(1),
            "grade": np.array(["low", "mid", "top"])[np.digitize(amount, [0.3, 1.3])],
        }
    )


def new_rows():
    return pd.DataFrame(
        {
            "size": [-1.5, 0.2, np.nan, 2.0, 40.0],
            "colour": ["red", "green", "blue", "mauve", None],
            "day": ["2024-01-05", "2024-06-30", "2024-12-24", None, "2031-01-01"],
        }
    )


def predictions(model, rows):
    columns = {"prediction": model.predict(rows).tolist()}
    if classes := model.schema.target.classes:
        columns |= zip(classes, model.predict_proba(rows).astype(float).T, strict=True)
    if model.schema.intervals:
        columns |= zip(["lower", "upper"], model.predict_interval(rows, 0.8).T, strict=True)
    return pd.DataFrame(columns)


def runs():
    """Each checkpoint's name, preset, target and further options."""
    grade, amount = training_rows().grade, training_rows().amount
    yield from ((name, name, grade, "") for name in presets.names() if name != "ddp")
    yield "gal_regression", "gal", amount, ""
    yield "gal_threshold", "gal", grade.replace("mid", "low"), "--threshold 0.02"
    yield "tree_quantile", "soft_tree", amount, "--model.loss quantile --model.quantile 0.9"
    yield "ensemble_tweedie", "gal_ensemble", amount.clip(0), "--model.loss tweedie"
    yield "gal_monotone", "gal", amount, '--model.monotonic_cst {"size":1}'
    yield "gal_season", "gal", amount, "--data.time day --data.season year"
    yield "gal_text", "gal", grade, "--data.text [colour]"


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, preset, target, options in runs():
        with TemporaryDirectory() as scratch:
            training_rows().drop(columns=["grade", "amount"]).join(target).to_csv(
                f"{scratch}/rows.csv", index=False
            )
            data = ["--data.path", f"{scratch}/rows.csv", "--data.target", target.name]
            options = [*SMALL.get(preset, []), *options.split(), "--trainer.default_root_dir", scratch]
            assert main(["fit", "--config", preset, *data, *options]) == 0
            contents = without_folder(torch.load(f"{scratch}/version_0/best.ckpt"), scratch)
        torch.save(contents, path := folder / f"{name}.ckpt")
        predictions(load_model(path), new_rows()).to_csv(path.with_suffix(".csv"), index=False)


def without_folder(value, folder):
    """The same, with no mention of the folder that it was trained in."""
    if type(value) is dict:
        return {key: without_folder(each, folder) for key, each in value.items()}
    return value.replace(folder, ".") if isinstance(value, str) else value


if __name__ == "__main__":
    project = tomllib.loads((FOLDER.parents[2] / "pyproject.toml").read_text())["project"]
    write(FOLDER / project["version"])
