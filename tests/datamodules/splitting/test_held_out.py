"""No score comes from rows that the model was trained on."""

import numpy as np
import pandas as pd
import pytest

from tests.datamodules.support import loaded, write

RNG = np.random.default_rng(0)
REAL = pd.DataFrame(RNG.normal(size=(150, 3)).round(3), columns=[*"abc"]).assign(
    status=RNG.integers(0, 2, 150)
)


@pytest.mark.parametrize("split", ["val_path", "test_path"])
def test_the_training_rows_are_refused_as_held_out_rows(split):
    path = write(REAL.to_csv(index=False))
    REAL[::-1].to_parquet("sorted.parquet")
    for other in (path, "sorted.parquet"):
        with pytest.raises(ValueError, match="holds the rows that the model is trained on"):
            loaded(path, **{split: other})
    assert "rows are training rows" in loaded(path, **{split: REAL[:60]}).summary()[-1]
    assert "training rows" not in loaded(REAL[:90], **{split: REAL[90:]}).summary()[-1]
