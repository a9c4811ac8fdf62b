import pytest
import torch

from zoo.models.soft_tree.curvature import principal_axes


@pytest.mark.parametrize("width", [3, 200])
def test_the_strongest_axes_are_found_without_a_global_random_number(width):
    x = torch.randn(500, 2) @ torch.randn(2, width) + torch.randn(500, width) / 10
    state = torch.get_rng_state()
    axes, exact = principal_axes(x, 8), torch.linalg.eigh(x.T @ x / 500).eigenvectors

    assert torch.get_rng_state().equal(state)
    torch.testing.assert_close((axes[:, -2:] * exact[:, -2:]).sum(0).abs(), torch.ones(2))
