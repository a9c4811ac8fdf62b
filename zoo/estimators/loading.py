"""A checkpoint as a fitted estimator."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo.checkpoints import ESTIMATOR_KEY, Checkpoint
from zoo.datamodules import as_labels
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor
from zoo.models.base import schema_of


def load(path: str | os.PathLike[str]) -> ZooEstimator:
    """The fitted estimator in a checkpoint, whether `save`, `zoo fit` or a Trainer wrote it.

    The file is read as data: nothing that it names is imported. Parameters that are objects, such as a policy of
    your own, are not in it, and come back as their defaults.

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
        kinds = _estimators_under(ZooClassifier if target.classes else ZooRegressor)
        estimator = next(each for each in kinds if getattr(each, "_model", None) is type(module))()
        options = checkpoint.model_options | checkpoint.contents.get(ESTIMATOR_KEY, {})
        estimator.set_params(**{name: options[name] for name in estimator.get_params() if name in options})
    estimator._recall(*checkpoint.findings)
    estimator.module_, estimator.history_ = module, checkpoint.history
    estimator.n_features_in_ = len(encoder.input_names)
    if encoder.named:
        estimator.feature_names_in_ = np.array(encoder.input_names, object)
    if isinstance(estimator, ZooClassifier):
        estimator.classes_ = as_labels(target.classes)
    return estimator


def _estimators_under(base: Any) -> Iterator[type[ZooEstimator]]:
    for child in base.__subclasses__():
        if child.__module__.startswith("zoo."):
            yield child
            yield from _estimators_under(child)
