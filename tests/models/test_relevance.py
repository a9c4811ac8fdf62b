"""The bins and the measured scales that GAL and the mixture read their rows through."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging

from tests.helpers import quiet_trainer
from zoo import GALNetwork, HierarchicalMixtureOfExperts
from zoo.callbacks import UnitInsertion, load_resized
from zoo.datamodules import ArrayDataModule
from zoo.estimators import GALRegressor, MixtureOfExpertsRegressor

kinds = pytest.mark.parametrize("kind", [GALNetwork, HierarchicalMixtureOfExperts])


def wave(n_rows, n_noise=5):
    """The target bends often along the first column, follows the second, and ignores the rest."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (n_rows, 2 + n_noise))
    return X, np.sin(12 * X[:, 0]) + X[:, 1] + 0.1 * rng.normal(size=n_rows)


@pytest.mark.parametrize("estimator", [GALRegressor, MixtureOfExpertsRegressor])
def test_a_model_of_its_starting_size_bends_along_one_column_and_learns_which(estimator):
    X, y = wave(4000)
    bent, straight = (
        estimator(bins=bins, grow=False, prune=False, max_epochs=6, random_state=0) for bins in (24, 0)
    )
    errors = [1 - each.fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) for each in (bent, straight)]
    assert errors[0] < 0.05 < errors[1]
    module = bent.module_
    reads = module.inputs.by_feature(module.input_weights[0].detach()).flatten(0, -2).norm(dim=0)
    assert reads[2:].max() < reads[0] / 10


@kinds
def test_a_state_dict_alone_brings_the_bins_and_their_scales(kind):
    model, x = kind(), torch.randn(9, 7)
    quiet_trainer(max_epochs=2).fit(model, ArrayDataModule(*wave(200)))
    assert torch.equal(load_resized(kind(), model.state_dict())(x), model(x))


@kinds
def test_weights_from_before_there_were_bins_predict_as_they_did(kind):
    old, x = kind(7, 1), torch.randn(9, 7)
    weights = {key: value for key, value in old.state_dict().items() if not key.startswith("inputs.")}
    quiet_trainer(max_epochs=2).fit(fitted := kind(), ArrayDataModule(*wave(200)))
    for model in kind(), fitted:
        assert torch.equal(load_resized(model, weights)(x), old(x))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_averaged_weights_follow_the_scales(use_buffers):
    (X, y), model = wave(1000), GALNetwork(bins=24)
    averaging = EMAWeightAveraging(decay=0.7, use_buffers=use_buffers)
    quiet_trainer(UnitInsertion(), averaging, max_epochs=6).fit(model, ArrayDataModule(X, y))
    assert np.mean((model.predict(X) - y) ** 2) < 0.1 * y.var()
