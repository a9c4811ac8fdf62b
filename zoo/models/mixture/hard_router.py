"""A mixture of experts that asks only one expert a row."""

from typing import TYPE_CHECKING, Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.callbacks import load_resized
from zoo.models.mixture.perceptrons import picked
from zoo.models.soft_tree.hard_tree import schema_of, score

if TYPE_CHECKING:
    from zoo.models.mixture.mixture import HierarchicalMixtureOfExperts

_BLOCK = 16384


class HardRouter:
    """Follows each gate's likelier side, and evaluates only the expert that this leads to. It takes raw rows.

    Attributes:
        agreement: The share of the given rows that get the mixture's label, or the R² against its predictions.
    """

    def __init__(self, mixture: "HierarchicalMixtureOfExperts", rows: Any = None) -> None:
        self.schema = schema_of(mixture)
        copy = type(mixture)(**{**mixture.hparams, "n_features": 0, "n_outputs": 0})
        self._model = load_resized(copy, mixture.state_dict()).requires_grad_(False).eval()
        self._model.schema = self.schema
        self.agreement = None if rows is None else self.agreement_on(rows)

    def agreement_on(self, rows: Any) -> float:
        return score(self.schema.target, self._model.predict(rows), self.predict(rows))

    def apply(self, rows: Any) -> NDArray[Any]:
        """The expert that each row reaches, (rows,)."""
        return torch.cat([self._route(x) for x in self._encoded(rows)]).numpy()

    def predict(self, rows: Any) -> NDArray[Any]:
        """The user's labels, or numbers in the target's units."""
        return self._model.decode(self._outputs(rows))

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        """Class probabilities (rows, classes)."""
        if self.schema.target.classes is None:
            raise ValueError("A regression mixture has no class probabilities: use predict.")
        return self._outputs(rows).exp().numpy()

    def _encoded(self, rows: Any) -> list[Tensor]:
        return [*self.schema.encoder.transform(rows).split(_BLOCK)]

    def _route(self, x: Tensor) -> Tensor:
        right = self._model.gate_logits(x) > 0
        return self._model.router.descend(x, lambda gates: right.gather(0, gates[None])[0])

    def _outputs(self, rows: Any) -> Tensor:
        model, outputs = self._model, []
        for x in self._encoded(rows):
            reached = self._route(x)
            outputs.append(x.new_empty(len(x), model.n_outputs))
            for expert in reached.unique().tolist():
                own = (reached == expert).nonzero()[:, 0]
                weights = picked(model.experts.weights, [expert])
                outputs[-1][own] = model.expert_outputs(x.index_select(0, own), weights)[0].T
        return torch.cat(outputs)
