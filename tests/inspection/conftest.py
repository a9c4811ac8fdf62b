from functools import cache

import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

from tests.helpers import quiet_trainer
from tests.inspection.tables import messy_table
from zoo import SoftDecisionTree
from zoo.datamodules import TableDataModule

# Each export to ONNX would build torch's table of operators again, which takes half a second.
ONNXRegistry.from_torchlib = staticmethod(cache(ONNXRegistry.from_torchlib))


def _fitted(target):
    torch.manual_seed(0)
    other = "amount" if target == "status" else "status"
    model, data = SoftDecisionTree(depth=3), TableDataModule(messy_table().drop(columns=other), target)
    quiet_trainer(max_epochs=3).fit(model, data)
    return model, data


@pytest.fixture(scope="session")
def classifier():
    """A tree of eight leaves on the messy table, and its data. Do not change them."""
    return _fitted("status")


@pytest.fixture(scope="session")
def regressor():
    return _fitted("amount")


@pytest.fixture(params=["classifier", "regressor"])
def fitted(request):
    return request.getfixturevalue(request.param)
