import pytest
import torch

from zoo.datamodules import Rows
from zoo.models.objectives.design_effect import design_effect
from zoo.models.objectives.task import Task

N_ROWS = 4000


def uneven_weights():
    weight = torch.empty(N_ROWS).log_normal_(0, 1)
    return weight / weight.mean()


def effect(x, y, weight):
    """For a model that answers 0, or gives two classes even chances."""
    task = Task.of(1 if y.is_floating_point() else 2)
    return design_effect(task, task.link(torch.zeros(len(x), task.n_outputs)), Rows(x, y, weight))


@pytest.mark.parametrize("weight", [None, torch.ones(N_ROWS)])
def test_equal_weights_cost_nothing(weight):
    assert effect(torch.randn(N_ROWS, 2), torch.randn(N_ROWS), weight) == pytest.approx(1)


@pytest.mark.parametrize("classes", [False, True])
def test_weights_that_are_unrelated_to_the_targets_give_kishs_factor(classes):
    y, weight = torch.randint(2, [N_ROWS]) if classes else torch.randn(N_ROWS), uneven_weights()
    assert effect(torch.randn(N_ROWS, 2), y, weight) == pytest.approx(float(weight.square().mean()), rel=0.15)


def test_weights_that_are_the_precisions_of_the_rows_cost_nothing():
    weight = uneven_weights()
    assert effect(torch.randn(N_ROWS, 2), torch.randn(N_ROWS) / weight.sqrt(), weight) < 1.15


def test_a_table_of_counts_costs_nothing():
    x, weight = (
        each[: N_ROWS // 2].repeat_interleave(2, 0) for each in (torch.randn(N_ROWS, 2), uneven_weights())
    )
    assert effect(x, torch.arange(N_ROWS) % 2, weight) == 1


def test_a_model_without_any_error_gives_1():
    assert effect(torch.randn(N_ROWS, 2), torch.zeros(N_ROWS), uneven_weights()) == 1
