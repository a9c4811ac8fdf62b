import warnings

import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded
from zoo.datamodules import DataReport, DataWarning, Encoder, Target

ROWS = pd.DataFrame({"x": np.linspace(0, 10, 90), "city": ["Oslo", "Rome", "Bonn"] * 30})


def test_one_warning_counts_all_that_is_amiss():
    new = pd.DataFrame(
        {"x": ["oops", "oops", "1e6", "3", "4", None], "city": ["Oslo", "Lima", *["Rome"] * 4]}
    )
    with pytest.warns(DataWarning) as caught:
        Encoder.fit(ROWS).transform(new)
    assert [str(each.message).splitlines() for each in caught] == [
        [
            "Unreadable cells, taken as missing: x (2, such as 'oops')",
            "Cells with an unseen or rare category: city (1)",
            "Values beyond the training range: x (1)",
        ]
    ]


def test_rows_like_the_training_rows_and_a_callers_own_report_raise_no_warning():
    with warnings.catch_warnings(action="error", category=DataWarning):
        encoder = loaded(ROWS.assign(same=1, status=["p", "q"] * 45)).schema.encoder
        encoder.transform(ROWS.assign(x=ROWS.x + 0.5))
        encoder.transform(ROWS.assign(x=1e6), report := DataReport())
    assert report.cells["beyond"] == {"x": 90}


def test_a_fit_warns_of_what_it_leaves_out():
    frame = ROWS.assign(ref=[f"R{n}" for n in range(90)], status=["p", "q", None] * 30)
    with pytest.warns(DataWarning, match=r"Left out: ref \(identifier\)\nRows left out: 30 with no label"):
        loaded(frame)


@pytest.mark.parametrize("constant", [0.0001, 0.0, -7e12])
def test_a_constant_target_comes_back_whatever_the_model_says(constant):
    target = Target.of_numbers("t", np.full(7, constant))
    assert target.decode(target.encode([constant] * 2) + 0.3).tolist() == [constant] * 2
