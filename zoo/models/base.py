"""What all models share: sizes from the data, scoring, prediction on raw rows, and checkpoints."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from zoo.callbacks import ExactResume, Probe, Score
from zoo.callbacks.checkpointing.loading import resize_on_load
from zoo.callbacks.migrations import CHECKPOINT_KEY, FORMAT, migrate, migrate_weights
from zoo.callbacks.scheduling.deadline import Deadline
from zoo.callbacks.scheduling.run_length import timer_of
from zoo.callbacks.trainer.applying import align_averages
from zoo.callbacks.trainer.internals import callbacks_of
from zoo.callbacks.trainer.thread_limit import ThreadLimit
from zoo.datamodules import (
    Batches,
    DataReport,
    Encoder,
    Rows,
    Scaling,
    Schema,
    TabularDataModule,
    Target,
    as_raw,
)
from zoo.datamodules.encoding.columns import NumberColumn
from zoo.models.numerics.blocks import CACHE, LEAST_BATCH, MOST_CPU_BATCH, MOST_GPU_BATCH, block_size
from zoo.models.objectives.task import Task
from zoo.models.scoring.scoreboard import Scoreboard, own_weights

Batch = Sequence[Tensor]
"""`(x, y)` or `(x, y, weight)`: encoded features, class indices or standardised numbers, and row weights."""


class TabularModule(LightningModule, ABC):
    """A model of encoded rows. `forward` maps (rows, n_features) to outputs as `Task` defines them.

    A subclass saves its hyper-parameters and calls `build` in `__init__`, with zeros for sizes that the data
    will give. All sizes are read from tensor shapes, so a state dict alone rebuilds a model.

    Attributes:
        schema: The fitted preprocessing and the labels, once a DataModule or a checkpoint has given them.
        curve: One record an epoch: its number, the model's size, and the losses that were measured.
    """

    size_unit: ClassVar[str]
    #: Whether `out_of_fold_outputs` can stand in for held-out rows.
    has_folds: ClassVar[bool] = False
    #: `outputs_for` pads a batch to a multiple of this. A CPU's vector instructions round differently from those for
    #: the leftover rows, so a row's last digits would otherwise depend on the batch that it is in.
    row_multiple: ClassVar[int] = 32

    def __init__(self) -> None:
        super().__init__()
        self.schema: Schema | None = None
        self.curve: list[dict[str, float]] = []
        self._epoch_record: dict[str, float] = {}
        self._scoreboard: Scoreboard | None = None
        self.register_load_state_dict_pre_hook(migrate_weights)  # type: ignore[no-untyped-call]
        resize_on_load(self)

    @abstractmethod
    def build(self, n_features: int, n_outputs: int) -> None:
        """Make fresh tensors of the starting size. With no features, it draws no random number."""

    @property
    @abstractmethod
    def n_features(self) -> int: ...

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """The number of classes, or 1 for regression."""

    @property
    @abstractmethod
    def size(self) -> int:
        """How many `size_unit` the model has."""

    @property
    def task(self) -> Task:
        return Task.of(self.n_outputs)

    @property
    def predicted_quantile(self) -> float | None:
        """The quantile of the target that the model predicts, or None for its mean."""
        return None

    @property
    def learns_embeddings(self) -> bool:
        """Whether the model can read the codes of categories, through `zoo.models.embeddings`."""
        return False

    @property
    def row_cells(self) -> int:
        """About how many numbers the widest tensor of a pass holds for each row."""
        return self.size

    @property
    def block_rows(self) -> int:
        """How many rows to take at once: on a CPU, as many as stay in its cache."""
        if self.device.type != "cpu":
            return MOST_GPU_BATCH
        return min(max(LEAST_BATCH, block_size(self.row_cells, CACHE)), MOST_CPU_BATCH)

    def rows_of(self, batch: Batch) -> Rows:
        """A batch with features of this model's dtype, and targets and weights of shape (rows,)."""
        x, *rest = batch
        columns = [each if each is None else _as_vector(each, len(x)) for each in rest]
        return Rows(self._as_input(x), *columns)

    def row_losses(self, x: Tensor, y: Tensor) -> Tensor:
        return self.task.losses(self(x), y)

    def batch_row_losses(self, batch: Batch) -> Tensor:
        """Each row's weighted loss, (rows,). Their spread tells the callbacks how much progress is chance."""
        x, y, weight = self.rows_of(batch)
        losses = self.row_losses(x, y)
        return losses if weight is None else losses * weight

    def score_batch(self, batch: Batch) -> Score:
        x, y, weight = self.rows_of(batch)
        outputs = self(x)
        loss, error = self.task.losses(outputs, y), self.task.errors(outputs, y)
        return Score(float(weighted_mean(loss, weight)), float(weighted_mean(error, weight)))

    def sampled_rows(self, probe: Probe) -> Rows:
        """All the batches of a probe of this model, as one."""
        return joined([*map(self.rows_of, probe.batches)])

    def predict_proba(self, rows: Any) -> NDArray[Any]:
        """Class probabilities (rows, classes) for a frame or array of raw rows."""
        if self.n_outputs == 1:
            raise ValueError(f"This {type(self).__name__} predicts numbers, not classes: use predict.")
        return self.task.mean(self.outputs_for_raw(rows, self._fitted_schema().encoder)).numpy()

    def predict(self, rows: Any) -> NDArray[Any]:
        """The user's labels, or numbers in the target's units, for a frame or array of raw rows."""
        return self.decode(self.outputs_for_raw(rows, self._fitted_schema().encoder))

    def decode(self, outputs: Tensor) -> NDArray[Any]:
        return self._fitted_schema().target.predict(self.task.mean(outputs))

    def predict_interval(self, rows: Any, coverage: float = 0.9) -> NDArray[Any]:
        """Lower and upper ends (rows, 2), between which the share `coverage` of true values is expected."""
        return over_raw_rows(
            lambda values: self.interval_ends(values, coverage), rows, self._fitted_schema().encoder
        ).numpy()

    def interval_ends(self, values: Tensor, coverage: float, outputs: Tensor | None = None) -> Tensor:
        """`predict_interval` for the values of `Encoder.values`, whose `outputs` may be at hand."""
        schema = self._fitted_schema()
        intervals = schema.require_intervals("Call zoo.decisions.fit_intervals(model, data) after training.")
        x, days = schema.encoder.expand(values), schema.future.days_outside(values) if schema.future else None
        outputs = self.continued(self.outputs_for(x), values) if outputs is None else outputs
        return intervals.ends(schema.target, x, outputs, coverage, days)

    def out_of_fold_outputs(self, data: TabularDataModule) -> tuple[Tensor, Tensor]:
        """Positions in `data.train_rows`, and their outputs from members that have not learnt them."""
        raise NotImplementedError

    def outputs_for_raw(self, rows: Any, encoder: Encoder, report: DataReport | None = None) -> Tensor:
        """The `continued` outputs for raw rows. Bad or unseen cells go to `report`, or else into one `DataWarning`."""
        size = self._predicted_rows
        step = min(size * max(1, encoder.block_rows // size), block_size(encoder.n_features))
        return over_raw_rows(
            lambda values: self.outputs_for_values(values, encoder), rows, encoder, report, step
        )

    def outputs_for_values(self, values: Tensor, encoder: Encoder) -> Tensor:
        return self.continued(self.outputs_for(encoder.expand(values)), values)

    def continued(self, outputs: Tensor, values: Tensor) -> Tensor:
        """`outputs`, in which those of rows after the training dates are moved by the schema's `Future`.

        Features stop at the last training date, so this needs the rows' `values`. Every route to an answer ends here.
        """
        if self.schema is None or (future := self.schema.future) is None:
            return outputs
        moved = self.task.from_mean(future.continued(self.task.mean(outputs.float()), values))
        return torch.where(future.is_later(values)[:, None], moved.to(outputs.dtype), outputs)

    @torch.no_grad()
    def outputs_for(self, x: Tensor) -> Tensor:
        """Outputs on the CPU for encoded rows, computed in eval mode and in blocks of bounded size."""
        was_training = self.training
        if was_training:
            self.eval()
        try:
            size, dtype = self._predicted_rows, next(self.parameters()).dtype
            *blocks, last = x.split(size) if len(x) > size else [x]
            blocks.append(pad(last, (0, 0, 0, spare)) if (spare := -len(last) % self.row_multiple) else last)
            outputs = [self(block.to(self.device, dtype)).cpu() for block in blocks]
        finally:
            if was_training:
                self.train()
        return torch.cat(outputs)[: len(x)]

    @property
    def _predicted_rows(self) -> int:
        return self.row_multiple * max(1, self.block_rows // self.row_multiple)

    def configure_callbacks(self) -> Sequence[Callback]:
        present = callbacks_of(self.trainer)
        needed = [ExactResume, ThreadLimit, *[Deadline] * bool(timer_of(self.trainer))]
        return [kind() for kind in needed if not any(isinstance(each, kind) for each in present)]

    def plan_data(self, data: TabularDataModule) -> None:
        """Tells `data` how to encode rows for this model. Before its `setup`, that saves encoding them twice."""
        if self.schema is None:
            data.plan_features(self.predicted_quantile, self.learns_embeddings)
        else:
            data.use_schema(self.schema)

    def prepare_data(self) -> None:
        if data := self._datamodule():
            self.plan_data(data)

    def setup(self, stage: str) -> None:
        if data := self._datamodule():
            self.plan_data(data)  # `prepare_data` runs on one rank only
            self.schema = self.schema or data.schema
            sizes = self.schema.encoder.n_features, self.schema.target.n_outputs
            if not (self.n_features and self.n_outputs):
                self.build(*sizes)
            if (self.n_features, self.n_outputs) != sizes:
                raise ValueError(
                    f"{type(self).__name__} has {self.n_features} features and {self.n_outputs} outputs, "
                    f"but the data has {sizes[0]} and {sizes[1]}."
                )

    def on_fit_start(self) -> None:
        if not (self.n_features and self.n_outputs):
            raise ValueError(
                f"{type(self).__name__} cannot see the size of this data. Give it n_features and n_outputs, "
                "or fit it on one of zoo.datamodules, such as ArrayDataModule(X, y)."
            )
        self.schema = self.schema and self.schema.before_training()
        align_averages(self.trainer)

    def on_train_epoch_end(self) -> None:
        self.curve.append({"epoch": self.current_epoch, "size": self.size, **self._epoch_record})
        self._epoch_record = {}

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "val", batch_idx)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._score(batch, "test", batch_idx)

    def on_validation_epoch_end(self) -> None:
        scores = self._log_scores("val")
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._epoch_record["val_loss"] = scores["loss"]

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def predict_step(self, batch: Batch | Tensor, batch_idx: int) -> Tensor:
        """Class probabilities (rows, classes), or numbers (rows,) in the target's units."""
        x = self._as_input(batch if isinstance(batch, Tensor) else batch[0])
        expected = self.task.mean(self._batch_outputs(x, "predict", batch_idx))
        if self.n_outputs > 1:
            return expected
        return expected[:, 0] if self.schema is None else torch.from_numpy(self.decode(expected))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[CHECKPOINT_KEY] = {
            "format": FORMAT,
            "model": type(self).__name__,
            "schema": self.schema and self.schema.to_dict(),
            "curve": list(self.curve),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        migrate(checkpoint, self)
        saved = checkpoint[CHECKPOINT_KEY]
        self.curve = list(saved["curve"])
        if saved["schema"]:
            self.schema = Schema.from_dict(saved["schema"])
            if data := self._datamodule():
                data.use_schema(self.schema)

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        """What a fit in spawned processes must bring back besides the weights."""
        state: dict[str, Any] = {}
        self.on_save_checkpoint(state)
        return state

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self.on_load_checkpoint(state)

    def _as_input(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype else x.to(next(self.parameters()).dtype)

    def _loader(self, split: str) -> Any:
        loaders = self._trainer and getattr(self.trainer, f"{split}_dataloaders")
        return loaders[0] if isinstance(loaders, list | tuple) else loaders

    def _batch_outputs(self, x: Tensor, split: str, batch_idx: int) -> Tensor:
        """They are `continued` if the batch is from one of our DataModules, which can tell its rows' dates."""
        outputs: Tensor = self(x)
        loader = self._loader(split) if self.schema and self.schema.future else None
        if not isinstance(loader, Batches) or (rows := loader.raw(batch_idx)) is None or not len(rows):
            return outputs
        values = self._fitted_schema().encoder.values(rows, DataReport())
        return self.continued(outputs.cpu(), values).to(outputs.device)

    def _score(self, batch: Batch, split: str, batch_idx: int) -> None:
        x, y, weight = self.rows_of(batch)
        if self._scoreboard is None:
            full = self.trainer.state.fn != "fit"
            self._scoreboard = Scoreboard(self.task, schema_of(self).target, full)
        self._scoreboard.update(self._batch_outputs(x, split, batch_idx), y, weight)

    def _log_scores(self, split: str) -> dict[str, float]:
        board, self._scoreboard = self._scoreboard, None
        assert board is not None
        loader, data = self._loader(split), self._datamodule()
        if split == "val" and data and data.class_weight is not None and isinstance(loader, Batches):
            board.drop_class_weights(loader, own_weights(data, split))
        if self.trainer.world_size > 1:
            board.gather(loader)
        scores = board.compute()
        if not self.trainer.barebones:
            for name, value in scores.items():
                # The scores are already those of all ranks; syncing equal values only spares a warning.
                shown = name in ("loss", "accuracy", "r2")
                self.log(f"{split}_{name}", value, prog_bar=shown, sync_dist=self.trainer.world_size > 1)
        return scores

    def _datamodule(self) -> TabularDataModule | None:
        try:
            data = self.trainer.datamodule  # type: ignore[attr-defined]
        except RuntimeError:  # not attached to a Trainer
            return None
        return data if isinstance(data, TabularDataModule) else None

    def _fitted_schema(self) -> Schema:
        if self.schema is None:
            raise ValueError(
                f"This {type(self).__name__} knows no columns yet: fit it on one of zoo.datamodules."
            )
        return self.schema


def over_raw_rows(
    function: Callable[[Tensor], Tensor],
    rows: Any,
    encoder: Encoder,
    report: DataReport | None = None,
    step: int | None = None,
) -> Tensor:
    """`function` of the values of `rows`. They are read `step` at a time, so a large table is never copied whole."""
    found = DataReport() if report is None else report
    result = torch.cat([*map(function, encoder.value_blocks(as_raw(rows), found, step))])
    if report is None:
        found.warn()
    return result


def weighted_mean(values: Tensor, weight: Tensor | None) -> Tensor:
    """The mean over rows, for weights whose mean over the whole split is 1."""
    return values.mean() if weight is None else (values * weight).mean()


def schema_of(model: TabularModule) -> Schema:
    """The model's schema. One that was trained on plain tensors takes its features as they are."""
    if model.schema:
        return model.schema
    names = tuple(f"x{index}" for index in range(model.n_features))
    unscaled = Scaling(-math.inf, math.inf, 0.0, 1.0)
    encoder = Encoder(
        names, tuple(NumberColumn(name, False, unscaled, -3.0, 3.0) for name in names), {}, named=False
    )
    return Schema(encoder, Target("target", [*range(model.n_outputs)] if model.n_outputs > 1 else None))


def joined(batches: Sequence[Rows]) -> Rows:
    """The rows of all batches. A lone batch, which may be the whole table, is not copied."""
    if len(batches) == 1:
        return batches[0]
    x, y, weight = zip(*batches, strict=True)
    return Rows(torch.cat(x), torch.cat(y), None if weight[0] is None else torch.cat(weight))


def _as_vector(values: Tensor, n_rows: int) -> Tensor:
    """Any other shape would be broadcast against the outputs, and silently give a wrong loss."""
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"A batch of {n_rows} rows needs one target and weight a row, not {tuple(values.shape)}."
        )
    return values if values.ndim == 1 else values[:, 0]
