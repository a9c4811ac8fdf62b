"""The losses for a number, from the command line."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

DATA = "--data.path visits.csv --data.target visits --trainer.max_epochs 3"


@pytest.fixture(autouse=True)
def visits():
    rng = np.random.default_rng(0)
    age = rng.uniform(20, 80, 600).round(1)
    pd.DataFrame({"age": age, "visits": rng.poisson(np.exp(age / 40 - 1)).clip(0, 6)}).to_csv(
        "visits.csv", index=False
    )


def test_a_loss_for_numbers_settles_that_a_few_counts_are_no_classes(zoo):
    fitted = zoo(f"fit --config gal {DATA} --model.loss poisson")
    (line,) = re.findall(r"Test deviance .*", fitted)
    assert line in zoo("test --ckpt_path runs/version_0/best.ckpt")
    assert "deviance" in zoo("show runs/version_0/best.ckpt")
    assert line in zoo("fit --ckpt_path runs/version_0/last.ckpt")


def test_classes_are_refused(zoo):
    assert "is for numbers" in zoo.error(
        f"fit --config gal {DATA} --model.loss poisson --data.task classification"
    )


def test_compare_ranks_by_the_loss_beside_that_quantile(zoo):
    options = "--model.loss quantile --model.quantile 0.9 --seeds 0 --folds 2 --output out.json"
    result = zoo.run(f"compare gal sklearn.linear_model.Ridge {DATA} {options}")
    assert "The 0.9 quantile alone" in result.out
    saved = json.loads(Path("out.json").read_text())
    assert (saved["ranked_by"], saved["models"][0]["name"]) == ("pinball", "gal")


@pytest.mark.parametrize("metric", ["pinball=90", "deviance=x", "rmse=1"])
def test_compare_refuses_a_level_that_means_nothing(zoo, metric):
    assert "has no level" in zoo.error(f"compare gal {DATA} --data.task regression --metric {metric}")
