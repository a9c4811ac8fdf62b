"""What the models that learn by gradient descent share: the objective, the optimizer and its schedule."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from zoo.callbacks import RoundSchedule
from zoo.callbacks.migrations import CHECKPOINT_KEY
from zoo.callbacks.options import at_least, one_of
from zoo.callbacks.probing.sampling import RowSample
from zoo.callbacks.probing.sandbox import own_randomness
from zoo.callbacks.trainer.internals import callbacks_of
from zoo.datamodules import Rows
from zoo.models.base import Batch, TabularModule, schema_of, weighted_mean
from zoo.models.blocks import mean_over_blocks
from zoo.models.design_effect import design_effect
from zoo.models.losses import Loss, LossName, Pinball
from zoo.models.task import Task

_STREAM_ROWS = 1_000_000  # rows that cannot be counted are taken as so many that the prior hardly matters
_WARM_UP_STEPS = 3
_MEASURED_ROWS = 2048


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
        self.design_effect = 1.0
        self._asked_for_numbers = False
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
    def prior_strength(self) -> float:
        """The factor on the prior's penalty. Uneven weights make the rows tell less, and so the prior count more."""
        return self.regularization * self.design_effect

    @property
    def trains_in_blocks(self) -> bool:
        """Whether `batch_loss` may be taken a block at a time: it is a mean over rows that do not interact."""
        return True

    @property
    def n_inputs(self) -> int:
        """How many numbers the first layer reads of a row."""
        return self.n_features

    def input_share(self, n_rows: int) -> float:
        """How wide the table is: inputs / (inputs + effective rows), from 0 to 1."""
        return self.n_inputs / (self.n_inputs + n_rows / self.design_effect)

    def limits(self, kind: type[Callback], option: str) -> list[int]:
        """The values of a size limit among the Trainer's callbacks of that `kind`. `build` stays within them."""
        callbacks = callbacks_of(self.trainer) if self._datamodule() else []
        return [value for each in callbacks if isinstance(each, kind) and (value := getattr(each, option))]

    def noise_of(self, loss: Tensor, n_rows: int) -> Tensor | float:
        """How much of a mean training `loss` is one nat: for the squared error, the variance of the noise.

        On a wide table the training error understates it. The prior would then weaken and the error fall further,
        until the rows were learnt by heart. So this is a geometric mean of that error, counted once a row, and of
        the standardised target's variance of 1, counted once an input. A model with folds has better evidence.
        """
        return self.task.dispersion(loss) ** (1 if self.has_folds else 1 - self.input_share(n_rows))

    @property
    def numbers_rows(self) -> bool:
        """Whether each training batch ends with its rows' positions. Only our DataModules can give them."""
        return self.has_folds

    def is_numbered(self, batch: Batch) -> bool:
        return self._asked_for_numbers and len(batch) > 2 and not batch[-1].is_floating_point()

    def rows_of(self, batch: Batch) -> Rows:
        return super().rows_of(batch[:-1] if self.is_numbered(batch) else batch)

    def training_rows(self, batch: Batch) -> Rows:
        """What `batch_loss` takes."""
        return self.rows_of(batch)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        return weighted_mean(self.row_losses(x, y), weight)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        rows = self.training_rows(batch)
        n_rows = self.n_rows or self._count_rows()  # a host module calls this step, and none of the hooks
        if self.schema is None and self.loss is not None:  # no DataModule has shown all the targets
            self.loss.check(schema_of(self).target, rows.y)
        if self._outgrows_cache(rows.x) and self.trains_in_blocks:
            loss = mean_over_blocks(self.batch_loss, rows, self.block_rows, [*self.parameters()])
        else:
            loss = self.batch_loss(*rows)
        self._step_loss = loss.detach()
        if self.regularization:
            return loss + self.penalty() * (self.noise_of(loss, n_rows) * self.prior_strength / n_rows)
        return loss

    def on_before_backward(self, loss: Tensor) -> None:
        # Kept on the device until the epoch ends: a step neither logs nor waits for the host.
        # A sum, since a list of small tensors would pin the holes that a step's large ones leave in the heap.
        # Not in `training_step`, which a compiler would trace anew for each count.
        if self._step_loss is not None:
            self._loss_sum = self._step_loss + (0 if self._loss_sum is None else self._loss_sum)
            self._step_loss, self._n_steps = None, self._n_steps + 1

    def prepare_data(self) -> None:
        self._plan_statistics()  # before the DataModule's setup, so that it derives its features only once
        super().prepare_data()

    def setup(self, stage: str) -> None:
        self._plan_statistics()  # `prepare_data` runs on one rank only
        if stage == "fit" and self.plan_for is None:
            self.plans_for_gpu = self.trainer.strategy.root_device.type != "cpu"
        super().setup(stage)
        if stage == "fit" and (data := self._datamodule()):
            if self.loss is not None:
                self.loss.fit(data.schema.target, data.train_rows.y, data.train_rows.weight)
            self._plan_batches()

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._plan_batches(training=False)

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

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        measures = self.schedule == "rounds" and not self.has_folds
        if batch_idx == 0 and measures and self.rows_of(batch).weight is not None:
            with self.measuring() as rows:
                effect = design_effect(self.task, self(rows.x), rows) if rows else 1.0
            self.design_effect = self.trainer.strategy.broadcast(effect)

    @contextmanager
    def measuring(self) -> Iterator[Rows | None]:
        """A sample of the training rows, on which the model may run without a trace. None for a stream."""
        with own_randomness(f"scales {self.current_epoch}", self.device), torch.no_grad():
            probe = RowSample(self.trainer, self.trainer.train_dataloader, _MEASURED_ROWS, 0).probe()
            with probe.trial() if probe else nullcontext():
                yield probe and self.sampled_rows(probe)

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
        checkpoint[CHECKPOINT_KEY] |= {
            "plans_for_gpu": self.plans_for_gpu,
            "design_effect": self.design_effect,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        saved = checkpoint[CHECKPOINT_KEY]
        self.design_effect = saved["design_effect"]
        # A resumed run keeps its plan on any device, since its schedule counts in that plan's steps.
        if self.plan_for is None or (self._trainer is not None and self.trainer.state.fn == "fit"):
            self.plans_for_gpu = saved["plans_for_gpu"]
        self._plan_batches()

    def _plan_statistics(self) -> None:
        if data := self._datamodule():
            task = self.loss and self.loss.task
            data.plan_statistics(task.quantile if isinstance(task, Pinball) else None)

    def _plan_batches(self, training: bool = True) -> None:
        if (data := self._datamodule()) and self.trainer.state.fn == "fit":
            plan = self.plan(len(data.train_rows.x))
            self._asked_for_numbers = training and self.numbers_rows
            data.plan_batches(plan.batch_size, plan.min_steps, numbered=self._asked_for_numbers)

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
