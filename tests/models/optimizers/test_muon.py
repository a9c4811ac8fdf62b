import pytest
import torch

from zoo.models.optimizers.muon import orthogonalised


@pytest.mark.parametrize("shape", [(3, 8, 30), (3, 30, 8)])
def test_orthogonalising_evens_out_the_singular_values_at_any_scale(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.tensor([1e-7, 1, 1e4])[:, None, None]
    values = torch.linalg.svdvals(orthogonalised(matrices))
    assert 0.6 < values.min() < values.max() < 1.4
    assert not orthogonalised(torch.zeros(shape)).any()
