from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.helpers import apply
from zoo import GALEnsemble
from zoo.callbacks import load_resized
from zoo.datamodules import ArrayDataModule, Rows
from zoo.models.embeddings import Codes
from zoo.models.ensemble.folds import Folds, OutOfFold
from zoo.models.ensemble.inputs import ensemble_inputs
from zoo.models.ensemble.networks import Kept, Networks
from zoo.models.ensemble.thinning import thinned_versions
from zoo.models.inputs import Inputs
from zoo.models.objectives.task import Task


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def networks(width, layers=3, n_inputs=5, n_outputs=2):
    return Networks(
        *map(torch.randn_like, Networks.draw(4, layers, width, torch.ones(n_inputs), n_outputs, Codes()))
    )


TWO_NUMBERS = [SimpleNamespace(column=at, role="value", derived=False) for at in range(2)], torch.zeros(2)


def test_widening_and_reordering_keep_the_scores():
    first, second, x = networks(3), networks(6), torch.randn(5, 20)
    torch.testing.assert_close(first.widened(8, Inputs(5))(x, None), first(x, None))
    torch.testing.assert_close(second.of_units(torch.rand(3, 4, 6).argsort())(x, None), second(x, None))


def test_kept_parts_of_any_widths_come_back_from_a_state_dict():
    parts, kept = [networks(3), networks(6), networks(1)], Kept()
    apply(kept.replaced_by(parts))
    torch.testing.assert_close(load_resized(Kept(), kept.state_dict()).unpacked(like=networks(2)), parts)


def test_each_row_is_scored_by_the_member_of_its_fold_however_uneven_the_folds():
    x, fold = torch.randn(50, 5), torch.tensor([0, 0, 0, 1, 3]).repeat(10)
    part, inputs = networks(3), Inputs(5)
    rows = OutOfFold.draw(Rows(x, torch.arange(50)), Folds(fold, 4, 50), 30, Task.of(2), torch.zeros(2))
    assert len(rows.y.unique()) == 30
    torch.testing.assert_close(rows.scores(inputs, part)[0], part(inputs(x).T, None)[fold[rows.y], :, rows.y])


@pytest.mark.parametrize("n_classes", [3, 1000])
def test_the_live_loss_is_each_members_weighted_cross_entropy_for_few_classes_and_for_many(n_classes):
    model = GALEnsemble(5, n_classes, n_members=4).eval()
    apply(model.live.replaced_by(networks(6, layers=2, n_outputs=n_classes)))
    model.prior.normal_()
    x, y, weight = torch.randn(7, 5), torch.randint(n_classes, (7,)), torch.rand(4, 7)
    scores = model.live.networks(x.T, None) + model.prior[:, None]
    losses = torch.nn.functional.cross_entropy(scores, y.expand(4, -1), reduction="none")
    torch.testing.assert_close(model.batch_loss(x, y, weight), (losses * weight).mean())


def test_units_that_nothing_reads_have_no_strength():
    _, of_units = networks(3).widened(5, Inputs(5)).strengths(torch.ones(5))
    assert (of_units[..., :3] > 0).all()
    assert (of_units[..., 3:] == 0).all()


def test_folds_share_out_each_class_and_keep_groups_whole():
    X, y = torch.randn(400, 3).numpy(), np.arange(400) < 40
    options = {"val_fraction": 0, "test_fraction": 0}
    assert Folds.of(ArrayDataModule(X, y, **options), 8).of_rows[:40].bincount().tolist() == [5] * 8
    folds = Folds.of(ArrayDataModule(X[::4].repeat(4, 0), y, **options), 8)
    assert (folds.of_rows.view(100, 4).diff() == 0).all()
    assert folds.independent_rows == pytest.approx(100)


@pytest.mark.parametrize(
    ("factors", "blend"), [([0.3, 0.6, -0.2], [0.3, 0.6, 0]), ([0.02, 0.8, 0.02], [0, 0.8, 0.02])]
)
def test_the_blend_finds_each_factor_but_none_below_zero_nor_a_slight_one_of_an_earlier_part(factors, blend):
    parts = torch.randn(3, 5000, 1)
    y = torch.tensor(factors) @ parts[..., 0]
    rows = OutOfFold.draw(
        Rows(y, y), Folds(torch.arange(5000) % 2, 2, 5000), 5000, Task.of(1), torch.zeros(1)
    )
    assert rows.best_blend(parts).tolist() == pytest.approx(blend, abs=0.01)


@pytest.mark.parametrize("noise", [0.03, 0.003])
def test_the_blend_finds_the_best_of_parts_that_are_nearly_equal(noise):
    y = torch.randn(700)
    worse = noise * (torch.tensor([[2.0], [3], [2], [1]]) * torch.randn(700) + 0.5 * torch.randn(4, 700))
    parts = (y + torch.cat([worse, torch.zeros(1, 700)]) + 0.3 * worse[-1])[..., None]
    rows = OutOfFold.draw(Rows(y, y), Folds(torch.arange(700) % 2, 2, 700), 700, Task.of(1), torch.zeros(1))
    assert rows.best_blend(parts).tolist() == pytest.approx([0, 0, 0, 0, 1], abs=0.01)


@pytest.mark.parametrize("telling", [False, True])
def test_a_small_difference_between_two_numbers_is_an_input_only_where_it_tells_of_the_target(telling):
    size, shape = torch.randn(2, 500)
    x = torch.stack([size + 0.05 * shape, size - 0.05 * shape], 1)
    inputs = ensemble_inputs(x, ((shape if telling else size) > 0).long(), *TWO_NUMBERS)
    closest = torch.cat([shape[None], inputs(x).T]).corrcoef()[0, 1:].abs().max()
    assert closest > 0.95 if telling else closest < 0.3


@pytest.mark.parametrize("rough", [False, True])
def test_a_column_gets_an_input_for_each_value_only_where_the_target_jumps_about(rough):
    day = torch.arange(6000) % 150
    x = torch.stack([torch.randn(6000), day / 50], 1)
    y = (torch.randn(150)[day] if rough else day / 50) + torch.randn(6000)
    inputs = ensemble_inputs(x, y, *TWO_NUMBERS)
    assert ((inputs.source == 1).sum() > 150) == rough
    torch.testing.assert_close(inputs(x).mean(0), torch.zeros(len(inputs.source)), atol=1e-3, rtol=0)

    stays, before = torch.rand(len(inputs.source)) < 0.5, inputs(x)
    apply(inputs.keeping(stays))
    torch.testing.assert_close(inputs(x), before[:, stays])


def test_a_member_drops_inputs_by_its_own_weights_alone():
    """Ranking them over all members would let each fold's rows choose what the member that they judge reads."""
    x = torch.randint(2, (400, 2)).float()
    inputs, drawn = (
        ensemble_inputs(x, x[:, 0], *TWO_NUMBERS),
        networks(1, 2, n_inputs=2, n_outputs=1),
    )
    strong = torch.tensor([[1e-3, 1.0], [1, 1e-3], [1, 1e-3], [1, 1e-3]])
    rows = OutOfFold.draw(
        Rows(x, x[:, 0]), Folds(torch.arange(400) % 4, 4, 400), 400, Task.of(1), torch.zeros(1)
    )
    *_, thinnest, _ = thinned_versions([drawn._replace(first=strong[:, None])], inputs, rows)
    assert thinnest.stays.all()
    assert torch.equal(thinnest.parts[0].first[:, 0] != 0, strong == 1)
