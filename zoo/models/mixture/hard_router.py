"""A mixture of experts that asks only one expert a row."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.callbacks import load_resized
from zoo.datamodules import DataReport
from zoo.models.base import over_raw_rows, schema_of
from zoo.models.numerics.blocks import blocks
from zoo.models.scoring.metrics import score
from zoo.models.trees.gated import GatedTree


class HardRouter:
    """Follows each gate's likelier side, and evaluates only the expert that this leads to. It takes raw rows.

    Args:
        mixture: The `HierarchicalMixtureOfExperts` to make a frozen copy of.
        rows: Raw rows on which to measure the `agreement`.

    Attributes:
        agreement: The share of the given rows that get the mixture's label, or the R² against its predictions.

    Example:
        >>> from zoo import HierarchicalMixtureOfExperts
        >>> router = HardRouter(HierarchicalMixtureOfExperts(n_features=4, n_outputs=3))
        >>> router.predict_proba(torch.zeros(5, 4).numpy()).shape
        (5, 3)
    """

    def __init__(self, mixture: GatedTree, rows: Any = None) -> None:
        self.schema = schema_of(mixture)
        copy = type(mixture)(**{**mixture.hparams, "n_features": 0, "n_outputs": 0})
        self._model: Any = load_resized(copy, mixture.state_dict()).requires_grad_(False).eval()
        self._model.schema = self.schema
        self.agreement = None if rows is None else self.agreement_on(rows)

    def agreement_on(self, rows: Any) -> float:
        hard = self._model.decode(self._apply(self._outputs, rows, DataReport()))
        return score(self.schema.target, self._model.predict(rows), hard)

    def apply(self, rows: Any) -> NDArray[Any]:
        """The expert that each row reaches, (rows,)."""
        return self._apply(lambda x, _: self._model.hard_leaf_of(x), rows).numpy()

    def predict(self, rows: Any) -> NDArray[Any]:
        """The user's labels, or numbers in the target's units."""
        decoded: NDArray[Any] = self._model.decode(self._apply(self._outputs, rows))
        return decoded

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        """Class probabilities (rows, classes)."""
        if self.schema.target.classes is None:
            raise ValueError("A regression mixture has no class probabilities: use predict.")
        return self._apply(self._outputs, rows).exp().numpy()

    def _apply(
        self, function: Callable[[Tensor, Tensor], Tensor], rows: Any, report: DataReport | None = None
    ) -> Tensor:
        """`function` takes some rows' features and their values."""
        encoder, model = self.schema.encoder, self._model

        def in_blocks(values: Tensor) -> Tensor:
            pieces = blocks(values, model.row_cells)
            return torch.cat([function(encoder.expand(each).to(model.dtype), each) for each in pieces])

        return over_raw_rows(in_blocks, rows, encoder, report)

    def _outputs(self, x: Tensor, values: Tensor) -> Tensor:
        model = self._model
        reached, outputs = model.hard_leaf_of(x), x.new_empty(len(x), model.n_outputs)
        for expert in reached.unique().tolist():
            own = (reached == expert).nonzero()[:, 0]
            weights = {name: value[[expert]] for name, value in model.experts.weights.items()}
            outputs[own] = model.expert_outputs(model.inputs(x.index_select(0, own)), weights)[0].T
        continued: Tensor = model.continued(outputs, values)
        return continued
