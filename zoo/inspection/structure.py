"""The structure of each kind of model, as the lines of text that `zoo show` prints in place of rules."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import singledispatch

from torch import Tensor

from zoo.inspection import wording
from zoo.inspection.rules import shares
from zoo.models.base import TabularModule, schema_of
from zoo.models.ensemble import GALEnsemble
from zoo.models.forest import SoftForest
from zoo.models.gal import GALNetwork
from zoo.models.knn import WeightedKNN
from zoo.models.mixture import HierarchicalMixtureOfExperts
from zoo.models.mixture.perceptrons import Perceptrons
from zoo.models.omnivariate import OmnivariateDecisionTree
from zoo.models.trees.topology import Topology
from zoo.output import counted

_NAMED_COLUMNS = 3


@singledispatch
def structure(model: TabularModule) -> Iterator[str]:
    yield _sizes(model)


@structure.register
def _network(model: GALNetwork) -> Iterator[str]:
    yield _sizes(model)
    for unit, weights in enumerate(model.inputs.by_feature(model.hidden.weight)):
        yield f"unit {unit} reads {_mostly(model, weights)}"


@structure.register
def _neighbours(model: WeightedKNN) -> Iterator[str]:
    yield f"The {model.k} nearest rows vote, by {model.metric} distance."
    for at, store in enumerate(model.stores):
        classes = shares(
            schema_of(model).target, store.labels.bincount(minlength=model.n_outputs).cpu().numpy()
        )
        yield f"store {at}: {counted(len(store), 'rows')}: {classes}"


@structure.register
def _omnivariate(model: OmnivariateDecisionTree) -> Iterator[str]:
    schema, kinds, rules = schema_of(model), model.split_kinds, model.split_rules

    def gate(at: int) -> str:
        reads = _mostly(model, model.gate_weight[at])
        if kinds[at] == "univariate":
            asked, right = wording.gate_question(
                schema.encoder, model.gate_weight[at, 0], model.gate_bias[at, 0]
            )
            reads = f"{asked} goes {'right' if right else 'left'}" if asked else reads
        return f"{kinds[at]} gate, chosen by {rules[at]}: {reads}"

    def leaf(at: int) -> str:
        return shares(schema.target, model.expected_counts[at].cpu().double().numpy() + 1e-9)

    counts = ", ".join(f"{count} {kind}" for kind, count in Counter(kinds).items())
    yield f"Depth {model.topology.depth}; gates: {counts or 'none'}"
    yield from _outline(model.topology, gate, leaf)


@structure.register
def _mixture(model: HierarchicalMixtureOfExperts) -> Iterator[str]:
    def kind(n_hidden: int) -> str:
        return f"have {counted(n_hidden, 'hidden units')}" if n_hidden else "are linear"

    def reads(group: Perceptrons, at: int) -> str:
        return _mostly(model, model.inputs.by_feature(group.weights[f"{group.first}weight"][at]))

    yield _sizes(model)
    yield f"The gates {kind(model.gates.n_hidden)}, and the experts {kind(model.experts.n_hidden)}."
    yield from _outline(
        model.topology,
        lambda at: f"gate {at} reads {reads(model.gates, at)}",
        lambda at: f"expert {at} reads {reads(model.experts, at)}",
    )


@structure.register
def _forest(model: SoftForest) -> Iterator[str]:
    topology = model.topology
    roots = [gate for gate, path in enumerate(topology.gate_paths) if not path]
    yield _sizes(model)
    yield f"{counted(model.n_trees, 'trees')}, whose gates also read {model.inputs.n_ramps} bins"
    for at, root in enumerate(roots):
        depths = [len(path) for path in topology.leaf_paths if path and path[0] // 2 == root]
        yield f"tree {at}: {len(depths)} leaves, depth {max(depths)}"
    yield from (f"tree {at}: 1 leaf" for at in range(len(roots), model.n_trees))


@structure.register
def _ensemble(model: GALEnsemble) -> Iterator[str]:
    layers, members = model.live.networks.bias.shape[:2]
    yield _sizes(model)
    yield (
        f"{members} networks of {layers} hidden layers, which read "
        f"{counted(model.n_inputs, 'inputs')} made from the features"
    )


def _sizes(model: TabularModule) -> str:
    weights = sum(each.numel() for each in model.parameters())
    sizes = (model.n_features, "features"), (model.size, model.size_unit), (model.n_outputs, "outputs")
    return f"{' -> '.join(counted(*size) for size in sizes)}; {counted(weights, 'parameters')}"


def _outline(topology: Topology, gate: Callable[[int], str], leaf: Callable[[int], str]) -> Iterator[str]:
    paths = {path: gate(at) for at, path in enumerate(topology.gate_paths)}
    paths |= {path: leaf(at) for at, path in enumerate(topology.leaf_paths)}
    for path in sorted(paths):
        side = "" if not path else "right: " if path[-1] % 2 else "left: "
        yield f"{'    ' * len(path)}{side}{paths[path]}"


def _mostly(model: TabularModule, weights: Tensor) -> str:
    """Names the columns with the largest weights (..., features)."""
    encoder = schema_of(model).encoder
    owners = encoder.owners
    sizes = owners.bincount(weights.detach().cpu().double().square().reshape(-1, len(owners)).sum(0))
    largest = sizes.argsort(descending=True, stable=True)[: min(_NAMED_COLUMNS, int(sizes.count_nonzero()))]
    names = ", ".join(wording.name(encoder.columns[at].name) for at in largest.tolist())
    return f"mostly {names}" if sizes.count_nonzero() > _NAMED_COLUMNS else names or "no column"
