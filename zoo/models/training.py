"""What the models that learn by gradient descent share: the objective, the optimizer and its schedule."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from zoo.callbacks import RoundSchedule
from zoo.models.base import CHECKPOINT_KEY, Batch, TabularModule, schema_of, weighted_mean
from zoo.models.blocks import mean_over_blocks
from zoo.models.losses import Loss, LossName
from zoo.models.task import Task
from zoo.options import at_least, one_of

_STREAM_ROWS = 1_000_000  # rows that cannot be counted are taken as so many that the prior hardly matters
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Plan:
    """How a model would like to be trained on a table. An epoch takes at least `min_steps` steps."""

    lr: float
    batch_size: int
    min_steps: int
    betas: tuple[float, float] = (0.9, 0.99)


class GradientModule(TabularModule):
    """Minimises the mean row loss plus a prior's penalty, which weighs less the more rows there are.

    Args:
        optimizer: "adam", or "sgd" with momentum 0.9. By default the model chooses.
        lr: The peak learning rate, of Adam unless `optimizer` is set. By default it follows from the data.
        schedule: "rounds" runs a `RoundSchedule`, which stops the run once the size is settled. "constant" keeps
            the rate, with the optimizer's usual settings, until `max_epochs`.
        regularization: Scales the prior's penalty. 0 switches it off.
        loss: For a number: "squared" predicts its mean, "absolute" its median, and "quantile" any quantile.
            "poisson" and "tweedie" predict the mean of counts, or of amounts that are often 0.
        quantile: With that loss, the share of targets to lie below the prediction. By default a half.
        tweedie_power: With that loss, the power of the mean that the variance follows, from 1 to 2. By default 1.5.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.

    Attributes:
        plans_for_gpu: Whether `plan` should suit a device on which a large step takes no longer than a small one.
    """

    def __init__(
        self,
        optimizer: Literal["adam", "sgd"] | None = None,
        lr: float | None = None,
        schedule: Literal["rounds", "constant"] = "rounds",
        regularization: float = 1.0,
        loss: LossName = "squared",
        quantile: float | None = None,
        tweedie_power: float | None = None,
        plan_for: Literal["cpu", "gpu"] | None = None,
    ) -> None:
        super().__init__()
        self.optimizer_name = one_of("optimizer", optimizer, ("adam", "sgd", None))
        self.lr = lr if lr is None else at_least("lr", lr, 0)
        self.schedule = one_of("schedule", schedule, ("rounds", "constant"))
        self.regularization = at_least("regularization", regularization, 0)
        self.loss = Loss.named(loss, quantile, tweedie_power)
        self.plan_for = one_of("plan_for", plan_for, ("cpu", "gpu", None))
        self.plans_for_gpu = plan_for == "gpu"
        self.n_rows = 0
        self._step_loss: Tensor | None = None
        self._loss_sum: Tensor | None = None
        self._n_steps = 0

    @abstractmethod
    def plan(self, n_rows: int) -> Plan: ...

    @abstractmethod
    def penalty(self) -> Tensor:
        """Minus the log prior of the weights, in nats."""

    @property
    def task(self) -> Task:
        # Not through super(), which a compiler cannot trace in a property.
        return Task.of(self.n_outputs) if self.loss is None else self.loss.task

    @property
    def chooses_optimizer(self) -> bool:
        """A rate that the user gives is Adam's: under the models' own optimizers it would mean something else."""
        return self.optimizer_name is None and self.lr is None and self.schedule == "rounds"

    @property
    def trains_in_blocks(self) -> bool:
        """Whether `batch_loss` may be taken a block at a time: it is a mean over rows that do not interact."""
        return True

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        return weighted_mean(self.row_losses(x, y), weight)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        rows = self.rows_of(batch)
        n_rows = self.n_rows or self._count_rows()  # a host module calls this step, and none of the hooks
        if self.schema is None and self.loss is not None:  # no DataModule has shown all the targets
            self.loss.check(schema_of(self).target, rows.y)
        if self._outgrows_cache(rows.x) and self.trains_in_blocks:
            loss = mean_over_blocks(self.batch_loss, rows, self.block_rows, [*self.parameters()])
        else:
            loss = self.batch_loss(*rows)
        self._step_loss = loss.detach()
        if self.regularization:
            return loss + self.penalty() * (self.task.dispersion(loss) * self.regularization / n_rows)
        return loss

    def on_before_backward(self, loss: Tensor) -> None:
        # Kept on the device until the epoch ends: a step neither logs nor waits for the host.
        # A sum, since a list of small tensors would pin the holes that a step's large ones leave in the heap.
        # Not in `training_step`, which a compiler would trace anew for each count.
        if self._step_loss is not None:
            self._loss_sum = self._step_loss + (0 if self._loss_sum is None else self._loss_sum)
            self._step_loss, self._n_steps = None, self._n_steps + 1

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.plan_for is None:
            self.plans_for_gpu = self.trainer.strategy.root_device.type != "cpu"
        super().setup(stage)
        if stage == "fit" and (data := self._datamodule()):
            if self.loss is not None:
                self.loss.fit(data.schema.target, data.train_rows.y, data.train_rows.weight)
            self._plan_batches()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self.trainer.fit_loop.setup_data()
        self.n_rows = self._count_rows()
        optimizer = self.make_optimizer(self.plan(self.n_rows))
        if self.schedule == "constant":
            return optimizer
        scheduler = RoundSchedule(optimizer, self.trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def make_optimizer(self, plan: Plan) -> torch.optim.Optimizer:
        lr = plan.lr if self.lr is None else self.lr
        if self.optimizer_name == "sgd":
            # Not fused: that kernel reads unset momentum if the first step overflows in half precision.
            return torch.optim.SGD(self.parameters(), lr, momentum=0.9)
        betas = plan.betas if self.schedule == "rounds" else (0.9, 0.999)
        # Lightning cannot clip for a fused optimizer under mixed precision.
        return torch.optim.Adam(self.parameters(), lr, betas, fused=not self.trainer.gradient_clip_val)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        # Optimizer.zero_grad spends far longer in its profiler and compiler wrappers than on a few tensors.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def on_train_start(self) -> None:
        # Again here, since the CLI's --optimizer replaces configure_optimizers.
        self.n_rows = self._count_rows()

    def on_validation_start(self) -> None:
        self._require_finite()

    def on_train_epoch_end(self) -> None:
        self._require_finite()
        if self._loss_sum is not None:
            self._epoch_record["train_loss"] = loss = float(self._loss_sum) / self._n_steps
            self._loss_sum, self._n_steps = None, 0
            if not self.trainer.barebones:
                self.log("train_loss", loss, sync_dist=self.trainer.world_size > 1)
        super().on_train_epoch_end()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint[CHECKPOINT_KEY]["plans_for_gpu"] = self.plans_for_gpu

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        # A resumed run keeps its plan on any device, since its schedule counts in that plan's steps.
        self.plans_for_gpu = bool(checkpoint[CHECKPOINT_KEY].get("plans_for_gpu"))
        self._plan_batches()

    def _plan_batches(self) -> None:
        if (data := self._datamodule()) and self.trainer.state.fn == "fit":
            plan = self.plan(len(data.train_rows.x))
            data.plan_batches(plan.batch_size, plan.min_steps, numbered=self.has_folds)

    def _count_rows(self) -> int:
        """The rows of the Trainer's loader, whether one of ours or a DataLoader."""
        try:
            loader = self.trainer.train_dataloader
        except RuntimeError:  # not attached to a Trainer
            return _STREAM_ROWS
        dataset = getattr(loader, "dataset", None)
        return getattr(loader, "n_rows", 0) or (len(dataset) if isinstance(dataset, Sized) else _STREAM_ROWS)

    def _outgrows_cache(self, x: Tensor) -> bool:
        """A GPU and a compiler both do best with the whole batch."""
        if not x.is_cpu or torch.compiler.is_compiling() or x.requires_grad:
            return False
        return len(x) > max(512, self.block_rows)

    def _require_finite(self) -> None:
        """Stops the run before a checkpoint of broken weights can replace a good one."""
        sums = [each.detach().sum() for each in (self._loss_sum, *self.parameters()) if each is not None]
        if not torch.stack(sums).isfinite().all():
            raise FloatingPointError(
                f"The loss stopped being finite in epoch {self.current_epoch}. Try a lower lr."
            )


@torch.enable_grad()
def minimise(
    tensors: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, lr: float, decay: float = 0.0
) -> None:
    """A short run of Adam on a candidate part's `tensors`, in place. The rate falls to zero over the second half."""
    parameters = [each.requires_grad_() for each in tensors]
    optimizer = torch.optim.Adam(parameters, lr, (0.8, 0.95), weight_decay=decay, fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = lr * min(1, (step + 1) / _WARM_UP_STEPS, 2 * (1 - step / steps))
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss_at(step), parameters), strict=True
        ):
            parameter.grad = gradient.contiguous()
        optimizer.step()
    for parameter in parameters:
        parameter.requires_grad_(False).grad = None
