import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write
from zoo.datamodules import ArrayDataModule, Encoder, Schema
from zoo.datamodules.encoding.columns import CategoryColumn

CELLS = ["Red", "Red", "red", "RED ", " Dark  blue", "dark blue", " ?", "Ko\u0308ln"]
VALUES = [0, 0, 0, 0, 1, 1, np.nan, 2]


def table(repeats=10):
    return pd.DataFrame({"colour": CELLS * repeats, "status": ["paid", "late"] * 4 * repeats})


ROUTES = {
    "file": lambda rows: loaded(write(rows.to_csv(index=False))),
    "frame": loaded,
    "declared levels": lambda rows: loaded(rows.replace(" ?", None).astype("category")),
    "frame in memory": lambda rows: ArrayDataModule(rows[["colour"]], rows.status),
    "array": lambda rows: ArrayDataModule(rows[["colour"]].to_numpy(), rows.status),
}


@pytest.mark.parametrize("route", ROUTES)
def test_spellings_are_one_category_and_each_is_recorded_as_written(route):
    data = ROUTES[route](table())
    data.setup()
    (column,) = Schema.from_dict(data.schema.to_dict()).encoder.columns
    assert column.categories == ("Red", "dark blue", "Köln")
    cells = [cell for cell in CELLS if cell != " ?" or route != "declared levels"]
    assert set(column.variants) == set(cells) - set(column.categories)
    written = column.written_values()
    np.testing.assert_equal([written[cell] for cell in cells], [VALUES[CELLS.index(cell)] for cell in cells])


def test_a_spelling_outside_the_sample_of_a_large_table_is_recorded(monkeypatch):
    monkeypatch.setattr("zoo.datamodules.training_rows.FIT_ROWS", 100)
    rows = table(1400)
    rows.loc[5000, "colour"] = "rED"
    data = ArrayDataModule(rows[["colour"]], rows.status, val_fraction=0, test_fraction=0)
    data.setup()
    assert "rED" in data.schema.encoder.columns[0].variants


def test_letter_case_counts_where_nothing_else_differs():
    encoder = Encoder.fit(pd.DataFrame({"genotype": ["AA", "Aa", "aa"] * 5}))
    assert encoder.feature_names == ["genotype=AA", "genotype=Aa", "genotype=aa"]


def test_a_category_named_na_is_not_lost_to_its_other_spelling():
    rows = pd.DataFrame({"region": ["na", "na", "NA", "EU", None] * 5})
    np.testing.assert_equal(Encoder.fit(rows).values(rows)[:5, 0].numpy(), [0, 0, 0, 1, np.nan])


def test_a_stored_column_keeps_the_spellings_that_it_told_apart():
    column = CategoryColumn("colour", categories=("Red", "red", "Blue"))
    assert column.codes(["Red", "red", "RED", "BLUE"]) == [0, 1, -1, 2]


def test_a_group_is_the_same_with_spaces_round_it():
    lines = [f"p{n // 4}{' ' * (n % 2)},{n},{n % 3 % 2}" for n in range(120)]
    data = loaded(write("\n".join(["patient,x,status", *lines])), group="patient")
    train, test = (set(data.raw(split)[0].patient.str.strip()) for split in ("train", "test"))
    assert test and not train & test
