"""Brings what earlier releases stored up to today's format. No other file knows an earlier format.

Format 1 is that of release 0.1.0, and format 2 that of 0.2.0. A checkpoint is read in three parts, since each can
also arrive alone, and each has its own entry point:

- `migrate` takes a whole checkpoint. Our models and callbacks call it before they read one.
- `migrate_weights` takes the state dict of one of our models, whether it is bare or lies in a host module's.
- `migrate_data_state` takes the state of a DataModule, which is all that Lightning shows to one.

Only the checkpoints of our own models record their format. So each step that can meet anything else recognises
the earlier form by its keys, and leaves a later one alone.

An earlier model predicts exactly as it did. Its run goes on with a fresh optimizer, under today's recipe.

To change the format, raise `FORMAT` and add steps to `_MIGRATIONS` or `_WEIGHT_MIGRATIONS`. Write the stored form
out in full there: a step that called today's classes would change whenever they do.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

FORMAT = 3
CHECKPOINT_KEY = "growzoo"
"""Where a checkpoint of one of our models keeps its format, its schema and the rest of the model's own state."""

_FIXED_SPELLING = {"magnitudes": True, "short_times": "h:mm", "zone": "UTC"}
"""How formats 1 and 2 read the cells of every column."""

State = dict[str, Any]
Step = Callable[[State], None]


def migrate(checkpoint: State, module: nn.Module | None = None) -> None:
    """Updates a checkpoint in place. Raises ValueError if a later release wrote it.

    Args:
        checkpoint: Its `state_dict` is left to `migrate_weights`, which our models call as they load it.
        module: The module that is to go on training from it, if any.
    """
    header = checkpoint.get(CHECKPOINT_KEY, {})
    if (stored := header.get("format", 1)) > FORMAT:
        raise NewerFormatError(
            f"This checkpoint has format {stored}, and this growzoo reads up to {FORMAT}. Upgrade growzoo."
        )
    for earlier, steps in _MIGRATIONS.items():
        for step in steps if stored <= earlier else ():
            step(checkpoint)
    header["format"] = FORMAT
    for snapshot in _snapshots(checkpoint):
        for path, part in () if module is None else module.named_modules():
            migrate_weights(part, snapshot["weights"], f"{path}." if path else "")


def migrate_weights(model: nn.Module, state_dict: State, prefix: str = "", *_: Any) -> None:
    """Updates in place the weights of `model`, whose keys start with `prefix`. It is a `load_state_dict` pre-hook."""
    ours = [each.__name__ for each in type(model).__mro__ if each.__module__.startswith("zoo.models.")]
    if not (steps := [step for name in ours for step in _WEIGHT_MIGRATIONS.get(name, ())]):
        return
    weights = {
        key.removeprefix(prefix): state_dict.pop(key) for key in [*state_dict] if key.startswith(prefix)
    }
    for step in steps if weights else ():
        step(weights)
    state_dict.update({prefix + key: value for key, value in weights.items()})


def migrate_data_state(state: State) -> None:
    """Updates in place a DataModule's state, or a schema. Both gave their rules for rows as a number, 1 by default."""
    if "rules" not in state:
        rules = {"copies": "exact", "history": "strictly", "whole_folds": False, "reads_layouts": False}
        if state.pop("row_rules", 1) == 1:
            rules |= {"copies": None, "history": None, "checks_labels": False, "derives_features": False}
        state["rules"] = rules | {"assumed_spelling": dict(_FIXED_SPELLING)}


class NewerFormatError(ValueError):
    """The checkpoint is sound, but a later release wrote it."""


# From format 1 to 2


def _fill_callback_states(checkpoint: State) -> None:
    for state in _resizer_states(checkpoint):
        _fill(state, has_looked=True, checked_step=None, peak_rate=None, first_sizes={})
    _fill(checkpoint.get("exact_resume", {}), thawed={})


def _fill_header_1(checkpoint: State) -> None:
    header = checkpoint.get(CHECKPOINT_KEY, {})
    _fill(header, plans_for_gpu=False)
    if schema := header.get("schema"):
        _fill(schema, intervals=None)
        for column in schema["encoder"]["columns"]:
            _fill(column, n_flags=None, held=False, parts=(), statistics=())
            _fill(column["spelling"], percent=None, first_year=1969, gaps=())


def _move_hard_leaves(checkpoint: State) -> None:
    """A soft tree kept its sparsity and its hard leaves in the header. Now they are its extra state."""
    if "hard_leaves" in (header := checkpoint.get(CHECKPOINT_KEY, {})):
        checksum, leaves = header.pop("hard_leaves") or (0, torch.zeros(0))
        values = [header.pop("sparse"), checksum, *leaves.flatten().tolist()]
        checkpoint["state_dict"]["_extra_state"] = torch.tensor(values, dtype=torch.float64)


def _add_tree_state(weights: State) -> None:
    """Bare weights say nothing of sparsity or hard leaves."""
    _fill(weights, _extra_state=torch.zeros(2, dtype=torch.float64))


def _name_blends(weights: State) -> None:
    """The kNN's blends were `calibration.values`. Before that it had none, and gave its plain vote."""
    _fill(weights, blends=weights.pop("calibration.values", torch.zeros(0)))


def _name_expected_counts(weights: State) -> None:
    """The omnivariate tree's were `calibration.values`. Where those are missing or empty, it used its plain counts."""
    stored = weights.pop("calibration.values", torch.zeros(0))
    if "leaf_counts" in weights:
        _fill(weights, expected_counts=stored if stored.numel() else weights["leaf_counts"].clone())


def _gather_bin_slopes(weights: State) -> None:
    """The forest stored a matrix (features, bins), with each bin's slope in the row of its feature."""
    if "bins.slope" in weights and weights["bins.slope"].ndim == 2:
        slope, source = weights["bins.slope"].max(0)
        weights |= {"bins.slope": slope, "bins.source": source.to(slope)}


def _add_plain_inputs(weights: State) -> None:
    """GAL and the mixture read the features as they were."""
    first = weights.get("hidden.weight", weights.get("experts.hidden_weight"))
    if first is not None and not any(key.startswith("inputs.") for key in weights):
        # Experts may have no hidden layer.
        n_features = first.shape[-1] or weights["experts.weight"].shape[-1]
        weights |= _input_layer(n_features, torch.arange(n_features))


# From format 2 to 3


def _fill_callback_states_2(checkpoint: State) -> None:
    for state in _resizer_states(checkpoint):
        _fill(state, twins={}, numbering={}, totals={}, summaries=[], losses=[0, 0.0, 0.0, 0.0])


def _fill_header_2(checkpoint: State) -> None:
    header = checkpoint.get(CHECKPOINT_KEY, {})
    _fill(header, design_effect=1.0, prior_factor=1.0)
    if schema := header.get("schema"):
        _fill(schema, profile=None, future=None)
        migrate_data_state(schema)
        for column in schema["encoder"]["columns"]:
            _fill(column, variants=(), n_embedded=0, is_time=False, yearly=False)
            for statistic in column["statistics"]:
                _fill(statistic, quantile=None)
            _fill(column["spelling"], **_FIXED_SPELLING)


def _restart_optimizer(checkpoint: State) -> None:
    """Our models have other optimizers now, so their state and their learning rates are dropped.

    The schedule keeps its position: a run that had finished, or was about to, must not start afresh. The optimizer
    of someone else's module is not ours to change, and keeps its state.
    """
    if CHECKPOINT_KEY not in checkpoint or "optimizer_states" not in checkpoint:
        return
    checkpoint["optimizer_states"] = []
    for schedule in checkpoint["lr_schedulers"]:
        for key in ("base_lrs", "_last_lr"):
            schedule.pop(key, None)
    for snapshot in _snapshots(checkpoint):
        snapshot["moments"] = [{} for _ in snapshot["moments"]]


def _input_layer(n_features: int, source: Tensor, **given: Tensor) -> State:
    """The state of `zoo.models.inputs.Inputs` in format 3. The kinds are 0 for a number, 1 a flag and 2 a ramp."""
    plain = {
        "low": -1e30,
        "high": 1e30,
        "centre": 0,
        "slope": 1,
        "scale": 1,
        "spread": 1,
        "kind": 0,
        "direction": 0,
    }
    entries: State = {"source": source, "group": source, **plain, **given}
    layer = {
        f"inputs.{name}": torch.zeros_like(source, dtype=torch.float32) + each
        for name, each in entries.items()
    }
    empty = {f"inputs.{name}": torch.zeros(0) for name in ("peaks", "codes.digits", "codes.sizes")}
    return (
        layer
        | empty
        | {"inputs.components": torch.zeros(0, n_features), "inputs.table": torch.zeros(1, 0, 8)}
    )


def _bypass_inputs(weights: State) -> None:
    """The soft tree had no input layer."""
    if "gate_weight" in weights:
        _fill(weights, **_input_layer(weights["gate_weight"].shape[1], torch.zeros(0)))


def _convert_scaled_inputs(weights: State) -> None:
    """The layer of GAL and the mixture lacked only the components and the spreads."""
    if "inputs.features" in weights:
        _fill(weights, **_input_layer(len(weights.pop("inputs.features")), weights["inputs.source"]))


def _convert_forest_bins(weights: State) -> None:
    """A ramp was clamp(x * slope + offset, 0, 1) - mean. `coarse` marked the flags and the ramps."""
    if "bins.slope" not in weights:
        return
    names = "source", "slope", "offset", "mean", "coarse"
    source, slope, offset, mean, coarse = (weights.pop(f"bins.{name}") for name in names)
    n_features, low = len(coarse) - len(slope), -offset / slope
    features = _input_layer(n_features, torch.arange(n_features).to(slope), kind=coarse[:n_features])
    bounds = {"low": low, "high": low + 1 / slope, "centre": low + mean / slope}
    ramps = _input_layer(n_features, source, slope=slope, kind=2 * coarse[n_features:], **bounds)
    weights |= {
        key: torch.cat([each, ramps[key]]) if each.numel() else each for key, each in features.items()
    }


def _convert_ensemble_inputs(weights: State) -> None:
    """An input was scale * clamp(x, low, high) + shift, and groups were those of the features."""
    if "inputs.contrasts" not in weights:
        return
    components, source, group, _ = (
        weights.pop(f"inputs.{name}") for name in ("contrasts", "source", "group", "derived")
    )
    low, high, slope, shift, spread, peaks = (
        weights.pop(f"inputs.{name}")[:, 0] for name in ("low", "high", "scale", "shift", "spread", "center")
    )
    kind = torch.where((high < 1e4) & (source < components.shape[1]), 2, slope > 1)
    terms = {"low": low, "high": high, "centre": -shift / slope, "slope": slope, "spread": spread}
    weights |= _input_layer(components.shape[1], source, kind=kind, group=group[source], **terms)
    weights |= {"inputs.components": components, "inputs.peaks": peaks}
    members, width, _ = weights["live.first"].shape
    weights |= {"live.table": torch.zeros(members, 0, 8), "live.reader": torch.zeros(members, width, 0)}


_MIGRATIONS: dict[int, list[Step]] = {
    1: [_fill_callback_states, _fill_header_1, _move_hard_leaves],
    2: [_fill_callback_states_2, _fill_header_2, _restart_optimizer],
}
"""For each earlier format, the steps that take a checkpoint to the next."""

_WEIGHT_MIGRATIONS: dict[str, list[Step]] = {
    "SoftDecisionTree": [_add_tree_state, _bypass_inputs],
    "SoftForest": [_gather_bin_slopes, _convert_forest_bins],
    "GALEnsemble": [_convert_ensemble_inputs],
    "GALNetwork": [_add_plain_inputs, _convert_scaled_inputs],
    "HierarchicalMixtureOfExperts": [_add_plain_inputs, _convert_scaled_inputs],
    "OmnivariateDecisionTree": [_name_expected_counts],
    "WeightedKNN": [_name_blends],
}
"""For each model and its subclasses, the steps that update its state dict, oldest first. All run on every load."""


def _fill(state: State, **defaults: Any) -> None:
    state.update(defaults | state)


def _resizer_states(checkpoint: State) -> list[State]:
    """The states of the callbacks that grow and prune."""
    return [state for state in checkpoint.get("callbacks", {}).values() if "checked_epoch" in state]


def _snapshots(checkpoint: State) -> list[State]:
    """The copies of the weights that those callbacks keep, to undo a change."""
    return [state["snapshot"] for state in _resizer_states(checkpoint) if state.get("snapshot")]
