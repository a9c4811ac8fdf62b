"""Reading, drawing and exporting a trained model. matplotlib and onnx load only when they are used."""

from zoo.inspection.explanations.contributions import explain
from zoo.inspection.explanations.explanation import Counterfactual, Explanation, Risk, Step
from zoo.inspection.explanations.importances import feature_importances
from zoo.inspection.exports.writing import Export, export
from zoo.inspection.overview import Overview
from zoo.inspection.rules import rules

__all__ = [
    "Counterfactual",
    "Explanation",
    "Export",
    "Overview",
    "Risk",
    "Step",
    "explain",
    "export",
    "feature_importances",
    "rules",
]
