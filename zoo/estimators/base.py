"""What all estimators share: they build a module and its callbacks from their parameters, and fit it."""

import os
from dataclasses import dataclass, field, fields, replace
from datetime import timedelta
from functools import cache
from inspect import cleandoc, signature
from textwrap import fill
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

import docstring_parser
import numpy as np
import torch
from lightning.pytorch import Callback
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, check_random_state
from torch import Tensor

from zoo.callbacks import ArchitectureCallback, Pruning
from zoo.callbacks.options import at_least
from zoo.callbacks.records.history import in_order
from zoo.callbacks.scheduling.deadline import Deadline
from zoo.checkpoints.writing import save_model
from zoo.datamodules import (
    ArrayDataModule,
    ClassWeight,
    Source,
    TabularDataModule,
    Task,
    checked_weights,
    distinct,
    positions,
    sample_weights,
)
from zoo.decisions import Decisions
from zoo.decisions.thresholds import ThresholdRule
from zoo.estimators.encoding import training_targets
from zoo.estimators.readable import Readable
from zoo.fitting import MAX_EPOCHS, fit_quietly, watches_validation
from zoo.models.base import TabularModule, schema_of
from zoo.models.objectives.losses import LossName
from zoo.models.scoring.importances import sampled_positions
from zoo.models.scoring.metrics import METRICS, Predictions
from zoo.models.scoring.scoreboard import own_weights
from zoo.models.training import GradientModule
from zoo.output import printable

T = TypeVar("T")

_ATTRIBUTES = """Attributes:
    module_: The fitted LightningModule, which makes every prediction.
    history_: Each change of its architecture, in order.
    size_: Its number of `size_unit`.
    feature_importances_: One for each input column, adding up to 1.
    data_summary_: What was made of the rows and of each column, as text."""

_EXAMPLE = """
    >>> from sklearn.datasets import load_{table}
    >>> X, y = load_{table}(return_X_y=True)
    >>> {name}(max_epochs=3, random_state=0).fit(X, y).score(X, y) > {least}
    True"""


@dataclass_transform(eq_default=False, kw_only_default=True)
def parameters(cls: type[T]) -> type[T]:
    """Turns a class's annotated attributes, and its bases', into the arguments that scikit-learn looks for.

    It also completes the class's docstring: with each argument and the text of its `option`, with the fitted
    attributes, and with a plain example where the class has none of its own.
    """
    summary, _, example = cleandoc(cls.__doc__ or "").partition("Example:")
    if not example and cls.__name__.endswith(("Classifier", "Regressor")) and hasattr(cls, "_model"):
        table, least = ("iris", 0.9) if issubclass(cls, ClassifierMixin) else ("diabetes", 0.4)
        example = _EXAMPLE.format(name=cls.__name__, table=table, least=least)
    made: Any = dataclass(eq=False, repr=False, kw_only=True)(cls)
    entries = sorted(f"    {each.name}: {each.metadata.get('text', '')}" for each in fields(made))
    arguments = "\n".join(["Args:", *(fill(entry, 100, subsequent_indent=" " * 8) for entry in entries)])
    made.__doc__ = "\n\n".join([summary.strip(), arguments, _ATTRIBUTES, example and f"Example:{example}"])
    return cls


def option(default: Any, text: str) -> Any:
    """A parameter that is the estimator's own."""
    return field(default=default, metadata={"text": text})


def default_of(cls: type, name: str, text: str = "") -> Any:
    """A parameter that is passed on to `cls`. It takes its default from there and, unless given, its `text` too."""
    return option(_defaults(cls)[name], text or documented_parameters(cls).get(name, ""))


@cache
def documented_parameters(cls: type) -> dict[str, str]:
    """What the docstrings of a class and of its bases say of each name."""
    ours = (base for base in reversed(cls.__mro__) if base.__module__.startswith("zoo."))
    pages = (docstring_parser.google.parse(base.__doc__ or "") for base in ours)
    return {
        name: " ".join((entry.description or "").split())
        for page in pages
        for entry in page.params
        for name in entry.arg_name.split(", ")
    }


@cache
def _defaults(cls: type) -> dict[str, Any]:
    """A constructor's arguments, with their defaults, including those that it passes on to its base."""
    found = signature(cls.__init__).parameters.values()  # type: ignore[misc]
    own = {each.name: each.default for each in found if each.default is not each.empty}
    passes_on = any(each.kind is each.VAR_KEYWORD for each in found)
    return (_defaults(cls.__mro__[1]) if passes_on else {}) | own


@parameters
class ZooEstimator(Readable):
    """Takes arrays and frames as they are: unscaled, with text, categories, dates and missing cells."""

    random_state: int | np.random.RandomState | None = option(
        None, "With a number s, the model is the one that `seed_everything(s)` and a Trainer give."
    )
    encoder_options: dict[str, Any] | None = option(
        None,
        "The columns to `ignore`, or to take as `categorical`, `numeric` or `text`: a list of names each.",
    )
    time: str | None = option(
        None, "A column of dates or numbers. Rows held out inside the fit are then parted by time."
    )
    season: Literal["year"] | None = default_of(TabularDataModule, "season")
    group: str | None = default_of(TabularDataModule, "group")
    derive_features: bool = default_of(TabularDataModule, "derive_features")
    val_fraction: float = default_of(
        TabularDataModule,
        "val_fraction",
        "The share of rows held out, if a callback, a threshold or intervals need any. Else all rows train.",
    )
    accelerator: str = option("cpu", "Where to train, as Lightning names it. The fitted model is on the CPU.")
    max_epochs: int = option(
        MAX_EPOCHS, "The most epochs. A fit ends sooner once the model's size is settled."
    )
    max_time: float | None = option(
        None, "The most seconds for a fit, set-up included. It is planned so as to end, finished, by then."
    )
    verbose: bool = option(False, "Print the data summary, then the size and the loss as the epochs pass.")

    _fitted_attribute = "module_"
    _task: ClassVar[Task]
    _model: ClassVar[type[TabularModule]]
    _growth: ClassVar[type[Callback] | None] = None

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
    ) -> Self:
        """Fits on a frame or an array.

        Args:
            X, y, sample_weight: The rows, and a label and perhaps a weight for each.
            groups: A value for each row. No fold or validation split inside the fit parts rows that share one.
            X_val, y_val: Validation rows, in place of `val_fraction`. Their loss is in `module_.curve`, and the
                validation policy, `EarlyStopping`, a threshold and intervals go by them.
            sample_weight_val: The weights of those rows. By default they count alike.
        """
        if (X_val is None) != (y_val is None):
            raise ValueError("Give both X_val and y_val, or neither.")
        if X_val is None and sample_weight_val is not None:
            raise ValueError("sample_weight_val needs the rows that it weighs: give X_val and y_val.")
        clock = [] if self.max_time is None else [Deadline()]
        rows, targets = self._training_rows(X), training_targets(y, classes=self._task == "classification")
        module, callbacks, seed = self._module(), self._callbacks(), _seed_from(self.random_state)
        decisions = self._build(Decisions)
        options = self._options_for(TabularDataModule)
        options.update(test_fraction=0, task=self._task, seed=seed)
        if not (decisions.needs_validation(module) or any(map(watches_validation, callbacks))):
            options["val_fraction"] = 0
        # A pandas Series is passed on as it is, to give the target its name.
        labels = y if len(getattr(y, "shape", ())) == 1 else targets
        validation = None if X_val is None else (X_val, y_val)
        data = ArrayDataModule(rows, labels, sample_weight, groups=groups, validation=validation, **options)
        data.source = replace(data.load(), encoder_options=self.encoder_options or {})
        if sample_weight_val is not None:
            data.source = _with_validation_weights(data.source, sample_weight_val)
        module.plan_data(data)
        decisions.check(module, data)
        if self.verbose:
            print(*map(printable, data.summary()), sep="\n", flush=True)
        fit_quietly(
            module, data, [*callbacks, *clock], seed=seed, verbose=self.verbose, **self._trainer_options()
        )
        decisions.apply(module, data)
        changes = [each.history for each in callbacks if isinstance(each, ArchitectureCallback)]
        self.history_ = in_order(changes)
        self.data_summary_ = "\n".join(map(printable, data.summary()))
        x = data.train_rows.x
        self._importances = x[sampled_positions(data.schema.encoder, len(x), own_weights(data, "train"))]
        self._keep(module, targets if y_val is None else data.source.labels)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the checkpoint that `zoo.estimators.load` and the `zoo` command read, whole or not at all."""
        check_is_fitted(self)
        findings = {"importances": self.feature_importances_.tolist(), "data_summary": self.data_summary_}
        save_model(self.module_, path, self.history_, self._plain_parameters(), findings)

    @property
    def size_(self) -> int:
        """The number of leaves, hidden units or stored rows."""
        return self.module_.size

    @property
    def size_unit(self) -> str:
        return self._module().size_unit

    def _module(self) -> TabularModule:
        return self._build(self._model)

    def _callbacks(self) -> list[Callback]:
        wanted = {self._growth: getattr(self, "grow", True), Pruning: getattr(self, "prune", False)}
        return [self._build(cls) for cls, used in wanted.items() if cls and used]

    def _build(self, cls: type[T]) -> T:
        """An instance that takes those of this estimator's parameters that it knows by name."""
        return cls(**self._options_for(cls))

    def _options_for(self, cls: type) -> dict[str, Any]:
        known = _defaults(cls)
        return {name: value for name, value in self._plain_parameters().items() if name in known}

    def _plain_parameters(self) -> dict[str, Any]:
        """With Python numbers for the numpy scalars that grid searches give, which a checkpoint cannot hold."""
        given = self.get_params(deep=False)
        return {
            name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()
        }

    def _trainer_options(self) -> dict[str, Any]:
        max_epochs, max_time = int(at_least("max_epochs", self.max_epochs, 1)), None
        if self.max_time is not None:
            max_time = timedelta(seconds=at_least("max_time", float(self.max_time), 0))
        return {"max_epochs": max_epochs, "max_time": max_time, "accelerator": self.accelerator}

    def _keep(self, module: TabularModule, targets: NDArray[Any]) -> None:
        """The last step of a fit, after which the estimator counts as fitted."""
        self.module_ = module

    def _outputs(self, X: Any) -> Tensor:
        rows = self._prediction_rows(X)
        with torch.inference_mode():
            outputs = self.module_.outputs_for_raw(rows, schema_of(self.module_).encoder)
            if self._task == "regression" or (isinstance(rows, np.ndarray) and rows.dtype == np.float32):
                return outputs
            return outputs.double().log_softmax(1)  # so that they add up to 1 in float64 too


@parameters
class ZooClassifier(ClassifierMixin, ZooEstimator):  # type: ignore[misc]
    """Takes labels of any type, and gives them back as they were."""

    class_weight: ClassWeight = default_of(TabularDataModule, "class_weight")
    threshold: float | str | None = default_of(ThresholdRule, "threshold")
    costs: dict[Any, float] | None = default_of(ThresholdRule, "costs")
    positive: Any = default_of(ThresholdRule, "positive")

    _task = "classification"

    @property
    def threshold_(self) -> float | None:
        """The probability from which `positive_` is predicted. With None, the likeliest class is."""
        return schema_of(self.module_).target.threshold

    @property
    def positive_(self) -> Any:
        """The label that the threshold looks for, or None."""
        at = schema_of(self.module_).target.positive
        return None if at is None else self.classes_[at]

    def predict(self, X: Any) -> NDArray[Any]:
        probabilities = self._outputs(X).exp()
        best: NDArray[np.intp] = schema_of(self.module_).target.choose(probabilities).numpy()
        return self.classes_[best]

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """(rows, classes), in the order of `classes_`."""
        return self._outputs(X).exp().numpy()

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        outputs = self._outputs(X)
        return outputs.masked_fill(outputs.exp() == 1, 0).numpy()  # to agree with `predict_proba`

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, for any labels that `fit` takes. A row of a class that it never saw counts as wrong."""
        probabilities, target = self._outputs(X).exp(), schema_of(self.module_).target
        predicted = target.choose(probabilities).numpy()
        labels, numbers = distinct(training_targets(y, classes=True))
        check_consistent_length(numbers, predicted)
        weight = sample_weights(sample_weight, len(numbers))
        truth = np.array(positions(labels, target.classes or []))[numbers]
        return METRICS["accuracy"](Predictions(truth, predicted, weight))

    def _keep(self, module: TabularModule, targets: NDArray[Any]) -> None:
        super()._keep(module, targets)
        # Taken from the user's own labels, since the schema holds them as plain Python values.
        a_row_of_each = np.empty(module.n_outputs, np.intp)
        a_row_of_each[schema_of(module).target.encode(targets).numpy()] = np.arange(len(targets))
        self.classes_: NDArray[Any] = targets[a_row_of_each]


@parameters
class ZooRegressor(RegressorMixin, ZooEstimator):  # type: ignore[misc]
    """Predicts one number a row, in the target's units."""

    intervals: bool = option(
        False,
        "Prepare `predict_interval`, on `val_fraction` of the rows, or out of fold where the model has folds. "
        "Giving `fit` a validation set does so too.",
    )
    loss: LossName = default_of(GradientModule, "loss")
    quantile: float | None = default_of(GradientModule, "quantile")
    tweedie_power: float | None = default_of(GradientModule, "tweedie_power")

    _task = "regression"

    def predict(self, X: Any) -> NDArray[np.float64]:
        outputs = self._outputs(X)
        return self.module_.decode(outputs)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> NDArray[np.float64]:
        """Lower and upper ends (rows, 2), between which the share `coverage` of true values is expected."""
        check_is_fitted(self)
        schema_of(self.module_).require_intervals("Fit with intervals=True, or give fit X_val and y_val.")
        return self.module_.predict_interval(self._prediction_rows(X), coverage)


def _with_validation_weights(source: Source, given: Any) -> Source:
    rows = source.given["val"]
    weights = np.ones(len(source.labels)) if source.weights is None else source.weights.copy()
    weights[rows] = checked_weights(given, len(rows), "sample_weight_val")
    return replace(source, weights=weights)


def _seed_from(random_state: Any) -> int:
    """None draws a fresh seed without touching numpy's global generator."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**32))
    if isinstance(random_state, int | np.integer) and 0 <= random_state < 2**32:
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31))
