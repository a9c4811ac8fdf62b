import numpy as np
import pandas as pd
import pytest

from tests.cli.saved import FOLDER, new_rows, training_rows
from zoo import estimators
from zoo.callbacks import GainPolicy
from zoo.cli import main
from zoo.estimators import GALClassifier, load

ROWS = training_rows()
X = ROWS[["size", "colour", "day"]]


@pytest.mark.parametrize(
    "name", [each for each in estimators.__all__ if each.endswith(("Classifier", "Regressor"))]
)
def test_an_estimator_comes_back_as_it_was_saved(name):
    fitted = getattr(estimators, name)(
        max_epochs=np.int64(2), random_state=3, encoder_options={"ignore": ["day"]}
    )
    fitted.fit(X, ROWS.amount if name.endswith("Regressor") else ROWS.grade).save("model.ckpt")
    loaded = load("model.ckpt")
    assert type(loaded) is type(fitted) and loaded.get_params() == fitted.get_params()
    assert loaded.history_ == fitted.history_ and [*loaded.feature_names_in_] == [*X]
    np.testing.assert_array_equal(loaded.predict(X), fitted.predict(X))


def test_the_command_reads_what_an_estimator_saves():
    fitted = GALClassifier(growth_policy=GainPolicy(), max_epochs=3, random_state=0).fit(X, ROWS.grade)
    fitted.save("model.ckpt")
    ROWS.to_csv("rows.csv", index=False)
    for line in ("predict --data.path rows.csv --output out.csv", "test --data.path rows.csv", "show"):
        assert main([*line.split(), "--ckpt_path", "model.ckpt"]) == 0
    assert pd.read_csv("out.csv").prediction.tolist() == fitted.predict(X).tolist()


def test_a_checkpoint_of_the_first_release_opens_as_an_estimator():
    loaded = load(FOLDER / "0.1.0" / "soft_forest.ckpt")
    assert loaded.n_trees == 3
    assert (
        loaded.predict(new_rows()).tolist()
        == pd.read_csv(FOLDER / "0.1.0" / "soft_forest.csv").prediction.tolist()
    )
