"""A model and its preprocessing as an ONNX graph of raw rows.

torch exports the path from a row's values to the answer. What it has no tensors for, text, is added round it.
"""

import json
import logging
import warnings
from copy import deepcopy
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from onnxscript import opset20
from torch import Tensor, nn

from zoo.datamodules import MISSING, UNSEEN, Column, Encoder, Schema, Target
from zoo.models.base import TabularModule, schema_of

_OUTPUTS = ("probabilities", "label", "prediction")
_PREFIX = "growzoo/"  # keeps the graph's own names apart from the user's


class _FromValues(nn.Module):
    def __init__(self, model: TabularModule) -> None:
        super().__init__()
        self.schema = schema_of(model)
        # The copy shares no Trainer, and may be moved and cast.
        self.model = deepcopy(model).to("cpu", torch.float32)
        # As tensors, since the exporter would round plain numbers to float32.
        self.scale, self.mean = torch.tensor(
            [self.schema.target.scale, self.schema.target.origin], dtype=torch.float64
        )

    def forward(self, values: Tensor) -> Tensor:
        expected = self.model.task.mean(self.model(self.schema.encoder.expand(values)))
        return expected if self.schema.target.classes else expected[:, 0].double() * self.scale + self.mean


def build(model: TabularModule, values: Tensor) -> bytes:
    """`values` (rows, columns) are an example to trace with."""
    schema = schema_of(model)
    proto = onnx.compose.add_prefix(_traced(model, values), _PREFIX)
    graph = proto.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # stack traces, with this machine's paths
    nodes = [*_read_cells(graph, schema.encoder), *graph.node, *_name_answers(graph, schema)]
    nodes = [deepcopy(node) for node in nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    if any(node.domain == "ai.onnx.ml" for node in nodes):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    names = _input_names(schema.encoder)
    columns = [
        {"name": column.name, "kind": column.kind, "input": names.get(column.name, "rows")}
        | ({"categories": column.categories} if column.categories else {})
        for column in schema.encoder.columns
    ]
    metadata = {
        "model": type(model).__name__,
        "target": schema.target.name,
        "labels": json.dumps(schema.target.classes),
        "feature_names": json.dumps(schema.encoder.input_names),
        "columns": json.dumps(columns),
    }
    metadata |= {name: json.dumps(value) for name, value in schema.target.threshold_record().items()}
    helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    return bytes(proto.SerializeToString())


def run(content: bytes, encoder: Encoder, values: Tensor) -> NDArray[np.float64]:
    """The graph's probabilities or numbers (rows, outputs), fed the raw rows that these values stand for."""
    frame, feed = encoder.frame(values), {}
    if names := _input_names(encoder):
        for column, own in zip(encoder.columns, values.T.numpy(), strict=True):
            text = column.kind == "category"
            feed[names[column.name]] = frame[column.name].fillna("").to_numpy(object) if text else own.copy()
    else:
        feed["rows"] = frame.reindex(columns=encoder.input_names).to_numpy(np.float64)
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return np.asarray(session.run(None, feed)[0], np.float64).reshape(len(values), -1)


def _traced(model: TabularModule, values: Tensor) -> onnx.ModelProto:
    module, example = _FromValues(model).eval(), values[:8].contiguous()
    with torch.no_grad():
        module(example)  # fills the routers' caches with real tensors
    quiet = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (example,),
                input_names=["values"],
                output_names=["answer"],
                dynamic_shapes=[{0: torch.export.Dim("batch")}],
                custom_translation_table={
                    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
                    torch.ops.aten._cdist_forward.default: _manhattan,
                },
                opset_version=20,
                verbose=False,
            )
    finally:
        logging.disable(quiet)
    assert program is not None
    return program.model_proto


def _log_sigmoid(logits: Any) -> Any:
    """torch would write Log(Sigmoid(x)), which is minus infinity behind a sharp gate."""
    return opset20.Neg(opset20.Softplus(opset20.Neg(logits)))


def _manhattan(first: Any, second: Any, p: float, compute_mode: int | None = None) -> Any:
    """`cdist` with p = 1, which torch cannot export. A feature at a time, so that no 3-D tensor is made."""
    assert p == 1
    second = opset20.Transpose(second)
    features: list[Any] = [[at] for at in range(first.shape[1])]
    gaps = (
        opset20.Abs(opset20.Sub(opset20.Gather(first, at, axis=1), opset20.Gather(second, at, axis=0)))
        for at in features
    )
    return reduce(opset20.Add, gaps)


def _input_names(encoder: Encoder) -> dict[str, str]:
    """Each column's own input. There are none where one matrix can hold the rows, since they are all numbers."""
    numbers = all(column.kind == "number" for column in encoder.columns)
    if numbers and (not encoder.named or {*encoder.left_out.values()} <= {"constant", "empty"}):
        return {}
    names: dict[str, str] = {}
    for column in encoder.columns:
        name = column.name
        while not name or name in _OUTPUTS or name in names.values() or name.startswith(_PREFIX):
            name = f"_{name}"
        names[column.name] = name
    return names


def _constant(graph: onnx.GraphProto, name: str, value: Any) -> str:
    name = f"{_PREFIX}constant {name}"  # torch names a value after its operation, such as floor
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return name


def _read_cells(graph: onnx.GraphProto, encoder: Encoder) -> list[onnx.NodeProto]:
    """Replaces the graph's input by the user's, and returns the nodes that lead from those to it."""
    values, names = graph.input.pop().name, _input_names(encoder)
    if not names:
        shape: list[str | int] = ["batch", len(encoder.input_names)]
        graph.input.append(helper.make_tensor_value_info("rows", TensorProto.DOUBLE, shape))
        used = _constant(
            graph, "used columns", [encoder.input_names.index(each.name) for each in encoder.columns]
        )
        return [helper.make_node("Gather", ["rows", used], [values], axis=1)]
    nodes, pieces, axis = [], [], _constant(graph, "column axis", [1])
    for at, column in enumerate(encoder.columns):
        cells, piece = names[column.name], f"{_PREFIX}column {at}"
        kind = TensorProto.STRING if column.kind == "category" else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(cells, kind, ["batch"]))
        if column.kind == "category":
            codes = _codes(column)
            table: dict[str, Any] = {
                "keys_strings": [*codes],
                "values_floats": [*codes.values()],
                "default_float": UNSEEN,
            }
            nodes.append(
                helper.make_node("LabelEncoder", [cells], [f"{piece} code"], domain="ai.onnx.ml", **table)
            )
            nodes.append(
                helper.make_node("Cast", [f"{piece} code"], [f"{piece} value"], to=TensorProto.DOUBLE)
            )
            cells = f"{piece} value"
        nodes.append(helper.make_node("Unsqueeze", [cells, axis], [piece]))
        pieces.append(piece)
    return [*nodes, helper.make_node("Concat", pieces, [values], axis=1)]


def _codes(column: Column) -> dict[str, float]:
    """A graph can only look a string up, so it gets the encoder's answer for each likely spelling of a category."""
    texts = {*column.categories, *column.keys, *(f"{key}.0" for key in column.keys if key.isdecimal())}
    texts |= {"true", "false"}
    spellings = sorted(
        {
            each
            for text in texts
            for each in (text, text.lower(), text.upper(), text.title(), text.capitalize())
        }
    )
    known = {
        text: float(code) for text, code in zip(spellings, column.codes(spellings), strict=True) if code >= 0
    }
    gaps = [text for text in (*MISSING, "None") if text not in column.categories]
    return known | dict.fromkeys(gaps, np.nan)


def _name_answers(graph: onnx.GraphProto, schema: Schema) -> list[onnx.NodeProto]:
    """Replaces the graph's output by the user's, and returns the nodes that lead to those."""
    answer, classes = graph.output.pop().name, schema.target.classes
    if not classes:
        graph.output.append(helper.make_tensor_value_info("prediction", TensorProto.DOUBLE, ["batch"]))
        if schema.target.floor is None:
            return [helper.make_node("Identity", [answer], ["prediction"])]
        return [
            helper.make_node("Max", [answer, _constant(graph, "floor", schema.target.floor)], ["prediction"])
        ]
    alike = len({*map(type, classes)}) == 1 and np.asarray(classes).dtype.kind in "bif"
    labels = np.asarray(classes) if alike else np.array([*map(str, classes)], object)
    graph.output.append(
        helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", len(classes)])
    )
    graph.output.append(
        helper.make_tensor_value_info("label", helper.np_dtype_to_tensor_dtype(labels.dtype), ["batch"])
    )
    return [
        helper.make_node("Identity", [answer], ["probabilities"]),
        *_choose_class(graph, schema.target, answer, f"{_PREFIX}best class"),
        helper.make_node(
            "Gather", [_constant(graph, "class labels", labels), f"{_PREFIX}best class"], ["label"]
        ),
    ]


def _choose_class(
    graph: onnx.GraphProto, target: Target, probabilities: str, chosen: str
) -> list[onnx.NodeProto]:
    if target.positive is None or target.threshold is None:
        return [helper.make_node("ArgMax", [probabilities], [chosen], axis=1, keepdims=0)]
    positive = _constant(graph, "positive class", target.positive)
    other = _constant(graph, "other class", 1 - target.positive)
    threshold = _constant(graph, "threshold", np.float32(target.threshold))
    risk, flagged = f"{_PREFIX}risk", f"{_PREFIX}flagged"
    return [
        helper.make_node("Gather", [probabilities, positive], [risk], axis=1),
        helper.make_node("GreaterOrEqual", [risk, threshold], [flagged]),
        helper.make_node("Where", [flagged, positive, other], [chosen]),
    ]
