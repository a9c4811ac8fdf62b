"""The base of the soft tree and the forest: linear gates over constant leaves, and how they are trained."""

from abc import abstractmethod

import torch
from torch import Tensor

from zoo.callbacks.layers.pair.spectrum import Spectrum
from zoo.models.base import Batch
from zoo.models.numerics.precision import at_least_float32, exact_affine
from zoo.models.optimizers.shampoo import Shampoo, whitening_of
from zoo.models.recipe import Plan
from zoo.models.trees.gated import GatedTree

# Whitening is damped by these rows' share of the table. About so many rows hold a gate as firmly as its
# prior does, and in a direction that the prior decides, long steps would only fit noise.
_PRIOR_ROWS = 200


class LinearTrees(GatedTree):
    """Trees whose gates are linear in the `inputs`, and whose leaves are constants.

    Attributes:
        gate_weight, gate_bias, leaf_values: (gates, inputs), (gates, 1) and (leaves, n_outputs).
    """

    gate_weight: torch.nn.Parameter
    gate_bias: torch.nn.Parameter
    leaf_values: torch.nn.Parameter

    @property
    @abstractmethod
    def relative_rates(self) -> tuple[float, float]:
        """The learning rates of the gates' weights and of the leaves under Shampoo, as multiples of the plan's."""

    @property
    def whitens(self) -> bool:
        """Whether Shampoo may whiten the gates' inputs."""
        return True

    @property
    def n_outputs(self) -> int:
        return self.leaf_values.shape[1]

    def gate_logits(self, x: Tensor) -> Tensor:
        return exact_affine(self.gate_bias, self.gate_weight, self.inputs(x).T)

    def make_optimizer(self, recipe: Plan) -> torch.optim.Optimizer:
        if recipe.optimizer != "shampoo":
            return super().make_optimizer(recipe)
        gate_lr, leaf_lr = (recipe.lr * each for each in self.relative_rates)
        gates = {"params": [self.gate_weight], "lr": gate_lr, "units": -2, "diagonal": True, "whitened": True}
        leaves = {"params": [self.leaf_values], "lr": leaf_lr}
        return Shampoo.of(self, recipe.lr, gates, leaves)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        super().on_train_batch_start(batch, batch_idx)
        optimizer = self.trainer.optimizers[0]
        # The inputs never change, so they are measured once.
        if batch_idx == 0 and isinstance(optimizer, Shampoo) and optimizer.whitening is None and self.whitens:
            with self.measuring() as rows:
                if rows is None:
                    return
                inputs = at_least_float32(self.inputs(rows.x))
            spectrum = Spectrum.of(inputs, torch.ones_like(inputs[:, 0]))
            whitening = whitening_of(spectrum, _PRIOR_ROWS / self.n_rows)
            optimizer.adapt(self.trainer.strategy.broadcast(whitening.cpu()).to(self.device), pace=1.0)
