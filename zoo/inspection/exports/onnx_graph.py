"""A model and its preprocessing as an ONNX graph of raw rows.

torch traces the way from a row's values to the answer. It has no tensors of text, so nodes are then added by hand: in
front to look categories up, and behind to give the labels.
"""

import json
from copy import deepcopy
from functools import reduce
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_tensor_value_info
from onnxscript import opset20
from torch import Tensor, nn

from zoo.callbacks.checkpointing.pretrained import quietly
from zoo.datamodules import UNSEEN, Column, Encoder, Feature, Schema, Target
from zoo.datamodules.encoding.columns import CategoryColumn, DateColumn
from zoo.inspection.exports.sample import Answers, Sample, spellings
from zoo.inspection.fitted import frozen_copy
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.importances import made_up_values

_OUTPUTS = ("probabilities", "label", "prediction", "interval")
_INPUT_TYPES = {"number": TensorProto.DOUBLE, "date": TensorProto.DOUBLE, "category": TensorProto.STRING}
_TRACED_ROWS = 8
_PREFIX = "growzoo/"  # keeps the graph's own names apart from the user's


class _FromValues(nn.Module):
    """Gives the answer, and with a `coverage` also its interval."""

    def __init__(self, model: TabularModule, coverage: float | None) -> None:
        super().__init__()
        self.schema, self.coverage = schema_of(model), coverage
        self.model = frozen_copy(model, torch.float32)

    def forward(self, values: Tensor) -> tuple[Tensor, ...]:
        outputs = self.model.continued(self.model(self.schema.encoder.expand(values)), values)
        expected, target = self.model.task.mean(outputs), self.schema.target
        answer = expected if target.classes else target.numbers(expected[:, 0])
        return (
            (answer, self.model.interval_ends(values, self.coverage, outputs)) if self.coverage else (answer,)
        )


def carries(column: Column, feature: Feature) -> bool:
    """Every feature is traced from its column's values, so only the way from cells to values must be known here."""
    return column.kind in _INPUT_TYPES


def write(model: TabularModule, sample: Sample, coverage: float | None) -> bytes:
    """The graph also learns how the `sample` spells its categories."""
    schema = schema_of(model)
    proto = onnx.compose.add_prefix(_traced(model, coverage), _PREFIX)
    graph = proto.graph
    for part in (graph, *graph.node, *graph.value_info, *graph.initializer):
        del part.metadata_props[:]  # stack traces, which hold local paths
    traced = deepcopy([*graph.node])
    del graph.node[:]  # a graph lists its nodes in the order in which they run
    _read_cells(graph, schema.encoder, sample)
    graph.node.extend(traced)
    _name_answers(graph, schema.target)
    if any(node.domain == "ai.onnx.ml" for node in graph.node):
        proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    names = _input_names(schema.encoder)
    columns = [
        {"name": column.name, "kind": column.kind, "input": names.get(column.name, "rows")}
        | ({"categories": column.categories} if column.categories else {})
        | ({"zone": column.spelling.zone} if isinstance(column, DateColumn) else {})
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
    metadata |= {"coverage": json.dumps(coverage)} if coverage else {}
    helper.set_model_props(proto, metadata)
    onnx.checker.check_model(proto)
    return bytes(proto.SerializeToString())


def run(content: bytes, schema: Schema, sample: Sample) -> Answers:
    """Feeds the graph as its metadata tells a user to."""
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    metadata, cells = session.get_modelmeta().custom_metadata_map, sample.inputs(schema.encoder)
    if len(session.get_inputs()[0].shape) == 2:
        unused = np.full(len(sample.values), np.nan)
        names = json.loads(metadata["feature_names"])
        feed = {"rows": np.stack([cells.get(name, unused) for name in names], 1)}
    else:
        feed = {column["input"]: cells[column["name"]] for column in json.loads(metadata["columns"])}
    first, *others = session.run(None, feed)
    if schema.target.classes:
        return Answers(np.asarray(first, np.float64), *others)
    return Answers(np.column_stack([first, *others]), first)


def _traced(model: TabularModule, coverage: float | None) -> onnx.ModelProto:
    module, example = (
        _FromValues(model, coverage).eval(),
        made_up_values(schema_of(model).encoder, _TRACED_ROWS),
    )
    with torch.no_grad():
        module(example)  # fills the routers' caches with real tensors
    with quietly():
        program = torch.onnx.export(
            module,
            (example,),
            input_names=["values"],
            output_names=["answer", "ends"][: 1 + bool(coverage)],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            custom_translation_table={
                torch.ops.aten.log_sigmoid.default: _log_sigmoid,
                torch.ops.aten._cdist_forward.default: _manhattan,
            },
            opset_version=20,
            verbose=False,
        )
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
    """The name of each column's own input. It is empty if all columns are numbers, which go in as one matrix."""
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


def _add(graph: onnx.GraphProto, operation: str, inputs: list[Any], *outputs: str, **attributes: Any) -> str:
    """Appends a node, and returns the name of its first output, which is made up unless it is given.

    An input is the name of a value in the graph, or else a constant.
    """
    own, names = f"{_PREFIX}added {len(graph.node)}", []
    for at, each in enumerate(inputs):
        names.append(each if isinstance(each, str) else f"{own} constant {at}")
        if not isinstance(each, str):
            graph.initializer.append(numpy_helper.from_array(np.asarray(each), names[-1]))
    graph.node.append(helper.make_node(operation, names, outputs or [own], **attributes))
    return str(graph.node[-1].output[0])


def _read_cells(graph: onnx.GraphProto, encoder: Encoder, sample: Sample) -> None:
    """Replaces the graph's input by the user's, and adds the nodes that lead from those to it."""
    values, names = graph.input.pop().name, _input_names(encoder)
    if not names:
        shape: list[str | int] = ["batch", len(encoder.input_names)]
        graph.input.append(make_tensor_value_info("rows", TensorProto.DOUBLE, shape))
        used = [encoder.input_names.index(column.name) for column in encoder.columns]
        _add(graph, "Gather", ["rows", used], values, axis=1)
        return
    pieces = []
    for column in encoder.columns:
        cells = names[column.name]
        graph.input.append(make_tensor_value_info(cells, _INPUT_TYPES[column.kind], ["batch"]))
        if isinstance(column, CategoryColumn):
            cells = _look_up(graph, cells, _codes(column, sample))
        pieces.append(_add(graph, "Unsqueeze", [cells, [1]]))
    _add(graph, "Concat", pieces, values, axis=1)


def _look_up(graph: onnx.GraphProto, cells: str, codes: dict[str, float]) -> str:
    """Turns a column's text into its values. Spaces round a cell are ignored, as the model ignores them."""
    # ONNX cannot trim text, but a split with maxsplit=0 does. It gives no part for a blank cell, hence the padding.
    split = f"{_PREFIX}parts of {cells}", f"{_PREFIX}counts of {cells}"
    parts = _add(graph, "StringSplit", [cells], *split, maxsplit=0)
    table = {"keys_strings": [*codes], "values_floats": [*codes.values()], "default_float": UNSEEN}
    found = _add(graph, "LabelEncoder", [parts], domain="ai.onnx.ml", **table)
    padded = _add(graph, "Pad", [found, [0, 0, 0, 1], np.float32(codes[""])])
    first = _add(graph, "Gather", [padded, 0], axis=1)
    return _add(graph, "Cast", [first], to=TensorProto.DOUBLE)


def _codes(column: CategoryColumn, sample: Sample) -> dict[str, float]:
    """With the spellings that new rows are likely to bring: other letter cases, 7.0 for 7, and `str(None)`."""
    texts = {*column.categories, *column.keys, *(f"{key}.0" for key in column.keys if key.isdecimal())}
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    codes = spellings(column, sample, (case(text) for text in {*texts, "true", "false"} for case in cases))
    codes |= {text.strip(" "): value for text, value in codes.items()}
    is_word = any(str(cell).strip() == "None" for cell in sample.cells[column.name] if cell is not None)
    return codes if is_word else {"None": np.nan} | codes


def _name_answers(graph: onnx.GraphProto, target: Target) -> None:
    """Replaces the graph's output by the user's, and adds the nodes that lead to those."""
    (answer, *ends), classes = [each.name for each in graph.output], target.classes
    del graph.output[:]
    if not classes:
        graph.output.append(make_tensor_value_info("prediction", TensorProto.DOUBLE, ["batch"]))
        _add(graph, "Identity", [answer], "prediction")
        if ends:
            graph.output.append(make_tensor_value_info("interval", TensorProto.DOUBLE, ["batch", 2]))
            _add(graph, "Identity", ends, "interval")
        return
    alike = len({*map(type, classes)}) == 1 and np.asarray(classes).dtype.kind in "bif"
    labels = np.asarray(classes) if alike else np.array([*map(str, classes)], object)
    graph.output.append(make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", len(classes)]))
    graph.output.append(
        make_tensor_value_info("label", helper.np_dtype_to_tensor_dtype(labels.dtype), ["batch"])
    )
    _add(graph, "Identity", [answer], "probabilities")
    if target.positive is None or target.threshold is None:
        chosen = _add(graph, "ArgMax", [answer], axis=1, keepdims=0)
    else:
        risk = _add(graph, "Gather", [answer, target.positive], axis=1)
        flagged = _add(graph, "GreaterOrEqual", [risk, np.float32(target.threshold)])
        chosen = _add(graph, "Where", [flagged, target.positive, 1 - target.positive])
    _add(graph, "Gather", [labels, chosen], "label")
