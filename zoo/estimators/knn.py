"""The weighted nearest neighbours as an estimator."""

from lightning.pytorch import Callback

from zoo.callbacks import Pruning
from zoo.estimators.base import ZooClassifier, default_of, parameters
from zoo.models.knn import WeightedKNN


@parameters
class WeightedKNNClassifier(ZooClassifier):
    """A `WeightedKNN`, whose arguments it takes. `prune` adds `Pruning`, which drops rows that are not needed."""

    k: int = default_of(WeightedKNN, "k")
    power: float = default_of(WeightedKNN, "power")
    metric: str = default_of(WeightedKNN, "metric")
    condense: bool = default_of(WeightedKNN, "condense")
    n_stores: int = default_of(WeightedKNN, "n_stores")
    prune: bool = False

    _model = WeightedKNN

    def _callbacks(self) -> list[Callback]:
        return [Pruning()] if self.prune else []
