import pytest
import torch
from torch import nn

from tests.callbacks.support import mlp, rows
from zoo.callbacks import load_resized


def compiled(net, where):
    if where == "part":
        net[0] = torch.compile(net[0], backend="eager")
    return torch.compile(net, backend="eager") if where == "whole" else net


@pytest.mark.parametrize("loading", ["plain", "part", "whole"])
@pytest.mark.parametrize("saving", ["plain", "part", "whole"])
def test_either_side_may_be_compiled(saving, loading):
    grown, fresh = mlp(width=7), mlp()
    load_resized(compiled(fresh, loading), compiled(grown, saving).state_dict())
    with torch.compiler.set_stance("force_eager"):
        assert fresh(rows()[0]).equal(grown(rows()[0]))


def tied(width):
    net = nn.Sequential(nn.Embedding(6, width), nn.Linear(width, 6))
    net[1].weight = net[0].weight
    return net


@pytest.mark.parametrize("left_out", [None, "0.weight", "1.weight"])
@pytest.mark.parametrize("width", [2, 5])
def test_tied_weights_may_be_stored_once_and_stay_tied(left_out, width):
    saved = tied(width)
    loaded = load_resized(tied(2), {key: each for key, each in saved.state_dict().items() if key != left_out})
    assert loaded[0].weight is loaded[1].weight
    assert loaded(torch.arange(6)).equal(saved(torch.arange(6)))


def test_tied_weights_must_be_stored_at_least_once():
    with pytest.raises(ValueError, match=r"0\.weight"):
        load_resized(tied(2), {"1.bias": torch.zeros(6)})
