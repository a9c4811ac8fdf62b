"""What a user has hung on a parameter outlives a change of its shape."""

import torch
from torch import nn

from tests.callbacks.support import SIZES, Foreign, fit, scripted, sizes
from zoo.callbacks import load_resized


class Tagged(nn.Parameter):
    pass


class ReadsItsTag(Foreign):
    def loss(self, batch):
        return super().loss(batch) * self.net[0].weight.scale


def test_hooks_attributes_and_class_survive_and_handles_still_remove():
    module, callback, before, after = ReadsItsTag(), scripted(), [], []
    module.net[0].weight = weight = Tagged(module.net[0].weight.detach())
    weight.scale = 2.0
    handles = [
        weight.register_hook(lambda gradient: before.append(len(gradient))),
        weight.register_post_accumulate_grad_hook(lambda parameter: after.append(len(parameter))),
    ]
    fit(module, callback)
    assert sizes(callback) == SIZES
    assert before == after == [width for width in (4, 5, 6, 5, 4) for _ in range(3)]
    assert (type(module.net[0].weight), module.net[0].weight.scale) == (Tagged, 2.0)
    for handle in handles:
        handle.remove()
    module.net[0].weight.sum().backward()
    assert len(before) == len(after) == 15


def test_a_hook_still_changes_the_gradient_after_loading():
    layer = nn.Linear(2, 2)
    layer.weight.register_hook(torch.zeros_like)
    load_resized(layer, nn.Linear(2, 5).state_dict())(torch.ones(2)).sum().backward()
    assert layer.weight.grad.equal(torch.zeros(5, 2))
