import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.cli import main

RNG = np.random.default_rng(0)
SORTED = pd.DataFrame(
    {"Obs": np.arange(1, 601), "a": RNG.normal(size=600), "status": np.repeat([*"xyz"], 200)}
)


@pytest.mark.parametrize(
    "rows",
    [
        SORTED,
        SORTED.rename(columns={"Obs": "#"}),
        SORTED.assign(Obs=SORTED.Obs + 1000)[::-1],
        SORTED.sample(frac=0.7, random_state=0),
        SORTED.assign(status=np.repeat([*"xyxyxy"], 100)),
    ],
)
def test_a_count_of_the_rows_that_parts_sorted_classes_is_left_out_and_named(rows):
    data = loaded(write(rows.to_csv(index=False)))
    assert data.feature_names == ["a"]
    assert f"Left out: {rows.columns[0]} (counts the rows)" in data.summary()


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (SORTED, {"numeric": "obs"}),
        (SORTED.assign(status=SORTED.Obs / 7 + SORTED.a), {}),
        (SORTED.assign(status=SORTED.Obs + 200 * SORTED.a > 300), {}),
        (SORTED.assign(Obs=SORTED.Obs // 2), {}),
        (SORTED.drop(columns="a"), {}),
    ],
)
def test_any_other_number_stays(rows, options):
    assert "Obs" in loaded(rows, **options).feature_names


def test_compare_keeps_it_from_other_libraries_too(capsys):
    line = f"compare sklearn.tree.DecisionTreeClassifier --data.path {write(SORTED.to_csv(index=False))}"
    assert main(f"{line} --data.target status --seeds 0".split()) == 0
    (row,) = [each for each in capsys.readouterr().out.splitlines() if each.startswith("sklearn")]
    assert float(row.split()[1]) < 0.45
