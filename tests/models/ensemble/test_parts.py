import numpy as np
import pytest
import torch

from tests.helpers import apply
from zoo.datamodules import Feature, Rows
from zoo.models.ensemble.folds import Folds, OutOfFold
from zoo.models.ensemble.inputs import Inputs
from zoo.models.ensemble.networks import Networks
from zoo.models.ensemble.thinning import thinned_versions
from zoo.models.muon import orthogonalised
from zoo.models.task import Task


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def networks(width, layers=3, n_inputs=5, n_outputs=2):
    return Networks(*map(torch.randn_like, Networks.draw(4, layers, width, torch.ones(n_inputs), n_outputs)))


def features(*roles):
    return [Feature(f"x{at}", at, role) for at, role in enumerate(roles)]


def test_joining_widening_and_reordering_keep_the_scores():
    first, second, x = networks(3), networks(6), torch.randn(5, 20)
    torch.testing.assert_close(first.plus(second.times(0.5))(x), first(x) + 0.5 * second(x))
    torch.testing.assert_close(first.emptied().plus(second)(x), second(x))
    torch.testing.assert_close(first.widened(8, torch.ones(5))(x), first(x))
    torch.testing.assert_close(second.of_units(torch.rand(3, 4, 6).argsort())(x), second(x))


def test_units_that_nothing_reads_have_no_strength():
    _, of_units = networks(3).widened(5, torch.ones(5)).strengths(torch.ones(5))
    assert (of_units[..., :3] > 0).all()
    assert (of_units[..., 3:] == 0).all()


@pytest.mark.parametrize("shape", [(3, 8, 30), (3, 30, 8)])
def test_orthogonalising_evens_out_the_singular_values_at_any_scale(shape):
    matrices = torch.randn(shape) * torch.tensor([1e-7, 1, 1e4])[:, None, None]
    values = torch.linalg.svdvals(orthogonalised(matrices))
    assert 0.6 < values.min() < values.max() < 1.3
    assert not orthogonalised(torch.zeros(shape)).any()


def test_folds_share_out_each_class_and_keep_groups_whole():
    rows = Rows(torch.zeros(400, 1), (torch.arange(400) < 40).long())
    assert Folds.assign(rows, None, 8, seed=0, copies=True).of_rows[:40].bincount().tolist() == [5] * 8
    folds = Folds.assign(rows, np.arange(400) // 4 * 7, 8, seed=0, copies=True)
    assert (folds.of_rows.view(100, 4).diff() == 0).all()
    assert folds.independent_rows == 100


def test_the_blend_finds_each_parts_factor_and_gives_none_below_zero():
    parts = torch.randn(3, 500, 1)
    y = (0.3 * parts[0] + 0.6 * parts[1] - 0.2 * parts[2])[:, 0]
    blend = OutOfFold([], y, None, Task.of(1), torch.zeros(1), 500).best_blend(parts)
    assert blend.tolist() == pytest.approx([0.3, 0.6, 0], abs=0.03)


@pytest.mark.parametrize("rough", [False, True])
def test_a_column_gets_an_input_for_each_value_only_where_the_target_jumps_about(rough):
    day = torch.arange(6000) % 150
    x = torch.stack([torch.randn(6000), day / 50], 1)
    y = (torch.randn(150)[day] if rough else day / 50) + torch.randn(6000)
    inputs = Inputs.fit(x, y, features("value", "value"))
    assert ((inputs.source == 1).sum() > 150) == rough
    torch.testing.assert_close(inputs(x).mean(1), torch.zeros(len(inputs.source)), atol=1e-3, rtol=0)

    stays, before = torch.rand(len(inputs.source)) < 0.5, inputs(x)
    apply(inputs.keeping(stays))
    torch.testing.assert_close(inputs(x), before[stays])


def test_a_derived_feature_that_does_harm_out_of_fold_is_the_first_to_go():
    x = torch.randint(2, (400, 2)).float()
    inputs = Inputs.fit(x, x[:, 0], features("value", "weekday"))
    summing = Networks(*map(torch.ones_like, networks(1, layers=2, n_inputs=2, n_outputs=1)))
    summing = summing._replace(bias=summing.bias * 2, offset=summing.offset * -4)
    rows = OutOfFold.draw(
        Rows(x, inputs(x)[0]), Folds(torch.arange(400) % 4, 4, 400), 400, Task.of(1), torch.zeros(1)
    )
    first, *_, last = thinned_versions(summing, inputs, rows)
    assert first.stays.tolist() == [True, False]
    assert first.cost < 0 < last.cost
