"""Estimators for any of the zoo's modules under any callbacks."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from lightning.pytorch import Callback

from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor, default_of, parameters
from zoo.models.base import TabularModule


@parameters
class _ModuleEstimator(ZooEstimator):
    module: TabularModule
    callbacks: Sequence[Callback] = ()
    trainer_options: dict[str, Any] | None = None
    batch_size: int | None = default_of(TabularDataModule, "batch_size")
    val_fraction: float = default_of(TabularDataModule, "val_fraction")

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
    """Fits a copy of an untrained `module` under copies of `callbacks`. `trainer_options` go to the Trainer."""


@parameters
class ModuleRegressor(ZooRegressor, _ModuleEstimator):
    """Fits a copy of an untrained `module` under copies of `callbacks`. `trainer_options` go to the Trainer."""
