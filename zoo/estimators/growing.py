"""The parameters of the estimators whose models learn by gradient descent while they grow."""

from typing import ClassVar, Literal

from lightning.pytorch import Callback

from zoo.callbacks import Pruning, TreeDeepening
from zoo.callbacks.options import GrowthPolicyName
from zoo.callbacks.policies import Policy
from zoo.datamodules import TabularDataModule
from zoo.estimators.base import ZooEstimator, default_of, parameters
from zoo.models.training import GradientModule


@parameters
class GrowingEstimator(ZooEstimator):
    """Each parameter goes to the model, the callbacks or the DataModule that has one of its name.

    Args:
        grow, prune: Whether to use the callback that grows the model, and `Pruning`.
        val_fraction: The share of rows to hold out, if the growth policy needs any. No other policy holds out rows.
    """

    grow: bool = True
    prune: bool = True
    growth_policy: GrowthPolicyName | Policy = default_of(TreeDeepening, "growth_policy")
    price: float = default_of(Pruning, "price")
    optimizer: Literal["adam", "sgd"] = default_of(GradientModule, "optimizer")
    lr: float | None = default_of(GradientModule, "lr")
    schedule: Literal["rounds", "constant"] = default_of(GradientModule, "schedule")
    regularization: float = default_of(GradientModule, "regularization")
    batch_size: int | None = default_of(TabularDataModule, "batch_size")
    val_fraction: float = default_of(TabularDataModule, "val_fraction")

    _growth: ClassVar[type[Callback]]

    def _callbacks(self) -> list[Callback]:
        return [self._build(cls) for cls, used in ((self._growth, self.grow), (Pruning, self.prune)) if used]


@parameters
class DeepeningEstimator(GrowingEstimator):
    mode: Literal["level", "leaf"] = default_of(TreeDeepening, "mode")
    max_depth: int = default_of(TreeDeepening, "max_depth")
    max_leaves: int | None = default_of(TreeDeepening, "max_leaves")
    jitter: float = default_of(TreeDeepening, "jitter")

    _growth = TreeDeepening
