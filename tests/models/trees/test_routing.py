"""The fast tree against a plain recursive one, in float64."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from zoo import HierarchicalMixtureOfExperts, SoftDecisionTree, SoftForest
from zoo.models.trees.routing import Router
from zoo.models.trees.topology import ROOT, Topology


@st.composite
def topologies(draw, n_trees=1):
    topology = Topology.complete(draw(st.sampled_from([0, 0, 1, 7])), n_trees)
    for _ in range(draw(st.integers(0, 5))):
        topology = topology.split(sorted(draw(st.sets(st.integers(0, topology.n_leaves - 1), max_size=4))))
    return topology


def random_tree(topology, n_outputs):
    tree = SoftDecisionTree(3, n_outputs)
    tree.router = Router(topology)
    tree.gate_weight = nn.Parameter(torch.randn(topology.n_gates, 3))
    tree.gate_bias = nn.Parameter(torch.randn(topology.n_gates, 1))
    tree.leaf_values = nn.Parameter(torch.randn(topology.n_leaves, n_outputs))
    return tree.double()


def recursive_mean(tree, x, edge=ROOT):
    """The expected target under the node that `edge` leads to."""
    if edge in tree.topology.leaf_edges:
        value = tree.leaf_values[tree.topology.leaf_edges.index(edge)]
        return (value.softmax(0) if len(value) > 1 else value).expand(len(x), -1)
    gate = tree.topology.gate_edges.index(edge)
    right = torch.sigmoid(x @ tree.gate_weight[gate] + tree.gate_bias[gate])[:, None]
    return (1 - right) * recursive_mean(tree, x, 2 * gate) + right * recursive_mean(tree, x, 2 * gate + 1)


def gradients(loss, tree):
    return torch.autograd.grad(loss, [*tree.parameters()], materialize_grads=True)


@given(topologies(), st.sampled_from([4, 30]))
def test_class_probabilities_losses_and_gradients_match_the_recursive_tree(topology, n_classes):
    tree, x, y = random_tree(topology, n_classes), torch.randn(9, 3).double(), torch.randint(n_classes, (9,))
    expected = recursive_mean(tree, x)
    expected_loss = -expected[range(9), y].log().mean()
    loss = tree.task.mixture_losses(tree.path_probabilities(x), tree.leaf_values, y).mean()

    torch.testing.assert_close(tree(x).exp(), expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(loss, expected_loss, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(gradients(loss, tree), gradients(expected_loss, tree), rtol=1e-9, atol=1e-12)


@given(topologies())
def test_regression_values_and_gradients_match_the_recursive_tree(topology):
    tree, x = random_tree(topology, 1), torch.randn(9, 3).double()
    values, expected = tree(x), recursive_mean(tree, x)

    torch.testing.assert_close(values, expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(
        gradients(values.square().sum(), tree), gradients(expected.square().sum(), tree)
    )


@given(topologies(n_trees=3))
def test_each_of_several_trees_sends_all_its_mass_to_its_leaves(topology):
    path_prob = Router(topology)(5 * torch.randn(topology.n_gates, 6).double())
    torch.testing.assert_close(path_prob.sum(0), torch.full((6,), 3.0).double())


@given(topologies(n_trees=2))
def test_the_log_path_probability_is_the_log_and_has_its_gradient(topology):
    router, logits = Router(topology), torch.randn(topology.n_gates, 5).double().requires_grad_()
    pull = torch.randn(topology.n_leaves, 5).double()
    both = router(logits, log=True), router(logits).log()
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, pull) for each in both))


def test_the_far_side_of_a_sharp_gate_keeps_its_probability():
    router = Router(Topology.complete(1))
    assert float(router(torch.tensor([[40.0]]))[0]) == pytest.approx(math.exp(-40), rel=1e-5, abs=0)
    assert router(torch.tensor([[5000.0]]), log=True).tolist() == [[-5000], [0]]


@pytest.mark.parametrize("log", [False, True])
def test_routing_has_second_derivatives(log):
    router, logits = Router(Topology.complete(2).split([1])), torch.randn(4, 3).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda each: router(each, log), logits)


@pytest.mark.parametrize("model", [SoftDecisionTree, HierarchicalMixtureOfExperts, SoftForest])
def test_no_probability_rounds_above_one(model):
    model = model(3, 2, depth=4)
    certain = model.experts.bias if hasattr(model, "experts") else model.leaf_values
    certain.data[:, 0] = 50
    assert model(torch.randn(2000, 3)).max() == 0


@given(topologies(), st.data())
def test_a_cut_tree_routes_like_one_whose_gates_are_shut(topology, data):
    gates = (
        data.draw(st.sets(st.sampled_from(range(topology.n_gates)), max_size=3)) if topology.n_gates else ()
    )
    edges = [2 * gate + data.draw(st.integers(0, 1)) for gate in gates]
    logits = torch.randn(topology.n_gates, 5).double()
    for edge in edges:
        logits[edge // 2] = -1e3 if edge % 2 else 1e3

    smaller, kept_gates, kept_leaves = topology.cut(edges)

    assert Topology.from_tensor(smaller.to_tensor()) == smaller
    torch.testing.assert_close(Router(smaller)(logits[kept_gates]), Router(topology)(logits)[kept_leaves])


def test_the_balance_penalty_follows_its_definition():
    router, logits = Router(Topology.complete(2)), torch.randn(3, 20).double()
    right = logits.sigmoid()
    path_prob = torch.stack([torch.ones(20), 1 - right[0], right[0]])
    mean = (path_prob * right).sum(1) / path_prob.sum(1)
    expected = torch.tensor([1, 0.5, 0.5]) * (-mean.log() / 2 - (1 - mean).log() / 2)
    torch.testing.assert_close(router.imbalance(router(logits)), expected.sum())


def test_log_probabilities_stay_float32_under_bf16():
    tree = SoftDecisionTree(3, 4, depth=3)
    with torch.autocast("cpu", torch.bfloat16):
        path_prob, outputs = tree.path_probabilities(torch.randn(8, 3)), tree(torch.randn(8, 3))
    torch.testing.assert_close(path_prob.sum(0), torch.ones(8))
    torch.testing.assert_close(outputs.exp().sum(1), torch.ones(8))


@pytest.mark.parametrize("edges", [[-1, 0, 0], [0, -1, 1], [-1, 0], [5]])
def test_edges_that_form_no_tree_are_refused(edges):
    with pytest.raises(ValueError, match="do not form a tree"):
        Topology.from_tensor(torch.tensor(edges))
