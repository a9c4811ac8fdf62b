"""Training rows for a tree that is the head of someone else's module, and so never sees a batch of its own.

A search for splits needs inputs and targets. If the host calls the tree's `training_step`, they are what it passes.
Otherwise the targets are inferred from the gradient g of the host's loss in the tree's outputs, as pseudo-residuals
are in gradient boosting. A row's class is the one whose gradient is lowest. A row's number is its output minus g / c,
where c is the loss's mean curvature. That is exactly the target under any multiple of the squared error, and a Newton
step towards it under another loss. The tree's priors then shape only the candidates, since the loss is not its own.
"""

import math

import torch
from torch import Tensor

from zoo.callbacks import Probe
from zoo.datamodules import Rows
from zoo.models.base import Batch, TabularModule, joined

_MOST_TRIES = 24  # of a span; widening it fourfold each time covers targets of any likely scale


def rows_from_host(model: TabularModule, probe: Probe) -> tuple[Rows, float]:
    """The model's inputs and targets on the probe's batches, and the host's loss as a multiple of its own."""
    if passed := _passed_batches(model, probe):
        return joined(passed), 1.0
    (trace,) = probe.trace(model)
    if model.n_outputs > 1:
        return Rows(trace.inputs, trace.gradient.argmin(-1)), 1.0
    curvature = _mean_curvature(model, probe, float(trace.gradient.abs().mean()))
    return Rows(trace.inputs, (trace.outputs - trace.gradient / curvature)[:, 0]), curvature


def _passed_batches(model: TabularModule, probe: Probe) -> list[Rows]:
    passed: list[Rows] = []

    def record(batch: Batch, batch_idx: int = 0) -> Tensor:
        passed.append(model.rows_of([each.detach() for each in batch if each is not None]))
        return torch.zeros((), device=batch[0].device)

    with probe.trial():
        vars(model)["training_step"] = record  # the trial takes it away again
        for batch in probe.batches:
            probe.batch_loss(batch)
    return passed


def _mean_curvature(model: TabularModule, probe: Probe, mean_slope: float) -> float:
    """A finite difference of the mean gradient, across a span of the outputs as wide as a typical residual.

    The absolute error has no curvature at a point, but has some across such a span. The span and the curvature depend
    on each other, so they are found by iteration.
    """

    def gradient_at(shift: float) -> float:
        with model.register_forward_hook(lambda module, inputs, outputs: outputs + shift):
            return float(probe.trace(model)[0].gradient.mean())

    span, curvature = 1.0, 0.0
    for _ in range(_MOST_TRIES):
        last, curvature = curvature, (gradient_at(span) - gradient_at(-span)) / (2 * span)
        if not curvature > 0:
            span *= 4
        elif math.isclose(curvature, last, rel_tol=0.1) or not mean_slope:
            return last or curvature
        else:
            span = mean_slope / curvature / 2
    if not 0 < curvature < math.inf:
        raise ValueError(
            f"The loss of {type(probe.module).__name__} has no minimum in the output of its {type(model).__name__}, "
            "so there is no target to grow towards. Use a loss such as the squared or the absolute error."
        )
    return curvature
