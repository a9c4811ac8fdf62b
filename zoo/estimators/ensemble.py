"""The growing ensemble as estimators."""

from typing import Literal, cast

from lightning.pytorch import Callback
from sklearn.utils.validation import check_is_fitted

from zoo.callbacks import Pruning, UnitInsertion
from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor, default_of, option, parameters
from zoo.models.ensemble import GALEnsemble


@parameters
class _GALEnsemble(ZooEstimator):
    n_members: int | None = default_of(GALEnsemble, "n_members")
    n_layers: int = default_of(GALEnsemble, "n_layers")
    initial_hidden: int = default_of(GALEnsemble, "initial_hidden")
    lr: float | None = default_of(GALEnsemble, "lr")
    regularization: float = default_of(GALEnsemble, "regularization")
    grow: bool = option(True, "Whether the networks grow. If not, they train for three rounds.")
    prune: bool = option(
        True, "Whether `Pruning` removes the units and inputs that are not worth their price."
    )
    max_hidden: int = default_of(UnitInsertion, "max_hidden", "The most units in each layer of each member.")
    price: float = default_of(
        UnitInsertion, "price", "The nats of out-of-fold loss that a round must remove. Higher gives smaller."
    )
    plan_for: Literal["cpu", "gpu"] | None = default_of(GALEnsemble, "plan_for")
    batch_size: int | None = default_of(TabularDataModule, "batch_size")

    _model = GALEnsemble

    @property
    def cv_scores_(self) -> dict[str, float]:
        """The scores of the training rows, each predicted by the one member that left it out."""
        check_is_fitted(self)
        return cast(GALEnsemble, self.module_).cv_scores

    def _callbacks(self) -> list[Callback]:
        wanted: dict[type[Callback], bool] = {UnitInsertion: self.grow, Pruning: self.prune}
        return [self._build(cls) for cls, used in wanted.items() if used]


@parameters
class GALEnsembleClassifier(ZooClassifier, _GALEnsemble):
    """Classifies with a `GALEnsemble` under `UnitInsertion` and `Pruning`.

    `cv_scores_` has its cross-validated scores.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> model = GALEnsembleClassifier(max_epochs=2, random_state=0).fit(*load_iris(return_X_y=True))
        >>> model.cv_scores_["accuracy"] > 0.85
        True
    """


@parameters
class GALEnsembleRegressor(ZooRegressor, _GALEnsemble):
    """Predicts a number with a `GALEnsemble` under `UnitInsertion` and `Pruning`.

    `cv_scores_` has its cross-validated scores.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> model = GALEnsembleRegressor(max_epochs=2, random_state=0).fit(*load_diabetes(return_X_y=True))
        >>> model.cv_scores_["r2"] > 0.4
        True
    """
