"""An estimator for each model. Each parameter goes to the model, callback or DataModule that has one of its name."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, cast

from lightning.pytorch import Callback
from sklearn.utils.validation import check_is_fitted

from zoo.callbacks import Pruning, TreeDeepening, UnitInsertion
from zoo.callbacks.policies import GrowthPolicyName, Policy
from zoo.callbacks.protocols import GrowthInit
from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooClassifier, ZooEstimator, ZooRegressor, default_of, option, parameters
from zoo.models.forest import SoftForest
from zoo.models.gal import GALNetwork
from zoo.models.knn import WeightedKNN
from zoo.models.mixture import HierarchicalMixtureOfExperts
from zoo.models.mixture.hard_router import HardRouter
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

    _growth: ClassVar[type[Callback]]

    def _callbacks(self) -> list[Callback]:
        return [self._build(cls) for cls, used in ((self._growth, self.grow), (Pruning, self.prune)) if used]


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
    """Classifies with a `SoftDecisionTree` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = SoftTreeClassifier(max_epochs=5, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.9
        True
    """


@parameters
class SoftTreeRegressor(ZooRegressor, _SoftTree):
    """Predicts a number with a `SoftDecisionTree` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> model = SoftTreeRegressor(max_epochs=5, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.4
        True
    """


@parameters
class _GAL(GrowingEstimator):
    initial_hidden: int = default_of(GALNetwork, "initial_hidden")
    activation: str = default_of(GALNetwork, "activation")
    bins: int | None = default_of(GALNetwork, "bins")
    growth_init: GrowthInit = default_of(UnitInsertion, "growth_init")
    max_hidden: int | None = default_of(UnitInsertion, "max_hidden")
    price: float = default_of(UnitInsertion, "price")
    growth_policy: GrowthPolicyName | Policy = default_of(UnitInsertion, "growth_policy")

    _model = GALNetwork
    _growth = UnitInsertion


@parameters
class GALClassifier(ZooClassifier, _GAL):
    """Classifies with a `GALNetwork` under `UnitInsertion` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = GALClassifier(random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.9
        True
    """


@parameters
class GALRegressor(ZooRegressor, _GAL):
    """Predicts a number with a `GALNetwork` under `UnitInsertion` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> model = GALRegressor(random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.4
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
    """Classifies with a `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = MixtureOfExpertsClassifier(max_epochs=3, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.9
        True
    """


@parameters
class MixtureOfExpertsRegressor(ZooRegressor, _Mixture):
    """Predicts a number with a `HierarchicalMixtureOfExperts` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> model = MixtureOfExpertsRegressor(max_epochs=3, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.4
        True
    """


@parameters
class _SoftForest(DeepeningEstimator):
    n_trees: int = default_of(SoftForest, "n_trees")
    depth: int = default_of(SoftForest, "depth")
    bins: int | None = default_of(SoftForest, "bins")
    dropout: float | None = default_of(SoftForest, "dropout")

    _model = SoftForest


@parameters
class SoftForestClassifier(ZooClassifier, _SoftForest):
    """Classifies with a `SoftForest` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_iris
        >>> X, y = load_iris(return_X_y=True)
        >>> model = SoftForestClassifier(n_trees=2, max_epochs=2, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.9
        True
    """


@parameters
class SoftForestRegressor(ZooRegressor, _SoftForest):
    """Predicts a number with a `SoftForest` under `TreeDeepening` and `Pruning`.

    Example:
        >>> from sklearn.datasets import load_diabetes
        >>> X, y = load_diabetes(return_X_y=True)
        >>> model = SoftForestRegressor(n_trees=2, max_epochs=2, random_state=0).fit(X, y)
        >>> model.score(X, y) > 0.4
        True
    """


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

    def _callbacks(self) -> list[Callback]:
        return [self._build(TreeDeepening), *([self._build(Pruning)] if self.prune else [])]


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

    def _callbacks(self) -> list[Callback]:
        return [Pruning()] if self.prune else []
