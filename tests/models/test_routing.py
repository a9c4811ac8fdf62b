"""The fast tree against a plain recursive one, in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from zoo import SoftDecisionTree
from zoo.models.routing import Router
from zoo.models.topology import ROOT, Topology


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


@given(topologies())
def test_class_probabilities_losses_and_gradients_match_the_recursive_tree(topology):
    tree, x, y = random_tree(topology, 4), torch.randn(9, 3).double(), torch.randint(4, (9,))
    expected = recursive_mean(tree, x)
    expected_loss = -expected[range(9), y].log().mean()
    loss = tree.task.mixture_losses(tree.log_arrival(x), tree.leaf_values, y).mean()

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
    arrival = Router(topology)(5 * torch.randn(topology.n_gates, 6).double()).exp()
    torch.testing.assert_close(arrival.sum(0), torch.full((6,), 3.0).double())


def test_a_large_batch_is_routed_like_its_parts():
    router = Router(Topology.complete(5).split([0, 7]))
    logits, pull = torch.randn(33, 4096).double().requires_grad_(), torch.randn(34, 4096).double()
    whole, parts = router(logits), torch.cat([*map(router, logits.split(256, 1))], 1)
    torch.testing.assert_close(whole, parts)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, pull) for each in (whole, parts)))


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
    arrival = torch.stack([torch.ones(20), 1 - right[0], right[0]])
    mean = (arrival * right).sum(1) / arrival.sum(1)
    expected = torch.tensor([1, 0.5, 0.5]) * (-mean.log() / 2 - (1 - mean).log() / 2)
    torch.testing.assert_close(router.imbalance(router(logits)), expected.sum())


def test_log_probabilities_stay_float32_under_bf16():
    tree = SoftDecisionTree(3, 4, depth=3)
    with torch.autocast("cpu", torch.bfloat16):
        log_arrival, outputs = tree.log_arrival(torch.randn(8, 3)), tree(torch.randn(8, 3))
    torch.testing.assert_close(log_arrival.exp().sum(0), torch.ones(8))
    torch.testing.assert_close(outputs.exp().sum(1), torch.ones(8))


@pytest.mark.parametrize("edges", [[-1, 0, 0], [0, -1, 1], [-1, 0], [5]])
def test_edges_that_form_no_tree_are_refused(edges):
    with pytest.raises(ValueError, match="do not form a tree"):
        Topology.from_tensor(torch.tensor(edges))
