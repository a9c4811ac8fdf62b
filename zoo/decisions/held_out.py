"""The rows that thresholds and intervals are measured on."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import DataReport, Schema, TabularDataModule
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoreboard import own_weights


class HeldOut(NamedTuple):
    """Rows that a model has not learnt, and its outputs. The weights are the user's, without class weights.

    Attributes:
        days: On average, how far the rows lie outside the training dates.
    """

    x: Tensor
    outputs: Tensor
    y: Tensor
    weight: NDArray[np.float64] | None
    days: float

    @classmethod
    def of(cls, model: TabularModule, data: TabularDataModule) -> Self:
        """The validation rows or, for a model with folds, all training rows with their out-of-fold outputs.

        Validation rows that the user gave, or that are the latest in time, are more like new rows than the training
        rows are. So those are taken even where the model has folds.
        """
        drawn_at_random = "val" not in data.source.given and data.splitter.times is None
        if model.has_folds and (drawn_at_random or not len(data.val_rows.y)):
            split, rows, outputs = "train", data.train_rows, model.out_of_fold_outputs(data)
        elif len(data.val_rows.y):
            split, rows, outputs = "val", data.val_rows, model.outputs_for(data.val_rows.x)
        else:
            raise ValueError("No rows were held out for validation. Fit again with a val_fraction above 0.")
        schema, days = schema_of(model), 0.0
        if split == "val" and schema.future:
            values = schema.encoder.values(data.raw("val")[0], DataReport())
            outputs, days = model.continued(outputs, values), float(schema.future.days_outside(values).mean())
        return cls(rows.x, outputs, rows.y, own_weights(data, split), days)


def shared_schema(model: TabularModule, data: TabularDataModule) -> Schema:
    """The model's schema, after making sure that `data` is encoded by it."""
    schema = schema_of(model)
    data.use_schema(schema)
    data.setup()
    return schema
