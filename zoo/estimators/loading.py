"""A checkpoint as a fitted estimator."""

import os
from typing import Any

import numpy as np

from zoo.callbacks import Policy, policies
from zoo.checkpoints.reading import ESTIMATOR_KEY, Checkpoint, class_name, configured_callbacks
from zoo.datamodules import Schema, as_labels
from zoo.datamodules.names import resolve_columns
from zoo.decisions.steps import THRESHOLD_OPTIONS
from zoo.estimators import models
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor
from zoo.models.base import schema_of
from zoo.output import printable_lines


def load(path: str | os.PathLike[str]) -> ZooEstimator:
    """The fitted estimator in a checkpoint, whether `save`, `zoo fit` or a Trainer wrote it.

    Its parameters are those that the model was trained with, so `clone` trains the same again. The file is read as
    data: nothing that it names is imported. So objects, such as a policy of your own, come back as their defaults.

    Example:
        >>> from tempfile import TemporaryDirectory
        >>> from zoo.estimators import WeightedKNNClassifier
        >>> with TemporaryDirectory() as folder:
        ...     WeightedKNNClassifier(k=1).fit([[0.0], [1.0]], ["no", "yes"]).save(f"{folder}/model.ckpt")
        ...     model = load(f"{folder}/model.ckpt")
        >>> model.k, model.predict([[0.9]]).tolist()
        (1, ['yes'])
    """
    checkpoint = Checkpoint(path)
    module = checkpoint.model
    encoder, target = (schema := schema_of(module)).encoder, schema.target
    with checkpoint.blamed():
        task = ZooClassifier if target.classes else ZooRegressor
        kinds = (each for each in vars(models).values() if getattr(each, "_model", None) is type(module))
        estimator: ZooEstimator = next(each for each in kinds if issubclass(each, task))()
        saved = checkpoint.contents.get(ESTIMATOR_KEY)
        options = checkpoint.model_options | (saved or _trained_with(checkpoint, schema))
        estimator.set_params(**{name: options[name] for name in estimator.get_params() if name in options})
    importances, summary = checkpoint.findings
    estimator._importances, estimator.data_summary_ = importances or None, printable_lines(summary)
    estimator.module_, estimator.history_ = module, checkpoint.history
    estimator.n_features_in_ = len(encoder.input_names)
    if encoder.named:
        estimator.feature_names_in_ = np.array(encoder.input_names, object)
    if isinstance(estimator, ZooClassifier):
        estimator.classes_ = as_labels(target.classes)
    return estimator


def _trained_with(checkpoint: Checkpoint, schema: Schema) -> dict[str, Any]:
    """The settings of a run of `zoo fit` or of a Trainer, under the names of the estimators' parameters."""
    run, data = checkpoint.run_config, checkpoint.data_options
    options = data | _callback_options(checkpoint) | checkpoint.model_options
    options["random_state"] = run.get("seed_everything", data.get("seed"))
    options["encoder_options"] = _encoder_options(data, schema) or None
    options["intervals"] = schema.intervals is not None
    if (max_epochs := run.get("trainer", {}).get("max_epochs") or 0) > 0:
        options["max_epochs"] = max_epochs
    # A rule such as "f1" is known only to a run's config. The schema has the threshold that came of it.
    rule = {name: run[name] for name in THRESHOLD_OPTIONS if run.get(name) is not None}
    return options | (rule or schema.target.threshold_record())


def _callback_options(checkpoint: Checkpoint) -> dict[str, Any]:
    """An estimator gives one `price` to both its callbacks. Where the run's differ, that of growth stands."""
    used = {key.partition("[")[0]: state.get("options", {}) for key, state in checkpoint.resizers.items()}
    for each in configured_callbacks(checkpoint.run_config):
        used[class_name(each)] = each.get("init_args") or {}
    growth = used.get("TreeDeepening", used.get("UnitInsertion"))
    options: dict[str, Any] = used.get("Pruning", {}) | (growth or {})
    if isinstance(policy := options.pop("growth_policy", None), dict):
        policy = _our_policy(policy)
    options |= {"grow": growth is not None, "prune": "Pruning" in used}
    return options | ({"growth_policy": policy} if policy else {})


def _our_policy(spec: dict[str, Any]) -> Policy | None:
    """The policy that a config describes, unless it is not one of ours."""
    package, _, name = spec["class_path"].rpartition(".")
    if not (package.startswith("zoo.callbacks") and name in policies.__all__):
        return None
    policy: Policy = getattr(policies, name)(**spec.get("init_args") or {})
    return policy


def _encoder_options(data: dict[str, Any], schema: Schema) -> dict[str, list[str]]:
    """By name, since a position in the training file also counted its target."""
    columns, inputs = schema.layout.get("columns", ()), schema.encoder.input_names
    return {
        role: [name for name in resolve_columns(data[role], [*columns], "The run") if name in inputs]
        for role in ("ignore", "categorical", "numeric", "text")
        if data.get(role)
    }
