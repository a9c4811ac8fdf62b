"""The costs that count the work of a forward pass on one batch: FLOPs, and latency.

Both trace the step on the probe's example, as in inference, and give each operation a term that scales with its
dimensions. For latency that is only a forecast, since kernels are less efficient at some sizes. So each total is
measured, as a ratio to the one before it.
"""

import zlib
from abc import abstractmethod
from collections.abc import Sequence

from ...cost import Cost, ParameterCount
from ...edits import Edit, submodules
from ...probing.latency import profile, time_ratio
from ...probing.probe import Probe
from ..tracing.finding import without_side_effects
from ..tracing.tally import Ledger, Term
from ..tracing.tracer import Operation, Trace, trace_inference

# What dispatch, autograd and the Trainer's loop add to a step on one CPU core, in FLOPs of a forward pass.
_OVERHEAD_OF_AN_OPERATION, _OVERHEAD_OF_A_STEP = 5e5, 2e7


class Work(Cost):
    """The work of the step of `probe`, except that of the modules that `parameters` excludes.

    Args:
        totals: The totals that are known, by a hash of the model's shapes. It is added to. A total never changes, so a
            budget keeps its meaning when the run is resumed, or when the batch or the machine's load is another.
    """

    def __init__(self, probe: Probe, parameters: ParameterCount, totals: dict[int, int]) -> None:
        self.probe, self.parameters, self._totals = probe, parameters, totals
        self._scale = 1.0
        self._ledger: tuple[int, object, Ledger] | None = None

    def total(self, edit: Edit = ()) -> int:
        if (key := self._key(edit)) not in self._totals:
            with without_side_effects(self.probe):
                self._totals[key] = round(self.total() * self._ratio(edit)) if edit else self.ledger().total
        return self._totals[key]

    def ledger(self) -> Ledger:
        key, example = self._key(()), self.probe.example
        if self._ledger is None or self._ledger[0] != key or self._ledger[1] is not example:
            with without_side_effects(self.probe):
                trace, operations = self._traced()
                terms = self._terms(operations)
            if not (found := sum(term.cost for term in terms)):
                raise ValueError(
                    f"The step of {type(self.probe.module).__name__} has no {self.unit} to count."
                )
            total = self._totals.setdefault(key, round(found * self._scale))
            self._scale = total / found
            terms = [Term(module, rate * self._scale, dims) for module, rate, dims in terms]
            self._ledger = key, example, Ledger(total, terms, trace.tensors)
        return self._ledger[2]

    def _key(self, edit: Edit) -> int:
        return sum(zlib.crc32(str(shape).encode()) for shape in self.parameters.shapes(edit))

    def _traced(self) -> tuple[Trace, list[Operation]]:
        trace, apart = trace_inference(self.probe), submodules(self.parameters.excluded)
        return trace, [each for each in trace.operations if each.module not in apart]

    @abstractmethod
    def _terms(self, operations: Sequence[Operation]) -> list[Term]: ...

    @abstractmethod
    def _ratio(self, edit: Edit) -> float:
        """The work after `edit`, over the present work."""


class Flops(Work):
    """Counts two for each multiplication in matrix products, convolutions and attention."""

    unit = "FLOPs"

    def _terms(self, operations: Sequence[Operation]) -> list[Term]:
        return [Term(each.module, each.flops, each.dims) for each in operations if each.flops]

    def _ratio(self, edit: Edit) -> float:
        now = self.ledger().total / self._scale
        with self.probe.inference_trial(edit):
            return sum(term.cost for term in self._terms(self._traced()[1])) / now


class Latency(Work):
    """Times each operation. What is left of the pass's time is overhead, which only the removal of a block saves."""

    unit = "nanoseconds"
    tolerance = 0.03  # about the noise of a timing, which another cut would only chase

    def _terms(self, operations: Sequence[Operation]) -> list[Term]:
        total, by_signature = profile(self.probe, self.parameters.excluded)
        seconds = [by_signature.get(each.signature, 0.0) for each in operations]
        # Timed one by one, operations that would overlap on a GPU take longer in all.
        scale = 1e9 * total / max(total, sum(seconds))
        overhead = (1e9 * total - scale * sum(seconds)) / len(operations)
        return [Term(each.module, overhead, ()) for each in operations] + [
            Term(each.module, scale * own / max(Term(each.module, 1, each.dims).cost, 1), each.dims)
            for each, own in zip(operations, seconds, strict=True)
        ]

    def _ratio(self, edit: Edit) -> float:
        return time_ratio(self.probe, edit, self.parameters.excluded)


class StepWork(Flops):
    """Forecasts a training step's time, in FLOPs of its forward pass. Unlike a timing, it is the same in every run."""

    def _terms(self, operations: Sequence[Operation]) -> list[Term]:
        overheads = [Term(each.module, _OVERHEAD_OF_AN_OPERATION, ()) for each in operations]
        return [*super()._terms(operations), *overheads, Term(self.probe.module, _OVERHEAD_OF_A_STEP, ())]
