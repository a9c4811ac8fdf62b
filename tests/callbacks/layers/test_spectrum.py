"""The inputs' principal axes, in blocks."""

import pytest
import torch

from zoo.callbacks.layers.pair.spectrum import Spectrum, times_blocks


@pytest.mark.parametrize("centred", [True, False])
@pytest.mark.parametrize("width", [1, 5, 301])
def test_the_inverse_is_that_of_each_blocks_weighted_moments(width, centred):
    torch.manual_seed(0)
    x, weights = torch.randn(400, width).double().cumsum(1) / 10 + 0.5, torch.rand(400).double()
    blocks = Spectrum.of(x, weights).inverse(0.1, centred)
    shares = weights / weights.sum()
    x = x - shares @ x * centred
    squares = [
        each.T * shares @ each + 0.1 * torch.eye(each.shape[1]) for each in x.split(blocks.shape[1], 1)
    ]
    vectors = torch.randn(2, 3, width).double()
    undone = times_blocks(vectors @ torch.block_diag(*squares), blocks)
    torch.testing.assert_close(undone, vectors, atol=0.01, rtol=0)
