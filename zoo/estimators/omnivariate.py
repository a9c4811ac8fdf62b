"""The omnivariate tree as an estimator."""

from collections.abc import Sequence

from lightning.pytorch import Callback

from zoo.callbacks import Pruning, TreeDeepening
from zoo.callbacks.options import GrowthPolicyName
from zoo.callbacks.policies import Policy
from zoo.estimators.base import ZooClassifier, default_of, parameters
from zoo.models.omnivariate import OmnivariateDecisionTree
from zoo.models.omnivariate.node_selection import Rule
from zoo.models.omnivariate.splitters import Kind


@parameters
class OmnivariateTreeClassifier(ZooClassifier):
    """An `OmnivariateDecisionTree` under `TreeDeepening`, whose arguments it takes. `prune` adds `Pruning`."""

    kinds: Sequence[Kind] = default_of(OmnivariateDecisionTree, "kinds")
    selection: Rule = default_of(OmnivariateDecisionTree, "selection")
    min_rows: int = default_of(OmnivariateDecisionTree, "min_rows")
    max_depth: int = default_of(TreeDeepening, "max_depth")
    growth_policy: GrowthPolicyName | Policy = default_of(TreeDeepening, "growth_policy")
    price: float = default_of(TreeDeepening, "price")
    prune: bool = False

    _model = OmnivariateDecisionTree

    def _callbacks(self) -> list[Callback]:
        return [self._build(TreeDeepening), *([self._build(Pruning)] if self.prune else [])]
