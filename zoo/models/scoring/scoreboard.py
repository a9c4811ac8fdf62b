"""A model's scores on its held-out rows, as the Trainer logs them: from any device, and over all processes."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DistributedSampler
from torchmetrics.utilities.distributed import gather_all_tensors

from zoo.datamodules import Batches, Rows, TabularDataModule, Target
from zoo.models.objectives.task import Task
from zoo.models.scoring.metrics import LEAST_PROBABILITY, Array, Predictions, metrics_of


class Scoreboard:
    """Collects the rows of one validation or test run on their device, and scores them on the CPU at its end.

    The "loss" counts rows by the weights in their batches, as training does. The other scores are those of
    `metrics_of`. Unless they are `full`, no class probabilities are kept.
    """

    def __init__(self, task: Task, target: Target, full: bool = True) -> None:
        self._task, self._target, self._full = task, target, full
        self._columns: dict[str, list[Tensor]] = defaultdict(list)

    def update(self, outputs: Tensor, y: Tensor, weight: Tensor | None) -> None:
        columns = {"y": y, "loss": self._task.losses(outputs, y)}
        if self._target.classes is None or self._full:
            columns["outputs"] = outputs
        else:
            columns["predicted"] = self._target.choose(self._task.mean(outputs))
        if weight is not None:
            columns["weight"] = weight
        for name, values in columns.items():
            # Copied, since a loader or a CUDA graph may reuse its buffer.
            self._columns[name].append(values.detach().clone())

    def gather(self, loader: Any) -> None:
        """Takes in the rows of all processes, but not those that a `DistributedSampler` repeated to even them out."""
        batches = getattr(loader, "batch_sampler", None)
        sampler, n_rows = getattr(loader if batches is None else batches, "sampler", None), None
        if isinstance(sampler, DistributedSampler):
            n_rows = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))  # type: ignore[arg-type]
        for name, pieces in self._columns.items():
            self._columns[name] = gather_all_tensors(torch.cat(pieces)[:n_rows])

    def drop_class_weights(self, loader: Batches, own: Array | None) -> None:
        """Makes every score but the loss count rows by the user's `own` weights, given for all of `loader`'s rows."""
        weight = torch.ones(loader.n_rows) if own is None else torch.from_numpy(own / own.mean()).float()
        shares = Batches(
            Rows(weight, weight), loader.batch_size, rank=loader.rank, world_size=loader.world_size
        )
        seen = zip(shares, self._columns["y"], strict=False)  # the Trainer may have stopped short of the end
        self._columns["own_weight"] = [batch[0].to(y.device) for batch, y in seen]

    def compute(self) -> dict[str, float]:
        columns = {name: torch.cat(pieces).cpu() for name, pieces in self._columns.items()}
        weight, own_weight = (
            columns[name].double().numpy() if name in columns else None for name in ("weight", "own_weight")
        )
        if "outputs" in columns:
            expected = self._task.mean(columns["outputs"].double())
            rows = Predictions.of(self._target, expected, columns["y"], weight)
        else:
            rows = Predictions(columns["y"].numpy(), columns["predicted"].numpy(), weight)
        losses = columns["loss"].double().numpy()
        loss = rows.mean(np.minimum(losses, -math.log(LEAST_PROBABILITY)) if self._target.classes else losses)
        if own_weight is not None:
            rows = replace(rows, weight=own_weight)
        return {"loss": loss} | {each.name: each(rows) for each in metrics_of(self._task, self._full)}


def own_weights(data: TabularDataModule, split: str) -> Array | None:
    """The user's weights of a split's rows, without class weights. None if they are all equal."""
    weights = None if data.source.weights is None else data.source.weights[data.indices[split]]
    return weights if weights is not None and (weights != weights[:1]).any() else None


def scores_of(
    task: Task, target: Target, outputs: Tensor, y: Tensor, weight: Array | None
) -> dict[str, float]:
    """The scores that these rows define, under the user's own `weight`."""
    board = Scoreboard(task, target)
    board.update(outputs, y, None if weight is None else torch.from_numpy(weight))
    return {name: value for name, value in board.compute().items() if not math.isnan(value)}
