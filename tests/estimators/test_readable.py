import pickle
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel

from zoo.estimators import GALRegressor, load

NAME = "<script>$a$\x1b[31m</script>"
X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 3)), columns=["noise", NAME, "weak"]).assign(
    same=1
)
Y = (3 * X[NAME] + X.weak).rename("<b>y")


def fitted(**options):
    return GALRegressor(max_epochs=4, random_state=0, **options).fit(X, Y)


def test_there_is_one_importance_for_each_input_column():
    assert fitted().feature_importances_ == pytest.approx([0, 0.75, 0.25, 0], abs=0.05)
    assert SelectFromModel(fitted(), prefit=True).get_support().tolist()[:2] == [False, True]
    with pytest.raises(NotFittedError):
        GALRegressor().feature_importances_  # noqa: B018


def test_a_new_fit_has_new_importances():
    model = fitted()
    assert model.feature_importances_.argmax() == 1
    assert model.fit(X, X.noise).feature_importances_.argmax() == 0


def test_checkpoints_and_pickles_keep_the_findings_and_no_rows():
    model, pickled = fitted(), pickle.dumps(fitted())
    model.save("model.ckpt")
    row = model.module_.schema.encoder.transform(X[:1]).numpy().tobytes()
    assert row not in pickled + Path("model.ckpt").read_bytes()
    for again in load("model.ckpt"), pickle.loads(pickled):
        assert again.feature_importances_.tolist() == model.feature_importances_.tolist()
        assert again.data_summary_ == model.data_summary_
    assert "Rows: 300" in model.data_summary_ and "same (constant)" in model.data_summary_


def test_progress_is_printed_on_request_and_changes_nothing(capsys):
    model = fitted(verbose=True)
    printed = capsys.readouterr().out
    assert printed.startswith(model.data_summary_) and "epoch 0" in printed and " loss " in printed
    assert "\x1b" not in printed
    assert model.predict(X).tolist() == fitted().predict(X).tolist()


def test_a_notebook_shows_the_users_text_as_text():
    page, tags, texts = HTMLParser(), [], []
    page.handle_starttag, page.handle_data = lambda tag, _: tags.append(tag), texts.append
    page.feed(fitted(encoder_options={"numeric": [NAME]})._repr_mimebundle_()["text/html"])
    assert "meter" in tags and {"script", "b"}.isdisjoint(tags)
    assert {NAME.replace("\x1b", r"\x1b"), "<b>y"} <= {*texts}
    assert "GALRegressor" in GALRegressor()._repr_html_()
