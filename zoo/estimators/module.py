"""Estimators for any of the zoo's modules under any callbacks."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import MISSING
from typing import Any

from lightning.pytorch import Callback

from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor, default_of, option, parameters
from zoo.models.base import TabularModule


@parameters
class _ModuleEstimator(ZooEstimator):
    module: TabularModule = option(MISSING, "An untrained model, of which a copy is fitted.")
    callbacks: Sequence[Callback] = option((), "The Trainer's callbacks, of which copies are used.")
    trainer_options: dict[str, Any] | None = option(None, "Further arguments of the Trainer.")
    batch_size: int | None = default_of(TabularDataModule, "batch_size")

    def _module(self) -> TabularModule:
        if not isinstance(self.module, TabularModule):
            raise ValueError(f"module must be a TabularModule, not a {type(self.module).__name__}.")
        return deepcopy(self.module).train()

    def _callbacks(self) -> list[Callback]:
        return deepcopy([*self.callbacks])

    def _trainer_options(self) -> dict[str, Any]:
        return super()._trainer_options() | (self.trainer_options or {})


@parameters
class ModuleClassifier(ZooClassifier, _ModuleEstimator):
    """Classifies with any of the zoo's models, under callbacks and Trainer options of your choice.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> from zoo import GALNetwork
        >>> X, y = load_iris(return_X_y=True)
        >>> model = ModuleClassifier(module=GALNetwork(initial_hidden=5), max_epochs=2, random_state=0)
        >>> model.fit(X, y).size_
        5
    """


@parameters
class ModuleRegressor(ZooRegressor, _ModuleEstimator):
    """Predicts a number with any of the zoo's models, under callbacks and Trainer options of your choice.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> from zoo import GALNetwork
        >>> X, y = load_diabetes(return_X_y=True)
        >>> model = ModuleRegressor(module=GALNetwork(initial_hidden=5), max_epochs=2, random_state=0)
        >>> model.fit(X, y).size_
        5
    """
