"""Timing the forward pass of a module's step on one batch: in all, for each operation, and beside an edited model.

Clocks drift with a machine's load, so two models are compared by the ratios of runs that take turns.
"""

import math
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from statistics import median, stdev
from time import perf_counter
from typing import Any

import torch
from torch import nn

from ..checkpointing.pretrained import configs_within
from ..edits import Edit
from ..trainer.internals import OperationWatch, unwatched
from .batches import tensors_within
from .probe import Probe

# The standard error at which a ratio is known well enough, a third of the tolerance of a latency budget.
_PRECISION = 0.01
_LEAST_RUNS = 3  # the fewest runs whose median ignores one outlier
# A few short runs may agree by chance, and a busy machine may never agree.
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 10.0
_TIME_SLICE, _SHORT_RUNS = 0.02, 5  # a scheduler pauses a process for up to about so many seconds at a time


def signature(name: str, arguments: dict[str, Any], result: Any) -> Hashable:
    """Equal for operations that take the same time."""
    return name, *(each.shape for each in tensors_within([arguments, result]))


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
    return perf_counter()


class _Clock:
    """Times the step, without the time spent in the modules `apart`. Make it within a trial."""

    def __init__(self, probe: Probe, apart: Collection[nn.Module]) -> None:
        self._probe, self._seconds = probe, 0.0
        for module in (each for each in apart if not isinstance(each, torch.jit.ScriptModule)):
            module.register_forward_pre_hook(self._stop)
            module.register_forward_hook(self._start)

    def _start(self, *_: Any) -> None:
        self._seconds -= _now(self._probe.module.device)

    def _stop(self, *_: Any) -> None:
        self._seconds += _now(self._probe.module.device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._seconds = 0.0
        with unwatched():
            self._start()
            yield
            self._stop()

    def seconds(self) -> float:
        """Call `probe.infer` first. That warms the kernels up, and shows the trial what the step writes to.

        A short pass gets the least of several times, since on a busy machine one pause may be longer than it is.
        """
        times: list[float] = []
        while not times or (min(times) < _TIME_SLICE and len(times) < _SHORT_RUNS):
            self._probe.infer(self._running())
            times.append(self._seconds)
        return min(times)


class _OperationClock(OperationWatch):
    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._last = device, 0.0
        self.seconds: dict[Hashable, list[float]] = {}

    def execute(self, operation: Callable[[], Any]) -> Any:
        start = _now(self._device)
        result = operation()
        self._last = _now(self._device) - start
        return result

    def after(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        self.seconds.setdefault(signature(name, arguments, result), []).append(self._last)


def profile(probe: Probe, apart: Collection[nn.Module]) -> tuple[float, dict[Hashable, float]]:
    """The seconds of the whole pass, and those of an operation of each `signature`.

    The time of the quickest operation counts as the overhead of dispatch, and is subtracted from all of them.
    """
    operations = _OperationClock(probe.module.device)
    with probe.inference_trial():
        clock = _Clock(probe, apart)
        probe.infer()
        with unwatched():
            for _ in range(_LEAST_RUNS):
                probe.infer(operations)
        total = _typical(clock.seconds, math.inf)
    seconds = {key: median(each) for key, each in operations.seconds.items()}
    overhead = min(seconds.values())
    return total, {key: each - overhead for key, each in seconds.items()}


def time_ratio(probe: Probe, edit: Edit, apart: Collection[nn.Module]) -> float:
    """The time of the pass after `edit`, over its time now."""
    owners = [*probe.module.modules(), *configs_within(probe.module.modules())]
    with probe.inference_trial():
        clock = _Clock(probe, apart)
        probe.infer()
        present = [*map(vars, owners)]
        with probe.inference_trial(edit):
            probe.infer()
            edited = [*map(vars, owners)]

            def seconds(state: list[dict[str, Any]]) -> float:
                # A trial is a set of copies of the attributes, so switching between two takes no time.
                for owner, attributes in zip(owners, state, strict=True):
                    object.__setattr__(owner, "__dict__", attributes)
                return clock.seconds()

            return _typical(lambda: seconds(edited) / seconds(present), _PRECISION)


def _typical(measure: Callable[[], float], precision: float) -> float:
    """The median of as many measurements as it takes for a relative standard error of `precision`."""
    start, logs = perf_counter(), []
    while True:
        logs.append(math.log(measure()))
        spent = perf_counter() - start
        if len(logs) >= _LEAST_RUNS and spent >= _LEAST_SECONDS:
            middle = median(logs)
            # A rare long pause hardly moves the median, so it must not count as noise.
            robust = 2 * median(abs(each - middle) for each in logs) if len(logs) > 5 else math.inf
            if min(stdev(logs), robust) <= precision * math.sqrt(len(logs)) or spent >= _MOST_SECONDS:
                return math.exp(middle)
