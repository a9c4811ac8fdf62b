"""An estimator for each model. A parameter goes to the model, callback or DataModule that has one of that name."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from sklearn.utils.validation import check_is_fitted

from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.policies import GrowthPolicyName, Policy
from zoo.callbacks.protocols import GrowthInit
from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor, default_of, option, parameters
from zoo.models.ensemble import GALEnsemble
from zoo.models.forest import SoftForest
from zoo.models.gal import GALNetwork
from zoo.models.knn import WeightedKNN
from zoo.models.mixture import HierarchicalMixtureOfExperts
from zoo.models.mixture.hard_router import HardRouter
from zoo.models.monotone import Constraints
from zoo.models.omnivariate import OmnivariateDecisionTree
from zoo.models.omnivariate.node_selection import Rule
from zoo.models.omnivariate.splitters import Kind
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.hard_tree import HardTree
from zoo.models.training import GradientModule


@parameters
class GrowingEstimator(ZooEstimator):
    """The parameters of the models that learn by gradient descent while they grow."""

    grow: bool = option(True, "Whether the model grows. With `prune` False too, it keeps its starting size.")
    prune: bool = option(True, "Whether `Pruning` removes the parts that are not worth their price.")
    growth_policy: GrowthPolicyName | Policy = default_of(TreeDeepening, "growth_policy")
    price: float = default_of(TreeDeepening, "price")
    optimizer: Literal["adam", "sgd"] | None = default_of(GradientModule, "optimizer")
    lr: float | None = default_of(GradientModule, "lr")
    schedule: Literal["rounds", "constant"] = default_of(GradientModule, "schedule")
    regularization: float = default_of(GradientModule, "regularization")
    plan_for: Literal["cpu", "gpu"] | None = default_of(GradientModule, "plan_for")
    batch_size: int | None = default_of(TabularDataModule, "batch_size")


@parameters
class DeepeningEstimator(GrowingEstimator):
    """The parameters of the models that grow as trees."""

    mode: Literal["level", "leaf"] = default_of(TreeDeepening, "mode")
    max_depth: int = default_of(TreeDeepening, "max_depth")
    max_leaves: int | None = default_of(TreeDeepening, "max_leaves")
    jitter: float = default_of(TreeDeepening, "jitter")

    _growth = TreeDeepening


@parameters
class _SoftTree(DeepeningEstimator):
    depth: int = default_of(SoftDecisionTree, "depth")
    balance: float = default_of(SoftDecisionTree, "balance")
    max_features: int | None = default_of(Pruning, "max_features")

    _model = SoftDecisionTree

    def to_hard_tree(self, X: Any = None) -> HardTree:
        """A numpy tree that follows one path, with its `agreement` with this model on the rows `X`."""
        check_is_fitted(self)
        return cast(SoftDecisionTree, self.module_).to_hard_tree(X)


@parameters
class SoftTreeClassifier(ZooClassifier, _SoftTree):
    """Classifies with a `SoftDecisionTree` under `TreeDeepening` and `Pruning`."""


@parameters
class SoftTreeRegressor(ZooRegressor, _SoftTree):
    """Predicts a number with a `SoftDecisionTree` under `TreeDeepening` and `Pruning`."""


@parameters
class _GAL(GrowingEstimator):
    initial_hidden: int = default_of(GALNetwork, "initial_hidden")
    activation: str = default_of(GALNetwork, "activation")
    bins: int | None = default_of(GALNetwork, "bins")
    monotonic_cst: Constraints | None = default_of(GALNetwork, "monotonic_cst")
    growth_init: GrowthInit = default_of(UnitInsertion, "growth_init")
    max_hidden: int | None = default_of(UnitInsertion, "max_hidden")
    price: float = default_of(UnitInsertion, "price")
    growth_policy: GrowthPolicyName | Policy = default_of(UnitInsertion, "growth_policy")

    _model = GALNetwork
    _growth = UnitInsertion


@parameters
class GALClassifier(ZooClassifier, _GAL):
    """Classifies with a `GALNetwork` under `UnitInsertion` and `Pruning`."""


@parameters
class GALRegressor(ZooRegressor, _GAL):
    """Predicts a number with a `GALNetwork` under `UnitInsertion` and `Pruning`."""


@parameters
class _GALEnsemble(ZooEstimator):
    n_members: int | None = default_of(GALEnsemble, "n_members")
    n_layers: int = default_of(GALEnsemble, "n_layers")
    initial_hidden: int = default_of(GALEnsemble, "initial_hidden")
    lr: float | None = default_of(GALEnsemble, "lr")
    regularization: float = default_of(GALEnsemble, "regularization")
    monotonic_cst: Constraints | None = default_of(GALEnsemble, "monotonic_cst")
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
    _growth = UnitInsertion

    @property
    def cv_scores_(self) -> dict[str, float]:
        """The scores of the training rows, each predicted by the one member that left it out."""
        check_is_fitted(self)
        return cast(GALEnsemble, self.module_).cv_scores


@parameters
class GALEnsembleClassifier(ZooClassifier, _GALEnsemble):
    """Classifies with a `GALEnsemble` under `UnitInsertion` and `Pruning`. It also has `cv_scores_`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> model = GALEnsembleClassifier(max_epochs=2, random_state=0).fit(*load_iris(return_X_y=True))
        >>> model.cv_scores_["accuracy"] > 0.85
        True
    """


@parameters
class GALEnsembleRegressor(ZooRegressor, _GALEnsemble):
    """Predicts a number with a `GALEnsemble` under `UnitInsertion` and `Pruning`. It also has `cv_scores_`.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> model = GALEnsembleRegressor(max_epochs=2, random_state=0).fit(*load_diabetes(return_X_y=True))
        >>> model.cv_scores_["r2"] > 0.4
        True
    """


@parameters
class _Mixture(DeepeningEstimator):
    depth: int = default_of(HierarchicalMixtureOfExperts, "depth")
    expert_hidden: int = default_of(HierarchicalMixtureOfExperts, "expert_hidden")
    gate_hidden: int = default_of(HierarchicalMixtureOfExperts, "gate_hidden")
    dropout: float = default_of(HierarchicalMixtureOfExperts, "dropout")
    bins: int | None = default_of(HierarchicalMixtureOfExperts, "bins")

    _model = HierarchicalMixtureOfExperts

    def to_hard_router(self, X: Any = None) -> HardRouter:
        """A copy that asks one expert a row, with its `agreement` with this model on the rows `X`."""
        check_is_fitted(self)
        return cast(HierarchicalMixtureOfExperts, self.module_).to_hard_router(X)


@parameters
class MixtureOfExpertsClassifier(ZooClassifier, _Mixture):
    """Classifies with a `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`."""


@parameters
class MixtureOfExpertsRegressor(ZooRegressor, _Mixture):
    """Predicts a number with a `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`."""


@parameters
class _SoftForest(DeepeningEstimator):
    n_trees: int = default_of(SoftForest, "n_trees")
    depth: int = default_of(SoftForest, "depth")
    bins: int | None = default_of(SoftForest, "bins")
    dropout: float | None = default_of(SoftForest, "dropout")

    _model = SoftForest


@parameters
class SoftForestClassifier(ZooClassifier, _SoftForest):
    """Classifies with a `SoftForest` under `TreeDeepening` and `Pruning`."""


@parameters
class SoftForestRegressor(ZooRegressor, _SoftForest):
    """Predicts a number with a `SoftForest` under `TreeDeepening` and `Pruning`."""


@parameters
class OmnivariateTreeClassifier(ZooClassifier):
    """Classifies with an `OmnivariateDecisionTree` under `TreeDeepening`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = OmnivariateTreeClassifier(kinds=["linear"], random_state=0).fit(X, y)
        >>> set(model.module_.split_kinds)
        {'linear'}
    """

    kinds: Sequence[Kind] = default_of(OmnivariateDecisionTree, "kinds")
    selection: Rule = default_of(OmnivariateDecisionTree, "selection")
    min_rows: int = default_of(OmnivariateDecisionTree, "min_rows")
    max_depth: int = default_of(TreeDeepening, "max_depth")
    growth_policy: GrowthPolicyName | Policy = default_of(TreeDeepening, "growth_policy")
    price: float = default_of(TreeDeepening, "price")
    prune: bool = option(False, "Whether `Pruning` merges sibling leaves that gain too little.")

    _model = OmnivariateDecisionTree
    _growth = TreeDeepening


@parameters
class WeightedKNNClassifier(ZooClassifier):
    """Classifies with a `WeightedKNN`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = WeightedKNNClassifier(condense=True, random_state=0).fit(X, y)
        >>> model.size_ < len(X), model.score(X, y)
        (True, 1.0)
    """

    k: int = default_of(WeightedKNN, "k")
    power: float = default_of(WeightedKNN, "power")
    metric: str = default_of(WeightedKNN, "metric")
    condense: bool = default_of(WeightedKNN, "condense")
    n_stores: int = default_of(WeightedKNN, "n_stores")
    calibrate: bool = default_of(WeightedKNN, "calibrate")
    prune: bool = option(False, "Whether `Pruning` drops the stored rows that are not needed.")

    _model = WeightedKNN
