"""What the classifiers that learn without gradients share: they read the whole table, and change only by edits."""

import sys
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from zoo.callbacks import ArchitectureCallback, Edit, architecture_callbacks
from zoo.callbacks.probing.sampling import RowSample
from zoo.callbacks.trainer.applying import apply_edit
from zoo.models.base import Batch, TabularModule
from zoo.models.numerics.precision import at_least_float32


class WeightedRows(NamedTuple):
    """Encoded rows (rows, features), their classes (rows,), and their weights (rows,), all above zero."""

    x: Tensor
    y: Tensor
    weight: Tensor


class GradientFreeModule(TabularModule):
    """The first epoch reads the table, and before each later one a callback takes one step of growth.

    The run stops once all architecture callbacks have finished.
    """

    learns_between_checks = False
    row_multiple = 1  # their answers do not depend on the batch

    def __init__(self) -> None:
        super().__init__()
        # Lightning counts steps, and so saves checkpoints, only through an optimizer; DDP needs a parameter too.
        self.anchor = nn.Parameter(torch.zeros(()))
        self._table: WeightedRows | None = None

    @abstractmethod
    def start(self) -> Edit:
        """The edit that a new run begins with."""

    @abstractmethod
    def grower(self) -> ArchitectureCallback[Any] | None:
        """The callback that the model cannot learn without. It is added to a Trainer that has none of its kind."""

    def training_loss(self) -> Tensor | float:
        return 0.0

    @property
    def row_cells(self) -> int:
        return 1  # these models bound their own memory, so they take large blocks of rows

    @property
    def table(self) -> WeightedRows:
        """All training rows, from all ranks. Only there during `fit`."""
        if self._table is None:
            probe = RowSample(self.trainer, self.trainer.train_dataloader, sys.maxsize, seed=0).probe()
            if probe is None or probe.n_sampled < probe.n_rows:
                raise ValueError(
                    f"{type(self).__name__} needs all its rows at once, which a stream, a DataLoader that drops "
                    "its last batch or a very large one does not give. Use ArrayDataModule(X, y)."
                )
            x, y, weight = self.sampled_rows(probe)
            x = at_least_float32(x)
            weight = x.new_ones(len(x)) if weight is None else weight.to(x)
            counted = slice(None) if weight.all() else weight > 0
            self._table = WeightedRows(x[counted], y[counted], weight[counted])
        return self._table

    def require_classes(self, n_outputs: int) -> None:
        if n_outputs == 1:
            raise ValueError(
                f"{type(self).__name__} predicts classes, not numbers. Set the task to 'classification', or use "
                "SoftDecisionTree, GALNetwork or HierarchicalMixtureOfExperts."
            )

    def configure_callbacks(self) -> list[Callback]:
        grower = self.grower()
        present = any(isinstance(each, type(grower)) for each in architecture_callbacks(self.trainer))
        return [*super().configure_callbacks(), *([] if grower is None or present else [grower])]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and (data := self._datamodule()):
            data.plan_batches(len(data.train_rows.x), 1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor], lr=0.0)

    def on_train_start(self) -> None:
        self._table = None
        if self.global_step == 0:
            apply_edit(self.trainer, self.start())
        else:
            self._stop_if_finished()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self.anchor * 0 + self.training_loss()

    def on_train_epoch_end(self) -> None:
        self._epoch_record["train_loss"] = loss = float(self.training_loss())
        if not self.trainer.barebones:
            self.log("train_loss", loss, sync_dist=self.trainer.world_size > 1)
        self._stop_if_finished()
        super().on_train_epoch_end()

    def _stop_if_finished(self) -> None:
        if all(each.finished for each in architecture_callbacks(self.trainer)):
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self._table = None


def sum_by(groups: Tensor, weight: Tensor, n_groups: int) -> Tensor:
    """The weight of each group, (n_groups,). Unlike `bincount`, this has a deterministic form on a GPU."""
    return weight.new_zeros(n_groups).index_add_(0, groups, weight)
