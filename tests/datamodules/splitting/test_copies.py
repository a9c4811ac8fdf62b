"""The copies of a row stay together in every split and fold, and rows that are merely alike do not."""

import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.cli import main
from zoo.datamodules import ArrayDataModule, IrisDataModule, copy_groups

RNG = np.random.default_rng(0)
REAL = pd.DataFrame(RNG.normal(size=(150, 3)).round(3), columns=[*"abc"]).assign(
    status=RNG.integers(0, 2, 150)
)
FOUR_TIMES = pd.concat([REAL] * 4)


def repeated(cells, times):
    return pd.concat([pd.DataFrame(cells).assign(status=REAL.status)] * times)


def with_one_gap_a_row(rows):
    return rows.mask(RNG.integers(0, rows.shape[1] - 1, (len(rows), 1)) == np.arange(rows.shape[1]))


COPIED = {
    "real numbers": FOUR_TIMES,
    "one real column": pd.concat(
        [REAL[["a", "status"]].drop_duplicates("a").assign(a=lambda rows: rows.a / 7)] * 4
    ),
    "each with its own id": FOUR_TIMES.assign(id=range(600), ref=[f"R{n}" for n in range(600)]),
    "an oversampled class": pd.concat([REAL, *[REAL[:10]] * 30]),
    "many flags": repeated(RNG.choice([*"yn"], (150, 30)), 2),
    "some labels flipped": FOUR_TIMES.assign(status=FOUR_TIMES.status ^ (RNG.random(600) < 0.05)),
    "stacked exports": FOUR_TIMES.assign(export=np.repeat(["Jan", "Feb", "Mar", "Apr"], 150)),
    "each with its own time": FOUR_TIMES.assign(loaded_at=RNG.random(600)),
    "whole numbers many times": repeated(RNG.integers(0, 10, (150, 6)), 12),
    "text many times": repeated(RNG.choice([*"abcde"], (150, 10)), 12),
    "a cell emptied in each": with_one_gap_a_row(repeated(RNG.normal(size=(150, 30)), 2)),
}


@pytest.mark.parametrize("name", COPIED)
def test_copies_stay_on_one_side_of_every_split_and_fold(name):
    frame = COPIED[name]
    on_arrays = ArrayDataModule(frame.drop(columns="status"), frame.status)
    on_arrays.setup()
    for data in (loaded(write(frame.to_csv(index=False))), on_arrays, loaded(frame, fold=0)):
        train, val, test = (set(frame.index[rows]) for rows in data.indices.values())
        assert not train & (val | test)
        assert 28 <= len(test) <= 30
        assert len({*zip(frame.index[data.indices["train"]], data.train_folds(8), strict=True)}) == len(train)


def test_a_few_copies_are_found_among_rows_that_are_equal_by_chance():
    cells = RNG.normal(size=(2000, 4)) * (np.arange(2000) < 500)[:, None]
    y = RNG.integers(0, 2, 2000)
    groups = copy_groups(np.r_[cells, cells[:20]], np.r_[y, y[:20]])
    assert (groups[:20] == groups[2000:]).all() and len({*groups}) == 2000


def test_copies_join_their_groups():
    data = ArrayDataModule(FOUR_TIMES[[*"abc"]], FOUR_TIMES.status, groups=np.arange(600) // 2)
    data.setup()
    assert not {*data.indices["train"] % 150 // 2} & {*data.indices["test"] % 150 // 2}


def test_compare_finds_no_skill_in_copies(capsys):
    path = write(COPIED["stacked exports"].to_csv(index=False))
    assert main(f"compare knn --data.path {path} --data.target status --seeds 0".split()) == 0
    (row,) = [each for each in capsys.readouterr().out.splitlines() if each.startswith("knn")]
    assert float(row.split()[1]) < 0.65


FLAGS, LEVEL = RNG.integers(0, 2, (400, 4)), RNG.integers(0, 150, 3000)
DENSE = (RNG.normal(size=(3000, 2)) @ RNG.normal(size=(2, 12)) * 3).round()
ALIKE = {
    "few flags": (FLAGS, FLAGS[:, 0]),
    "a category's levels": (
        pd.DataFrame({"code": LEVEL, "name": [f"town {n}" for n in LEVEL], "region": LEVEL % 7}),
        LEVEL % 2,
    ),
    "one-hot levels": (np.eye(150)[LEVEL], LEVEL % 2),
    "repeated measurements": (FOUR_TIMES[[*"abc"]], RNG.integers(0, 2, 600)),
    "a shop's sales": (np.c_[REAL[[*"abc"]].to_numpy()[LEVEL], RNG.normal(size=(3000, 2))], LEVEL % 2),
    "iris": IrisDataModule().raw(),
}


@pytest.mark.parametrize("name", ALIKE)
def test_rows_that_are_alike_by_chance_or_by_nature_are_no_copies(name):
    assert copy_groups(*ALIKE[name]) is None


def test_neighbours_in_a_dense_table_are_not_chained_together():
    groups = copy_groups(DENSE, DENSE[:, 0] > 0)
    assert groups is None or len({*groups}) >= len(np.unique(DENSE, axis=0))
