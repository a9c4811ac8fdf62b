"""The input layer of the gradient models."""

import pytest
import torch

from zoo import GALEnsemble, GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.callbacks import load_resized
from zoo.datamodules import Encoder
from zoo.models.inputs import FLAG, NUMBER, RAMP, Inputs


def fitted(x, n_bins):
    inputs, numbers = Inputs.of(x, Encoder.fit(x.numpy()).features, torch.zeros(x.shape[1]))
    inputs.add_ramps(x, numbers, n_bins)
    inputs.centre_on(x)
    return inputs


@pytest.mark.parametrize(
    "kind", [GALEnsemble, GALNetwork, HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest]
)
def test_every_gradient_model_has_it_and_reads_plain_tensors_as_they_are(kind):
    inputs, x = kind(3, 2).inputs, torch.randn(5, 3)
    assert isinstance(inputs, Inputs) and torch.equal(inputs(x), x)


def test_a_ramp_is_centred_rises_across_its_bin_and_is_flat_outside():
    x = torch.linspace(-2, 2, 401)[:, None]
    layer = fitted(x, 4)
    inputs = layer(x)
    torch.testing.assert_close(inputs[:, :1], x)
    torch.testing.assert_close(inputs.mean(0), torch.zeros(5), atol=1e-5, rtol=0)
    torch.testing.assert_close(inputs.std(0, correction=0), layer.spread)
    rising = inputs[:, 1:].diff(dim=0) > 1e-6
    assert rising.any(1).all() and rising.sum(0).tolist() == pytest.approx([100] * 4, abs=2)


def test_bins_cover_the_rare_values_of_a_mostly_zero_column_and_skip_a_flag():
    amounts = torch.cat([torch.zeros(950), torch.linspace(1, 5, 50)])
    x = torch.stack([amounts, (torch.arange(1000) % 2).float()], 1)
    inputs = fitted(x, 8)
    ramps = inputs(x)[:, 2:]

    assert 5 <= ramps.shape[1] <= 8
    assert not inputs.source[2:].any()
    assert inputs.kind.tolist() == [NUMBER, FLAG] + [RAMP] * ramps.shape[1]
    torch.testing.assert_close(ramps[-1] - ramps[0], torch.ones(ramps.shape[1]))
    assert fitted(x, 0).width == 2


def test_half_precision_leaves_the_ramps_where_they_are():
    x = (2 + torch.randn(2000, 1) / 10).bfloat16()
    inputs = fitted(x.float(), 24)
    expected = inputs(x.float())
    torch.testing.assert_close(inputs.bfloat16()(x), expected.bfloat16())
    assert inputs.double()(x.double()).dtype == inputs.slope.dtype == torch.float64


def test_the_slopes_that_a_forest_of_0_1_0_stored_as_a_matrix_give_the_same_ramps():
    x, slopes = torch.randn(50, 3), torch.tensor([[0, 2.0], [0, 0], [0.5, 0]])
    offset, mean = torch.tensor([0.3, -0.2]), torch.tensor([0.4, 0.1])
    weights = {key: each for key, each in SoftForest(5, 2).state_dict().items() if "inputs." not in key}
    weights |= {"bins.slope": slopes, "bins.offset": offset, "bins.mean": mean}
    weights["bins.coarse"] = torch.tensor([0.0, 0, 0, 1, 1])
    expected = torch.cat([x, (x @ slopes + offset).clamp(0, 1) - mean], 1)
    torch.testing.assert_close(load_resized(SoftForest(), weights).inputs(x), expected)


def test_the_components_ramps_and_triangles_of_an_ensemble_of_0_2_0_give_the_same_inputs():
    x, contrasts, center = torch.randn(50, 2), torch.tensor([[3.0, -3.0]]), torch.tensor([[0.5]])
    source = torch.tensor([0, 1, 2, 0, 1])
    terms = {
        "low": [-1e4, -1e4, -4, 0, 0],
        "high": [1e4, 1e4, 4, 1, 0.7],
        "scale": [0.5, 1.4, 0.5, 1, -3],
        "shift": [0.1, 0.2, 0.3, -0.4, 2],
        "spread": [1.0] * 5,
    }
    old = {name: torch.tensor(values)[:, None] for name, values in terms.items()}
    cells = torch.cat([x.T, contrasts @ x.T])[source]
    cells[-1:] = (cells[-1:] - center).abs()
    expected = cells.clamp(old["low"], old["high"]) * old["scale"] + old["shift"]

    old |= {"contrasts": contrasts, "source": source, "center": center}
    old |= {"group": torch.arange(3), "derived": torch.zeros(3, dtype=torch.bool)}
    weights = {key: each for key, each in GALEnsemble(5, 2).state_dict().items() if "inputs." not in key}
    loaded = load_resized(GALEnsemble(), weights | {f"inputs.{name}": each for name, each in old.items()})
    torch.testing.assert_close(loaded.inputs(x), expected.T)
