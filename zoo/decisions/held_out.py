"""The rows that thresholds and intervals are measured on."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import DataReport, Schema, TabularDataModule
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.scoreboard import own_weights


class HeldOut(NamedTuple):
    """Rows that a model has not learnt, and its outputs. The weights are the user's, without class weights.

    Attributes:
        days: On average, how far the rows lie outside the training dates.
        split: "val", or "train" for outputs that are out of fold.
    """

    x: Tensor
    outputs: Tensor
    y: Tensor
    weight: NDArray[np.float64] | None
    days: float
    split: str

    @classmethod
    def of(cls, model: TabularModule, data: TabularDataModule) -> Self:
        """The validation rows or, for a model with folds, training rows with their out-of-fold outputs.

        Validation rows that the user gave, or that are the latest in time, are more like new rows than the training
        rows are. So those are taken even where the model has folds.
        """
        drawn_at_random = "val" not in data.source.given and data.splitter.times is None
        if model.has_folds and (drawn_at_random or not len(data.val_rows.y)):
            split, rows, (at, outputs) = "train", data.train_rows, model.out_of_fold_outputs(data)
        elif len(data.val_rows.y):
            split, rows = "val", data.val_rows
            at, outputs = torch.arange(len(rows.y)), model.outputs_for(rows.x)
        else:
            raise ValueError("No rows were held out for validation. Fit again with a val_fraction above 0.")
        schema, days = schema_of(model), 0.0
        if split == "val" and schema.future:
            values = schema.encoder.values(data.raw("val")[0], DataReport())
            outputs, days = model.continued(outputs, values), float(schema.future.days_outside(values).mean())
        weight = own_weights(data, split)
        return cls(
            rows.x[at], outputs, rows.y[at], None if weight is None else weight[at.numpy()], days, split
        )


def shared_schema(model: TabularModule, data: TabularDataModule) -> Schema:
    """The model's schema, after making sure that `data` is encoded by it."""
    schema = schema_of(model)
    data.use_schema(schema)
    data.setup()
    return schema
