"""Writing a model for use elsewhere. An export is run on sample rows before it is written."""

import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.datamodules import UNSEEN, DataReport, Encoder, Target
from zoo.importances import made_up_values
from zoo.inspection import wording
from zoo.inspection.exports import tree_json, tree_python
from zoo.inspection.fitted import Fitted, module_of
from zoo.models.base import schema_of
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
        path: The file that was written.
        n_rows: How many rows `agreement` is on.
        difference: The largest gap to what was exported (the model, or its hard tree): in a probability, or in
            standard deviations of a numeric target.
        agreement: With the model: the share of equal labels, or the R².
        made_up: Whether `agreement` is on made-up rows, since none were given.
        scores: Where the rows had labels, each measure's value for the model and for the export. Labels can agree
            while the probabilities rank the rows far worse.

    Example:
        >>> print(Export(Path("a.py"), 50, 0.0, 0.98, False, {"accuracy": (0.96, 0.94)}))
        Wrote a.py. On 50 rows, its agreement with the model is 0.980, and it differs from the hard tree by at most 0.
        accuracy: model 0.960, export 0.940
    """

    path: Path
    n_rows: int
    difference: float
    agreement: float
    made_up: bool
    scores: dict[str, tuple[float, float]] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = wording.counted(self.n_rows, "made-up rows" if self.made_up else "rows")
        source = "model" if self.path.suffix.lower() == ".onnx" else "hard tree"
        return (
            f"Wrote {self.path}. On {rows}, its agreement with the model is {self.agreement:.3f}, and it differs "
            f"from the {source} by at most {self.difference:.2g}."
        ) + "".join(
            f"\n{name}: model {model:.3f}, export {own:.3f}" for name, (model, own) in self.scores.items()
        )


def export(model: Fitted, path: str | os.PathLike[str], rows: Any = None, labels: Any = None) -> Export:
    """Writes any model as .onnx, or a soft tree's hard form as .json or .py, whole or not at all.

    Args:
        rows: Raw rows to try the export on. Made-up ones, with missing cells and new categories, are tried too.
        labels: Those of `rows`, to score both the model and the export on.
    """
    model = module_of(model)
    path, schema = Path(path), schema_of(model)
    suffix = one_of("The file's suffix", path.suffix.lower(), (".onnx", ".json", ".py"))
    encoder, target = schema.encoder, schema.target
    values = _awkward_values(encoder)
    counted = len(values)
    if rows is not None:
        given = encoder.values(rows, DataReport())
        values, counted = torch.cat([given, values]), len(given)
    frame = encoder.frame(values)
    outputs = model.task.mean(model.outputs_for_raw(frame, encoder, DataReport()))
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
        text, expected = form.write(tree), tree.leaves[tree.apply(frame, DataReport())]
        content, got = text.encode(), form.run(text, schema, frame)
    else:
        raise ValueError(
            f"Only a SoftDecisionTree has a {suffix} form. Export this {type(model).__name__} as .onnx."
        )
    gaps = np.abs(got - expected).max(1) / (target.scale or 1.0)
    if (strays := int((~(gaps <= _STRAY)).sum())) > _MOST_STRAYS * len(gaps) or np.isnan(gaps).any():
        raise ValueError(
            f"{path} was not written: it answers otherwise on {strays} of {len(gaps)} sample rows."
        )
    agreement = score(target, _labels(target, answers[:counted]), _labels(target, got[:counted]))
    scores = {}
    if rows is not None and labels is not None:
        of_model, of_export = (_scores(target, labels, each[:counted]) for each in (answers, got))
        scores = {name: (value, of_export[name]) for name, value in of_model.items()}
    with whole_file(path) as partial:
        partial.write_bytes(content)
    return Export(path, counted, float(gaps.max()), agreement, rows is None, scores)


def _awkward_values(encoder: Encoder) -> Tensor:
    values = made_up_values(encoder, _MADE_UP_ROWS)
    for at, column in enumerate(encoder.columns):
        if column.kind == "category":
            values[(2 * at) % len(values), at] = UNSEEN
        values[(2 * at + 1) % len(values), at] = torch.nan
    return values


def _scores(target: Target, labels: Any, expected: NDArray[Any]) -> dict[str, float]:
    from sklearn.metrics import average_precision_score

    fit = score(target, np.asarray(labels), _labels(target, expected))
    if not target.classes:
        return {"R²": fit}
    truth = target.encode(labels).numpy()
    present, counts = np.unique(truth, return_counts=True)
    # Of two classes the rarer is the one that matters, and of more, each counts alike.
    ranked = present[[counts.argmin()]] if target.n_outputs == 2 else present
    return {
        "accuracy": fit,
        "log loss": float(-np.log(expected[np.arange(len(truth)), truth].clip(1e-15)).mean()),
        "average precision": float(
            np.mean([average_precision_score(truth == each, expected[:, each]) for each in ranked])
        ),
    }


def _labels(target: Target, expected: NDArray[Any]) -> NDArray[Any]:
    return target.predict(torch.from_numpy(expected)) if target.classes else expected[:, 0]
