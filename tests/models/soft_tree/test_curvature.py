"""The approximate inverse Hessians against exact ones."""

import pytest
import torch
from torch.nn.functional import pad

from zoo.models.soft_tree.curvature import Coordinates, InverseHessians


def both_inverses(features, curvature):
    coordinates, x = Coordinates(features), pad(features, (0, 1), value=1)
    precision = pad(features.new_ones(1, features.shape[1]), (0, 1), value=1e-3)
    approximate = InverseHessians(coordinates, x, coordinates.turn(features).square(), curvature, precision)
    return x, approximate, ((x.T * curvature) @ x + precision[0].diag()).inverse()


@pytest.mark.parametrize("width", [1, 5, 40, 150])
def test_turning_there_and_back_changes_nothing(width):
    x = torch.randn(100, width)
    coordinates = Coordinates(x)
    torch.testing.assert_close(coordinates.turn_back(coordinates.turn(x)), x, atol=1e-4, rtol=0)
    assert float(coordinates.shares.sum()) == pytest.approx(width, rel=1e-3)


def test_it_is_exact_for_a_narrow_table_whose_rows_count_alike():
    features = (torch.randn(300, 6) @ torch.randn(6, 6) + 2).double()
    x, approximate, exact = both_inverses(features, torch.full((1, 300), 0.2).double())
    pull = torch.randn(1, 7).double()
    torch.testing.assert_close(approximate.times(pull), pull @ exact, rtol=0.02, atol=1e-3)
    torch.testing.assert_close(approximate.variances()[0], (x @ exact * x).sum(1), rtol=0.02, atol=0)


@pytest.mark.parametrize("width", [10, 40, 150])
def test_the_leverages_of_a_gate_on_part_of_a_correlated_table_add_up(width):
    features = torch.randn(4000, 3) @ torch.randn(3, width) + torch.randn(4000, width)
    curvature = (features[:, 0] > 0)[None] * torch.rand(1, 4000) / 4
    x, approximate, exact = both_inverses(features, curvature)
    expected = float(curvature[0] @ (x @ exact * x).sum(1))
    assert float(curvature[0] @ approximate.variances()[0]) == pytest.approx(expected, rel=0.1)
