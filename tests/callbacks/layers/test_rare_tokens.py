"""Pruning for the tokens that its sample lacks."""

import pytest
import torch
from torch import nn

from zoo.callbacks import prune


@pytest.mark.parametrize(("repeats", "kept"), [(False, 3.0), (True, 0.1)])
def test_a_unit_for_unseen_tokens_stays_if_the_sample_keeps_bringing_new_ones(repeats, kept):
    """Tokens from 500 on are in no batch. One unit serves all the others well, one slightly, and one only those."""
    model = nn.Sequential(nn.Embedding(1000, 3), nn.Linear(3, 3, False), nn.ReLU(), nn.Linear(3, 1, False))
    with torch.no_grad():
        model[0].weight.uniform_()
        model[0].weight[:500, 2] = 0
        model[1].weight.copy_(torch.tensor([5.0, 0.1, 3.0]).diag())
        model[3].weight.fill_(1)
        # Their lengths differ, so that they stay four batches.
        tokens = [torch.arange(64 + at)[None] + (0 if repeats else 100 * at) for at in range(4)]
        batches = [(each, model(each) + torch.randn(*each.shape, 1)) for each in tokens]
    prune(
        model,
        batches,
        lambda model, each: (model(each[0]) - each[1]).square().mean(),
        max_params=3008,
        include="1",
    )
    assert model[1].weight.amax(1).tolist() == pytest.approx([5.0, kept])
