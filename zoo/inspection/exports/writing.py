"""Writing a model for use elsewhere. Before a file is written, it is run on sample rows and compared with the model.

Each format is a module with three functions: `carries` says whether it can compute a feature, `write` gives the
file's content, and `run` answers for a `Sample` from that content alone, as a user's program would.
"""

import math
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from zoo.callbacks.options import one_of
from zoo.datamodules import DataReport, Schema, Target
from zoo.inspection import wording
from zoo.inspection.exports import tree_json, tree_python
from zoo.inspection.exports.sample import Answers, Sample
from zoo.inspection.fitted import Fitted, module_of
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.metrics import METRICS, Predictions, score
from zoo.models.soft_tree import SoftDecisionTree
from zoo.output import counted, write_file

# Up to 1% of the rows may differ by over 0.001, since one on the very boundary of a hard gate may fall either way.
_MOST_MISMATCHED, _TOLERANCE = 0.01, 1e-3
_COVERAGE = 0.9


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
        scores: Where the rows had labels, each measure's value for the model and for the export. A hard tree can
            give the model's labels and yet rank the rows far worse.
        converted: The columns whose cells the file cannot take as they are written, so that its caller must convert
            them. Each has one such cell, and what the file was given in its place.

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
    converted: dict[str, tuple[Any, Any]] = field(default_factory=dict)

    def __str__(self) -> str:
        rows = counted(self.n_rows, "made-up rows" if self.made_up else "rows")
        source = "model" if self.path.suffix.lower() == ".onnx" else "hard tree"
        lines = [
            f"Wrote {self.path}. On {rows}, its agreement with the model is {self.agreement:.3f}, and it differs "
            f"from the {source} by at most {self.difference:.2g}.",
            *(f"{name}: model {model:.3f}, export {own:.3f}" for name, (model, own) in self.scores.items()),
        ]
        if self.converted:
            dates = "ISO text" if self.path.suffix.lower() == ".py" else "days since 1970-01-01"
            lines.append(
                "The file cannot read these columns as they are written. Convert them first, as this check did: "
                f"to plain numbers, and dates to {dates}."
            )
        for name, (cell, given) in self.converted.items():
            shown = repr(given) if isinstance(given, str) else f"{given:.12g}"
            lines.append(f"  {wording.name(name)}: {str(cell)[:60]!r} to {shown}")
        return "\n".join(lines)


def export(
    model: Fitted,
    path: str | os.PathLike[str],
    rows: Any = None,
    labels: Any = None,
    weights: Any = None,
    *,
    coverage: float | None = None,
) -> Export:
    """Writes any model as .onnx, or a soft tree's hard form as .json or .py, whole or not at all.

    Args:
        rows: Raw rows. The file is run on their cells as they are, and on made-up rows with missing cells and new
            categories.
        labels, weights: Those of `rows`, to score both the model and the export on.
        coverage: That of the intervals in an ONNX file. By default 0.9, if the model has such intervals.
    """
    model, path = module_of(model), Path(path)
    schema = schema_of(model)
    encoder, target = schema.encoder, schema.target
    given = rows if isinstance(rows, Sample | None) else Sample.of(encoder, rows)
    suffix = one_of("The file's suffix", path.suffix.lower(), (".onnx", ".json", ".py"))
    form = _format(suffix, model)
    made_up, coverage = Sample.made_up(encoder), _coverage(schema, suffix, coverage)
    samples = [made_up] if given is None else [given, made_up]
    of_model = [_answers(model, each, coverage) for each in samples]
    if isinstance(model, SoftDecisionTree) and suffix != ".onnx":
        tree = model.to_hard_tree()
        content = form.write(tree, samples[0]).encode()
        wanted = [tree.leaves[tree.apply(each.rows, DataReport())] for each in samples]
    else:
        content, wanted = form.write(model, samples[0], coverage), [each.expected for each in of_model]
    of_file = [form.run(content, schema, each) for each in samples]
    gaps = np.abs(np.concatenate([each.expected for each in of_file]) - np.concatenate(wanted)).max(1)
    gaps /= target.scale or 1.0
    mismatched = int((~(gaps <= _TOLERANCE)).sum())
    if mismatched > _MOST_MISMATCHED * len(gaps) or np.isnan(gaps).any():
        raise ValueError(
            f"{path} was not written: it answers otherwise on {mismatched} of {len(gaps)} sample rows."
        )
    agreement = score(target, of_model[0].predictions, of_file[0].predictions)
    scores = _scores(target, labels, weights, of_model[0], of_file[0]) if given and labels is not None else {}
    write_file(path, content)
    n_rows, converted = len(samples[0].values), given.converted if given else {}
    return Export(path, n_rows, float(gaps.max()), agreement, given is None, scores, converted)


def _format(suffix: str, model: TabularModule) -> ModuleType:
    """The module that can `write` and `run` such a file. Raises ValueError if the file cannot hold this model."""
    form: ModuleType = tree_json if suffix == ".json" else tree_python
    if suffix == ".onnx":
        if absent := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
            raise ValueError(
                f"An ONNX export needs {', '.join(absent)}: pip install onnx onnxscript onnxruntime"
            )
        from zoo.inspection.exports import onnx_graph as form
    elif not isinstance(model, SoftDecisionTree):
        raise ValueError(
            f"Only a SoftDecisionTree has a {suffix} form. Export this {type(model).__name__} as .onnx."
        )
    encoder = schema_of(model).encoder
    for feature in encoder.features:
        if not form.carries(encoder.columns[feature.column], feature):
            raise ValueError(
                f"A {suffix} file cannot compute {feature.name!r}. Train with {feature.column_name!r} under ignore."
            )
    return form


def _coverage(schema: Schema, suffix: str, given: float | None) -> float | None:
    if given is None:
        has_them = suffix == ".onnx" and schema.intervals and schema.intervals.can_cover(_COVERAGE)
        return _COVERAGE if has_them else None
    if suffix != ".onnx":
        raise ValueError(f"A {suffix} file cannot hold intervals. Export the model as .onnx.")
    schema.require_intervals("Fit it with validation rows, or with intervals=True.").factor(given)
    return given


def _answers(model: TabularModule, sample: Sample, coverage: float | None) -> Answers:
    schema = schema_of(model)
    outputs = model.outputs_for_raw(sample.rows, schema.encoder, DataReport())
    means = model.task.mean(outputs)
    expected = means.double().numpy() if schema.target.classes else schema.target.decode(means)
    if coverage:
        ends = model.interval_ends(torch.from_numpy(sample.values), coverage, outputs)
        expected = np.column_stack([expected, ends.numpy()])
    return Answers(expected, schema.target.predict(means))


def _scores(
    target: Target, labels: Any, weights: Any, of_model: Answers, of_file: Answers
) -> dict[str, tuple[float, float]]:
    weights = None if weights is None else np.asarray(weights, np.float64)
    model, file = (
        Predictions.of(target, torch.from_numpy(each.expected), target.encode(labels), weights)
        if target.classes
        else Predictions.of_labels(target, labels, each.predictions, weights)
        for each in (of_model, of_file)
    )
    names = ("accuracy", "log_loss", "average_precision") if target.classes else ("r2",)
    scores = {METRICS[name].label: (METRICS[name](model), METRICS[name](file)) for name in names}
    return {label: pair for label, pair in scores.items() if not math.isnan(pair[0])}
