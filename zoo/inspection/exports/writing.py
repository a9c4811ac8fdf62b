"""Writing a model for use elsewhere. An export is run on sample rows before it is written."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import UNSEEN, Encoder, Target
from zoo.inspection import wording
from zoo.inspection.explanations.importances import made_up_values
from zoo.inspection.exports import tree_json, tree_python
from zoo.models.base import TabularModule, schema_of
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.hard_tree import score
from zoo.options import one_of
from zoo.output import whole_file

_MADE_UP_ROWS = 256
# A row on the very boundary of a hard gate or of a neighbourhood may fall either way.
_MOST_STRAYS, _STRAY = 0.01, 1e-3


@dataclass(frozen=True)
class Export:
    """How an export fared on its sample rows.

    Attributes:
        difference: The largest gap to what was exported (the model, or its hard tree): in a probability, or in
            standard deviations of a numeric target.
        agreement: With the model: the share of equal labels, or the R².
        made_up: Whether `agreement` is on made-up rows, since none were given.
    """

    path: Path
    n_rows: int
    difference: float
    agreement: float
    made_up: bool

    def __str__(self) -> str:
        rows = wording.counted(self.n_rows, "made-up rows" if self.made_up else "rows")
        source = "model" if self.path.suffix.lower() == ".onnx" else "hard tree"
        return (
            f"Wrote {self.path}. On {rows}, its agreement with the model is {self.agreement:.3f}, and it differs "
            f"from the {source} by at most {self.difference:.2g}."
        )


def export(model: TabularModule, path: str | os.PathLike[str], rows: Any = None) -> Export:
    """Writes any model as .onnx, or a soft tree's hard form as .json or .py, whole or not at all.

    Args:
        rows: Raw rows to try the export on. Made-up ones, with missing cells and new categories, are tried too.
    """
    path, schema = Path(path), schema_of(model)
    suffix = one_of("The file's suffix", path.suffix.lower(), (".onnx", ".json", ".py"))
    encoder, target = schema.encoder, schema.target
    values = _awkward_values(encoder)
    counted = len(values)
    if rows is not None:
        given = encoder.values(rows)
        values, counted = torch.cat([given, values]), len(given)
    frame = encoder.frame(values)
    outputs = model.task.mean(model.outputs_for_raw(frame, encoder))
    answers = outputs.double().numpy() if target.classes else target.decode(outputs)
    if suffix == ".onnx":
        if absent := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
            raise ValueError(
                f"An ONNX export needs {', '.join(absent)}: pip install onnx onnxscript onnxruntime"
            )
        from zoo.inspection.exports import onnx_graph

        content, expected = onnx_graph.build(model, values), answers
        got = onnx_graph.run(content, encoder, values)
    elif isinstance(model, SoftDecisionTree):
        tree, form = model.to_hard_tree(), tree_json if suffix == ".json" else tree_python
        text, expected = form.write(tree), tree.leaves[tree.apply(frame)]
        content, got = text.encode(), form.run(text, schema, frame)
    else:
        raise ValueError(
            f"Only a SoftDecisionTree has a {suffix} form. Export this {type(model).__name__} as .onnx."
        )
    gaps = np.abs(got - expected).max(1) / target.scale
    if (strays := int((~(gaps <= _STRAY)).sum())) > _MOST_STRAYS * len(gaps) or np.isnan(gaps).any():
        raise ValueError(
            f"{path} was not written: it answers otherwise on {strays} of {len(gaps)} sample rows."
        )
    agreement = score(target, _labels(target, answers[:counted]), _labels(target, got[:counted]))
    with whole_file(path) as partial:
        partial.write_bytes(content)
    return Export(path, counted, float(gaps.max()), agreement, rows is None)


def _awkward_values(encoder: Encoder) -> Tensor:
    values = made_up_values(encoder, _MADE_UP_ROWS)
    for at, column in enumerate(encoder.columns):
        if column.kind == "category":
            values[(2 * at) % len(values), at] = UNSEEN
        values[(2 * at + 1) % len(values), at] = torch.nan
    return values


def _labels(target: Target, expected: NDArray[Any]) -> NDArray[Any]:
    return target.decode(torch.from_numpy(expected.argmax(1))) if target.classes else expected[:, 0]
