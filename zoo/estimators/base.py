"""What all estimators share: they build a module and its callbacks from their parameters, and fit it."""

from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass, replace
from inspect import signature
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from zoo.callbacks.base import ArchitectureCallback
from zoo.callbacks.history import Change, in_order
from zoo.datamodules import ArrayDataModule, ClassWeight, Schema, TabularDataModule, Task
from zoo.estimators.encoding import accepting_any_table
from zoo.estimators.inputs import prediction_rows, seed_from, training_rows, training_targets
from zoo.fitting import MAX_EPOCHS, fit_quietly
from zoo.models.base import TabularModule
from zoo.models.training import GradientModule
from zoo.options import at_least

T = TypeVar("T")


@dataclass_transform(eq_default=False, kw_only_default=True)
def parameters(cls: type[T]) -> type[T]:
    """Makes a class's annotated attributes, and its bases', the arguments that scikit-learn looks for."""
    return dataclass(eq=False, repr=False, kw_only=True)(cls)


def default_of(cls: type, name: str) -> Any:
    """Reads a default where it stands: in the model, the callback or the DataModule that it belongs to."""
    return _defaults(cls)[name]


def _defaults(cls: type) -> dict[str, Any]:
    """A constructor's arguments, those that it passes on to its base included."""
    found = signature(cls.__init__).parameters.values()  # type: ignore[misc]
    own = {each.name: each.default for each in found if each.default is not each.empty}
    passes_on = any(each.kind is each.VAR_KEYWORD for each in found)
    return (_defaults(cls.__mro__[1]) if passes_on else {}) | own


def _needs_validation(callback: Callback) -> bool:
    if isinstance(callback, ArchitectureCallback):
        return callback.policy.needs_validation
    return isinstance(callback, EarlyStopping) and callback.monitor.startswith("val")


@parameters
class ZooEstimator(BaseEstimator, ABC):  # type: ignore[misc]
    """Takes arrays and frames as they are: unscaled, with text, categories, dates and missing cells.

    Args:
        max_epochs: The most epochs. A fit ends sooner once the model's size is settled.
        accelerator: Where to train, as Lightning names it. The fitted model is on the CPU.
        encoder_options: The columns to `ignore`, or to take as `categorical` or `numeric`: a list of names each.
        random_state: With a number s, the model is the one that `seed_everything(s)` and a Trainer give.

    Attributes:
        module_: The fitted LightningModule.
        history_: Each change of its architecture, in order.
    """

    max_epochs: int = MAX_EPOCHS
    accelerator: str = "cpu"
    encoder_options: dict[str, Any] | None = None
    random_state: int | np.random.RandomState | None = None

    _task: ClassVar[Task]
    _model: ClassVar[type[TabularModule]]

    @abstractmethod
    def _callbacks(self) -> list[Callback]: ...

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self.__dict__.pop("module_", None)  # a failed fit must not leave the last model with new column names
        rows, targets = training_rows(self, X), training_targets(y, classes=self._task == "classification")
        module, callbacks, seed = self._module(), self._callbacks(), seed_from(self.random_state)
        options = self._data_options(callbacks) | {"test_fraction": 0, "task": self._task, "seed": seed}
        data = ArrayDataModule(rows, targets, sample_weight, **options)
        data.source = replace(data.load(), encoder_options=self.encoder_options or {})
        fit_quietly(module, data, callbacks, seed=seed, **self._trainer_options())
        changes = [each.history for each in callbacks if isinstance(each, ArchitectureCallback)]
        self.history_: list[Change] = in_order(changes)
        self._keep(module, data.schema, targets)
        return self

    @property
    def size_(self) -> int:
        """The number of leaves, hidden units or stored rows."""
        return self.module_.size

    @property
    def size_unit(self) -> str:
        return self._module().size_unit

    def _module(self) -> TabularModule:
        return self._build(self._model)

    def _build(self, cls: type[T]) -> T:
        """An instance that takes those of this estimator's parameters that it knows by name."""
        return cls(**self._options_for(cls))

    def _options_for(self, cls: type) -> dict[str, Any]:
        known = _defaults(cls)
        # Grid searches hand out numpy scalars, which a checkpoint cannot hold.
        return {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params(deep=False).items()
            if name in known
        }

    def _data_options(self, callbacks: list[Callback]) -> dict[str, Any]:
        options = self._options_for(TabularDataModule)
        return options if any(map(_needs_validation, callbacks)) else options | {"val_fraction": 0}

    def _trainer_options(self) -> dict[str, Any]:
        return {
            "max_epochs": int(at_least("max_epochs", self.max_epochs, 1)),
            "accelerator": self.accelerator,
        }

    def _keep(self, module: TabularModule, schema: Schema, targets: NDArray[Any]) -> None:
        self.module_, self._encoder = module, schema.encoder
        # In float32, a row's outputs depend in their last digits on the rows that share its batch.
        self._float64_module = deepcopy(module).double() if isinstance(module, GradientModule) else module

    def _outputs(self, X: Any) -> Tensor:
        if not hasattr(self, "module_"):
            check_is_fitted(self)
        rows = prediction_rows(self, X)
        single = isinstance(rows, np.ndarray) and rows.dtype == np.float32
        with torch.inference_mode():
            module = self.module_ if single else self._float64_module
            return module.outputs_for_raw(rows, self._encoder)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "module_")

    def __sklearn_tags__(self) -> Tags:
        return accepting_any_table(super().__sklearn_tags__())


@parameters
class ZooClassifier(ClassifierMixin, ZooEstimator):  # type: ignore[misc]
    """Takes labels of any type, and gives them back as they were.

    Args:
        class_weight: "balanced", or a weight for each label.
    """

    class_weight: ClassWeight = None

    _task = "classification"

    def predict(self, X: Any) -> NDArray[Any]:
        best: NDArray[np.intp] = self._outputs(X).argmax(1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """(rows, classes), in the order of `classes_`."""
        return self._outputs(X).exp().numpy()

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        outputs = self._outputs(X)
        return outputs.masked_fill(outputs.exp() == 1, 0).numpy()  # as `predict_proba` rounds

    def _keep(self, module: TabularModule, schema: Schema, targets: NDArray[Any]) -> None:
        super()._keep(module, schema, targets)
        a_row_of_each = np.empty(schema.target.n_outputs, np.intp)
        a_row_of_each[schema.target.encode(targets).numpy()] = np.arange(len(targets))
        self.classes_: NDArray[Any] = targets[a_row_of_each]


@parameters
class ZooRegressor(RegressorMixin, ZooEstimator):  # type: ignore[misc]
    """Predicts one number a row, in the target's units."""

    _task = "regression"

    def predict(self, X: Any) -> NDArray[np.float64]:
        outputs = self._outputs(X)
        return self.module_.decode(outputs)
