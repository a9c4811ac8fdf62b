"""What the models that learn by gradient descent share: the objective, the optimizer and its schedule."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterator, Sized
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from itertools import pairwise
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
from zoo.callbacks.scheduling.deadline import deadline_of
from zoo.callbacks.trainer.internals import callbacks_of
from zoo.datamodules import Rows, Schema, TabularDataModule
from zoo.models.base import Batch, TabularModule, schema_of, weighted_mean
from zoo.models.fold_weights import FoldWeights
from zoo.models.future import Residuals
from zoo.models.monotone import Constraints
from zoo.models.numerics.blocks import LARGE_SAMPLE, MOST_GPU_BATCH, SMALL_SAMPLE
from zoo.models.numerics.precision import TINY
from zoo.models.objectives.design_effect import design_effect
from zoo.models.objectives.losses import Loss, LossName, Pinball
from zoo.models.objectives.task import Task
from zoo.models.optimizers.capturable import SQUARE_MEMORY, Capturable
from zoo.models.recipe import Plan, plain_plan

__all__ = ["GradientModule", "Plan"]

_STREAM_ROWS = 1_000_000  # rows that cannot be counted are taken as so many that the prior hardly matters
# Beyond so many for each row of a rare class, rows of the common one add little evidence.
_ROWS_PER_EVENT = 10
_EVENTS_PER_BATCH = 3  # then 95% of the batches have at least one
# A whole fit takes about as long as so many forward passes of the starting model, for each step of an epoch.
_FORWARDS_PER_FIT, _FEWEST_TIMED_STEPS = 30, 20
_TRAINED_PER_MEASURED_ROW = 4  # see `affordable_rows`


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
        recipe: How the current or the last fit trains the model. `recipe_for` tells it beforehand.
        plans_for_gpu: Whether `plan` should suit a device on which a large step takes no longer than a small one.
    """

    monotonic_cst: Constraints | None = None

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
        self.recipe: Plan | None = None
        self.n_rows = 0
        self.design_effect = 1.0
        self.fold_weights: FoldWeights | None = None
        self._asked_for_positions = False
        self._timed_steps: int | None = None
        self._step_loss: Tensor | None = None
        self._loss_sum: Tensor | None = None
        self._n_steps = 0

    @abstractmethod
    def plan(self, n_rows: int) -> Plan:
        """How the model would like to be trained on so many rows, if the user's options leave that open."""

    @abstractmethod
    def penalty(self) -> Tensor:
        """Minus the log prior of the weights, in nats."""

    @property
    def task(self) -> Task:
        # Not through super(), which a compiler cannot trace in a property.
        return Task.of(self.n_outputs) if self.loss is None else self.loss.task

    def recipe_for(self, n_rows: int, batch_size: int | None = None) -> Plan:
        """How the model will be trained on so many rows, and in batches of that size if the user has chosen one.

        A rate, an optimizer or a constant schedule is a request for standard training, so it replaces Shampoo by Adam
        or SGD. Nothing else changes the optimizer: not the table, and not the callbacks.
        """
        plan = self.plan(n_rows)
        if plan.optimizer == "shampoo" and (
            self.optimizer_name or self.lr is not None or self.schedule == "constant"
        ):
            plan = plain_plan(n_rows, self.n_inputs, self.plans_for_gpu)
        if plan.optimizer != "adam":
            # Shampoo and Muon take a full step on any batch. Without a row of the rare class it would be a random one.
            least = math.ceil(_EVENTS_PER_BATCH * _ROWS_PER_EVENT / self.informative_share)
            plan = replace(plan, batch_size=max(plan.batch_size, min(least, MOST_GPU_BATCH)))
        if batch_size:
            plan = plan.with_batch_size(batch_size, n_rows)
        elif self.schedule == "rounds":
            plan = plan.with_short_rounds(n_rows)
        lr = plan.lr if self.lr is None else self.lr
        return replace(plan, lr=lr, optimizer=self.optimizer_name or plan.optimizer, schedule=self.schedule)

    @property
    def predicted_quantile(self) -> float | None:
        return task.quantile if isinstance(task := self.loss and self.loss.task, Pinball) else None

    @property
    def prior_strength(self) -> float:
        """The factor on the prior's penalty. Uneven weights make the rows tell less, and so the prior count more."""
        return self.regularization * self.design_effect

    @property
    def n_inputs(self) -> int:
        """How many numbers the first layer reads of a row."""
        return self.n_features

    def affordable_rows(self, wanted: int) -> int:
        """The rows to measure the model on. Under a deadline, they must take less time than an epoch's steps."""
        if not (self._timed_steps and self.recipe):
            return wanted
        return min(wanted, self._timed_steps * self.recipe.batch_size // _TRAINED_PER_MEASURED_ROW)

    def input_share(self, n_rows: int) -> float:
        """How wide the table is: inputs / (inputs + effective rows), from 0 to 1."""
        return self.n_inputs / (self.n_inputs + n_rows / self.design_effect)

    @property
    def informative_share(self) -> float:
        """The share of the rows that count as evidence. Where a class is rare, most rows of the other add none."""
        shares = self.schema and self.schema.target.shares
        return min(1.0, _ROWS_PER_EVENT * (1 - max(shares)) or 1.0) if shares else 1.0

    def base_scores(self, n_outputs: int) -> Tensor:
        """The scores (n_outputs,) that give the classes' shares of the training rows, from which a model starts.

        From even odds, a model would spend its first rounds and its weights on learning that a class is rare. For a
        number, a score of zero is already the best constant.
        """
        if n_outputs < 2 or (data := self._datamodule()) is None:
            return torch.zeros(n_outputs)
        task = Task.of(n_outputs)
        scores = task.leaf_values(task.mean(task.constant_for(data.train_rows.y, data.train_rows.weight)))
        return scores[0].to(torch.get_default_dtype())

    def limits(self, kind: type[Callback], option: str) -> list[int]:
        """The values of a size limit among the Trainer's callbacks of that `kind`. `build` stays within them."""
        callbacks = callbacks_of(self.trainer) if self._datamodule() else []
        return [value for each in callbacks if isinstance(each, kind) and (value := getattr(each, option))]

    def noise_of(self, loss: Tensor, n_rows: int) -> Tensor | float:
        """How much of a mean training `loss` is one nat: for the squared error, the variance of the noise.

        On a wide table the training error understates that variance. The prior would then weaken and the error fall
        further, until the rows were memorised. So the estimate is shrunk, geometrically, towards the standardised
        target's variance of 1, by `input_share`. A model with folds guards against this by its out-of-fold loss.
        """
        return self.task.dispersion(loss) ** (1 if self.has_folds else 1 - self.input_share(n_rows))

    @property
    def needs_positions(self) -> bool:
        """Whether each training batch ends with its rows' positions. Only our DataModules can give them."""
        return self.has_folds

    def has_positions(self, batch: Batch) -> bool:
        return self._asked_for_positions and len(batch) > 2 and not batch[-1].is_floating_point()

    def rows_of(self, batch: Batch) -> Rows:
        return super().rows_of(batch[:-1] if self.has_positions(batch) else batch)

    def training_rows(self, batch: Batch) -> Rows:
        """What `batch_loss` takes. Where the model's parts leave out folds, the weights are (parts, rows)."""
        x, y, weight = self.rows_of(batch)
        if self.fold_weights and self.has_positions(batch):
            weight = self.fold_weights.of(batch[-1], weight)
        return Rows(x, y, weight)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        return weighted_mean(self.row_losses(x, y), weight)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        rows = self.training_rows(batch)
        n_rows = self.n_rows or self._count_rows()  # a host module calls this step, and none of the hooks
        if self.schema is None and self.loss is not None:  # no DataModule has shown all the targets
            self.loss.check(schema_of(self).target, rows.y)
        loss = self.batch_loss(*rows)
        self._step_loss = loss.detach()
        if self.regularization:
            return loss + self.penalty() * (self.noise_of(loss, n_rows) * self.prior_strength / n_rows)
        return loss

    def on_before_backward(self, loss: Tensor) -> None:
        # The loss stays on the device until the epoch ends, so that a step never waits for the host. It is summed,
        # since a list of small tensors would fragment the heap. In `training_step` the count would force recompiling.
        if self._step_loss is not None:
            self._loss_sum = self._step_loss + (0 if self._loss_sum is None else self._loss_sum)
            self._step_loss, self._n_steps = None, self._n_steps + 1

    def setup(self, stage: str) -> None:
        self._timed_steps = None
        if stage == "fit" and self.plan_for is None:
            self.plans_for_gpu = self.trainer.strategy.root_device.type != "cpu"
        super().setup(stage)
        if stage == "fit" and (data := self._datamodule()):
            if self.loss is not None:
                self.loss.fit(data.schema.target, data.train_rows.y, data.train_rows.weight)
            self._plan_batches()

    def on_fit_end(self) -> None:
        self.schema = self._schema_with_future()

    def teardown(self, stage: str) -> None:
        if stage == "fit":
            self._plan_batches(training=False)
            self.fold_weights = None  # they would stay on the device, and be pickled

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._plan_for_deadline()
        self.trainer.fit_loop.setup_data()
        self.n_rows = self._count_rows()
        if self._datamodule() is None:
            self.recipe = self.recipe_for(
                self.n_rows, getattr(self.trainer.train_dataloader, "batch_size", None)
            )
        assert self.recipe is not None
        optimizer = self.make_optimizer(self.recipe)
        if self.schedule == "constant":
            return optimizer
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": self.make_schedule(optimizer), "interval": "step"},
        }

    def make_optimizer(self, recipe: Plan) -> torch.optim.Optimizer:
        if recipe.optimizer == "sgd":
            # Not fused: that kernel reads unset momentum if the first step overflows in half precision.
            return torch.optim.SGD(self.parameters(), recipe.lr, momentum=0.9)
        betas = 0.9, SQUARE_MEMORY if recipe.schedule == "rounds" else 0.999
        # Lightning cannot clip for a fused optimizer under mixed precision.
        return torch.optim.Adam(self.parameters(), recipe.lr, betas, fused=not self.trainer.gradient_clip_val)

    def make_schedule(self, optimizer: torch.optim.Optimizer) -> RoundSchedule:
        return RoundSchedule(optimizer, self.trainer)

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

    def on_train_batch_end(self, *_: Any) -> None:
        for optimizer in self.trainer.optimizers if self.device.type != "cpu" else ():
            if isinstance(optimizer, Capturable):
                optimizer.send_numbers()

    @contextmanager
    def measuring(self) -> Iterator[Rows | None]:
        """A sample of the training rows, on which the model may run with no side effect. None for a stream."""
        with own_randomness(f"scales {self.current_epoch}", self.device), torch.no_grad():
            count = min(round(SMALL_SAMPLE / self.informative_share), LARGE_SAMPLE)
            probe = RowSample(self.trainer, self.trainer.train_dataloader, count, 0).probe()
            with probe.trial() if probe else nullcontext():
                yield self.sampled_rows(probe) if probe else None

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
        if (schema := self._schema_with_future()) and schema.future:
            checkpoint[CHECKPOINT_KEY]["schema"]["future"] = asdict(schema.future)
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

    def _plan_batches(self, training: bool = True) -> None:
        if (data := self._datamodule()) and self.trainer.state.fn == "fit":
            plan = self.recipe_for(len(data.train_rows.x), data.batch_size)
            self.recipe = plan = (
                plan.within(self._timed_steps, len(data.train_rows.x)) if self._timed_steps else plan
            )
            self._asked_for_positions = training and self.needs_positions
            data.plan_batches(plan.batch_size, plan.min_steps, plan.max_steps, self._asked_for_positions)

    def _plan_for_deadline(self) -> None:
        """Shortens the epochs, so that all rounds of growth fit into `max_time`, and not just the first few."""
        deadline, data = deadline_of(self.trainer), self._datamodule()
        if not (deadline and data and self.recipe) or data.batch_size or self.schedule != "rounds":
            return
        x, ticks = data.train_rows.x[: self.recipe.batch_size], [time.monotonic()]
        for _ in range(3):
            self.outputs_for(x)
            ticks.append(time.monotonic())
        forward = min(after - before for before, after in pairwise(ticks))
        steps = min(deadline.seconds_to_train(self.trainer) / (_FORWARDS_PER_FIT * forward + TINY), 2**31)
        self._timed_steps = self.trainer.strategy.broadcast(max(_FEWEST_TIMED_STEPS, int(steps)))
        self._plan_batches()

    def residuals_in_time(self, data: TabularDataModule) -> Residuals:
        return Residuals(
            data,
            lambda x: self.task.mean(self.outputs_for(x).float()),
            most_rows=self.affordable_rows(len(data.train_rows.y)),
            of_mean=not isinstance(self.task, Pinball),
            # A forecast for each value of a constrained number could be in any order.
            number_keys=not self.monotonic_cst,
        )

    def _schema_with_future(self) -> Schema | None:
        """While a fit lasts, the future is fitted anew for each set of weights that is saved, and for the last."""
        data = self._datamodule()
        if not (self.schema and data and self.trainer.state.fn == "fit") or self.schema.future:
            return self.schema
        return replace(self.schema, future=self.residuals_in_time(data).future())

    def _count_rows(self) -> int:
        """The rows of the Trainer's loader, whether one of ours or a DataLoader."""
        try:
            loader = self.trainer.train_dataloader
        except RuntimeError:  # not attached to a Trainer
            return _STREAM_ROWS
        dataset = getattr(loader, "dataset", None)
        return getattr(loader, "n_rows", 0) or (len(dataset) if isinstance(dataset, Sized) else _STREAM_ROWS)

    def _require_finite(self) -> None:
        """Stops the run before a checkpoint of broken weights can replace a good one."""
        sums = [each.detach().sum() for each in (self._loss_sum, *self.parameters()) if each is not None]
        if not torch.stack(sums).isfinite().all():
            raise FloatingPointError(
                f"The loss stopped being finite in epoch {self.current_epoch}. Try a lower lr."
            )
