"""Cells as other countries write them, and codes that only resemble numbers or dates."""

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date
from babel.numbers import format_currency

from tests.datamodules.support import fitted, loaded, values, write
from zoo.datamodules import Encoder

DATES = pd.date_range("2023-01-05", periods=40, freq="11D")
AMOUNTS = np.round(np.linspace(-120, 5295.95, 40), 2)


@pytest.mark.parametrize("form", ["full", "long", "d MMM y", "dd-MMM-yy"])
@pytest.mark.parametrize("language", ["de", "fr", "es", "nl", "it", "pt", "sv", "pl", "ru", "tr"])
def test_month_names(language, form):
    days = pd.date_range("2023-01-05", periods=13, freq="32D")  # every month and every weekday
    assert values([format_date(day, form, language) for day in days]) == values(days)


def test_more_foreign_dates():
    cells = [
        "1er mai 2024",
        "5. März 2024 um 12:00 Uhr",
        "Mrz-24",
        "aout 2024",
        "2024年3月5日",
        "5 mars 2024 à 6h00",
    ]
    expected = [
        "2024-05-01",
        "2024-03-05 12:00",
        "2024-03-01",
        "2024-08-01",
        "2024-03-05",
        "2024-03-05 06:00",
    ]
    assert values(cells) == values(expected)


@pytest.mark.parametrize(
    ("currency", "locale"),
    [
        ("NOK", "nb_NO"),
        ("DKK", "da_DK"),
        ("PLN", "pl_PL"),
        ("ZAR", "en_ZA"),
        ("SEK", "en_US"),
        ("PEN", "es_PE"),
    ],
)
def test_currencies_in_letters(currency, locale):
    assert values([format_currency(each, currency, locale=locale) for each in AMOUNTS]) == pytest.approx(
        AMOUNTS
    )


def test_whole_amounts_and_mixed_currencies():
    assert values(["kr 295,95", "kr 12,-", "-kr 1.200,50"]) == [295.95, 12, -1200.5]
    with pytest.raises(ValueError, match="holds numbers in 'SEK', 'kr'"):
        fitted([*(f"kr {n},50" for n in range(99)), "SEK 7,50"])


@pytest.mark.parametrize(
    "cells",
    [
        ["12", "12B", "14", "7", "31"],
        [*map(str, range(1, 60)), "12B", "7A", "3M"],
        ["12A", "14A", "15A", "12B"],
        ["2.10.18", "2.11.20", "3.1.12"],
        [
            f"{major}.{minor}.{patch}"
            for major in (1, 9, 22)
            for minor in (1, 2)
            for patch in (9, *range(10, 18))
        ],
        ["2.10.118", "2.11.104"],
        ["R12", "R14", "R20"],
        ["PHP 7", "PHP 8"],
        ["PRO-10", "PRO-20", "SET-12"],
    ],
)
def test_codes_are_text(cells):
    assert set(fitted(cells * 5).columns[0].categories) == set(cells)


def test_a_rare_or_new_house_number_with_a_letter_is_no_billion():
    numbers = [*map(str, range(1, 200))]
    assert np.isnan(values(["12B", *numbers])[0])
    assert np.isnan(values(["12B", "3", "4"], fitted(range(1, 200)))[0])


def test_what_shows_millions_or_dates_is_still_read():
    assert values(["850000", "3M"]) == [850_000, 3e6]
    assert values(["900M", "2B"]) == [9e8, 2e9]
    assert fitted([f"1.{month}.18" for month in range(1, 13)]).columns[0].kind == "date"
    assert values(["3M"], fitted([5000, 900_000])) == [3e6]
    assert values(["2.10.18", "15.11.18"]) == values(["2018-10-02", "2018-11-15"])


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ([format_date(day, "long", "sw") for day in DATES], "dates or times in an unknown format"),
        ([f"gold {each}" for each in AMOUNTS], "numbers in an unknown format"),
        ([f"INV-2024-{n:04}" for n in range(40)], "identifier"),
    ],
)
def test_what_cannot_be_read_is_named_for_what_it_is(cells, reason):
    assert Encoder.fit(pd.DataFrame({"a": cells, "b": AMOUNTS})).left_out == {"a": reason}


@pytest.mark.parametrize("n_rows", [30, 45, 120])
def test_ages_stored_as_text_in_a_small_workbook(n_rows):
    ages = np.random.default_rng(0).integers(18, 80, n_rows)
    pd.DataFrame({"age": ages.astype(str), "status": ages % 2}).to_excel("t.xlsx", index=False)
    assert loaded("t.xlsx").raw()[0].age.tolist() == ages.tolist()


@pytest.mark.parametrize("separator", ["\t", "|", ";"])
def test_a_point_beside_whole_numbers_may_group_thousands(separator):
    path = write(("x;status\n" + "950;a\n1.050;b\n" * 5).replace(";", separator))
    with pytest.raises(ValueError, match=r"'1.050' in 'x' .* set decimal"):
        loaded(path)
    assert loaded(path, decimal=",").raw()[0].x[1] == 1050


def test_three_decimals_throughout_are_decimals():
    assert loaded(write("x\tstatus\n" + "2.500\ta\n1.050\tb\n" * 5)).raw()[0].x[1] == 1.05
