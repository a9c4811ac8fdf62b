"""No score comes from rows that the model was trained on."""

import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.datamodules import ArrayDataModule, IrisDataModule, copy_groups

RNG = np.random.default_rng(0)
REAL = pd.DataFrame(RNG.normal(size=(150, 3)).round(3), columns=[*"abc"]).assign(
    status=RNG.integers(0, 2, 150)
)
COPIED = {
    "real numbers": pd.concat([REAL] * 4),
    "one real column": pd.concat(
        [REAL[["a", "status"]].drop_duplicates("a").assign(a=lambda rows: rows.a / 7)] * 4
    ),
    "each with its own id": pd.concat([REAL] * 4).assign(id=range(600), ref=[f"R{n}" for n in range(600)]),
    "an oversampled class": pd.concat([REAL, *[REAL[:10]] * 30]),
    "many flags": pd.concat([pd.DataFrame(RNG.choice([*"yn"], (150, 30))).assign(status=REAL.status)] * 2),
}


@pytest.mark.parametrize("name", COPIED)
def test_copies_stay_on_one_side_of_the_split(name):
    frame = COPIED[name]
    on_arrays = ArrayDataModule(frame.drop(columns="status"), frame.status)
    on_arrays.setup()
    for data in (loaded(write(frame.to_csv(index=False))), on_arrays):
        train, val, test = (set(frame.index[rows]) for rows in data.indices.values())
        assert not train & (val | test)
        assert 28 <= len(test) <= 30


def test_equal_rows_that_chance_explains_are_no_copies():
    flags = RNG.integers(0, 2, (400, 4))
    level = RNG.integers(0, 40, 2000)
    assert copy_groups(flags, flags[:, 0]) is None
    assert copy_groups(pd.DataFrame({"code": level, "name": [f"town {n}" for n in level]}), level % 2) is None
    repeated = COPIED["real numbers"]
    assert copy_groups(repeated[[*"abc"]], repeated.status ^ (RNG.random(600) < 0.1)) is None
    assert copy_groups(*IrisDataModule().raw()) is None


def test_a_fold_parts_copies_as_scikit_learn_does():
    data = loaded(COPIED["real numbers"], fold=0, val_fraction=0)
    assert len(data.indices["test"]) == 120
    assert set(data.indices["test"] % 150) & set(data.indices["train"] % 150)


@pytest.mark.parametrize("split", ["val_path", "test_path"])
def test_the_training_rows_are_refused_as_held_out_rows(split):
    path = write(REAL.to_csv(index=False))
    REAL[::-1].to_parquet("sorted.parquet")
    for other in (path, "sorted.parquet"):
        with pytest.raises(ValueError, match="holds the rows that the model is trained on"):
            loaded(path, **{split: other})
    assert "rows are training rows" in loaded(path, **{split: REAL[:60]}).summary()[-1]
    assert "training rows" not in loaded(REAL[:90], **{split: REAL[90:]}).summary()[-1]
