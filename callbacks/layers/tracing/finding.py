"""Finding the widths of any module: trace a step, then verify each width by running the model at other sizes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property

import torch
from torch import Tensor, nn

from ...edits import Edit, Place
from ...probing.batches import is_close, spaced, tensors_within
from ...probing.probe import Probe
from ...probing.progress import with_progress
from ...probing.sandbox import own_randomness
from ...records.summary import pattern
from ...stacks.numbering import Numbering
from .dims import Dim
from .tracer import Trace, Traced, hookable, trace
from .widths import Slot, Values, Width, replacing, select, values_of

_COMPARED_ENTRIES = 2**14  # of each output, which bounds the memory
_LEAST_TOLERANCE = 5e-3  # convolutions on a GPU (TF32) keep only ten bits of their inputs

Outputs = dict[object, list[tuple[torch.Size, Tensor]]]
"""For each module's id, and for "loss", the shape and some entries of each tensor that it put out."""


class Finder:
    """Traces a module whenever its shapes have changed. A width is judged once, when it is first seen.

    Args:
        objection: Gives the caller's reason to leave a width alone, or "". It is asked before the proof.
        ends_fixed: Whether what the module's `forward` takes and gives must keep its size.

    Attributes:
        widths: Those that can be resized, in the order of the step.
        skipped: The others, each with the reason.
        trace: The last trace.
    """

    def __init__(self, objection: Callable[[Width], str], numbering: Numbering, ends_fixed: bool) -> None:
        self._numbering = numbering
        self._objection = objection
        self._ends_fixed = ends_fixed
        self._verdicts: dict[Hashable, str] = {}
        self.widths: list[Width] = []
        self.skipped: dict[Width, str] = {}
        self.trace = Trace()
        self._twins: Mapping[Place, Place] = {}
        self._is_judged = False

    def follow(self, probe: Probe, twins: Mapping[Place, Place]) -> None:
        """Bring `trace` up to date. `twins` has, for each tensor of a twin, the tensor that it follows."""
        shapes = ((place.tensor.shape, each.dims) for place, each in self.trace.tensors.items())
        is_current = self.trace.has_modules_of(probe.module) and all(
            [*shape] == [dim.size for dim in dims] for shape, dims in shapes
        )
        if not (self.trace.tensors and is_current and twins == self._twins):
            with without_side_effects(probe):
                self.trace = trace(probe, self._ends_fixed, twins, self._numbering)
            self._twins, self._is_judged = twins, False

    def judge(self, probe: Probe) -> bool:
        """Bring `widths` and `skipped` in line with the trace, and say whether they were out of date."""
        if self._is_judged:
            return False
        self._is_judged = True
        with without_side_effects(probe):
            keys = {width: width.key for width in _candidates(self.trace.tensors)}
            unseen = {
                width: _obstacle(width) or self._objection(width)
                for width, key in keys.items()
                if key not in self._verdicts
            }
            unseen |= Proof(probe).failures([width for width, reason in unseen.items() if not reason])
        self._verdicts |= {keys[width]: reason for width, reason in unseen.items()}
        self.widths, self.skipped = [], {}
        for width, key in keys.items():
            if reason := _obstacle(width) or self._verdicts[key] or _overlap(width, self.widths):
                self.skipped[width] = reason
            else:
                self.widths.append(width)
        return True


@contextmanager
def without_side_effects(probe: Probe) -> Iterator[None]:
    # A resumed run does this at another moment, so it must not use up the random numbers of the proposals.
    with torch.no_grad(), own_randomness("finding", probe.module.device):
        yield


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _candidates(traced: dict[Place, Traced]) -> list[Width]:
    widths: dict[Dim, Width] = {}
    for place, each in sorted(traced.items(), key=lambda item: item[1].used or 0):
        for axis, dim in enumerate(each.dims):
            for atom in dict.fromkeys(dim.atoms()):
                widths.setdefault(atom, Width(atom)).slots.append(Slot(place, each, axis))
    return [width for width in widths.values() if width.writers or width.readers]


def _obstacle(width: Width) -> str:
    if width.atom.fixed:
        return width.atom.fixed
    if not width.writers:
        return "no layer with a plain weight makes them"
    return "" if width.readers else "no layer reads them"


def _overlap(width: Width, others: Sequence[Width]) -> str:
    """Attention heads and the units within a head divide the same rows of a weight. Only the first is resized."""
    for other in others:
        for slot in (each for each in width.slots if other.atom in each.dim.atoms()):
            if ((width.owners(slot, {}) >= 0) & (other.owners(slot, {}) >= 0)).any():
                return f"they lie within the {other.kind} of {other.name}"
    return ""


class Proof:
    """Verifies that a width can be resized, by two experiments on a few rows.

    First every unit is duplicated, the units are shuffled, and the readers' weights are halved. All outputs must then
    stay as they were. That holds under a normalisation. It fails if the units mix, if their order matters, or if they
    reach the loss by a path that the trace has missed. Second, a training step must run with a few units fewer.
    """

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def failures(self, widths: Iterable[Width]) -> dict[Width, str]:
        # The same width of each block is tried at once, and one by one only if that fails.
        families: dict[Hashable, list[Width]] = {}
        for width in widths:
            key = tuple((pattern(layer), *rest) for layer, *rest in width.key)
            families.setdefault(key, []).append(width)
        found: dict[Width, str] = {}
        for family in with_progress([*families.values()], "Verifying widths"):
            if reason := self._failure(family):
                found |= {width: self._failure([width]) if family[1:] else reason for width in family}
        return found

    def _failure(self, widths: Sequence[Width]) -> str:
        expected = self._expected
        if expected["loss"][0][1].isnan():
            return "the loss of the batch on which they were tried is NaN"
        twice = {width: torch.randperm(2 * width.size) % width.size for width in widths}
        # The widths lose different numbers of units, which exposes code that needs two of them to be equal.
        fewer = {
            width: torch.arange(max(width.size - 1 - turn % 2, min(width.least, width.size)))
            for turn, width in enumerate(widths)
        }
        try:
            outputs = self.outputs(replacing(_halved(select(values_of(widths), twice), widths)))
            self.train(replacing(select(values_of(widths), fewer)))
        except Exception as error:
            return f"something else depends on their number ({first_line(error)})"
        return "" if _agree(expected, outputs) else "the outputs depend on their number or their order"

    @cached_property
    def _expected(self) -> Outputs:
        return self.outputs(())

    @contextmanager
    def trial(self, edit: Edit) -> Iterator[Callable[[], Outputs]]:
        """A trial of `edit`, within which hooks may be added. Gives a function that runs the step."""
        batch = self._probe.short_batch
        with without_side_effects(self._probe), self._probe.trial(edit):
            yield lambda: self._record(batch)

    def outputs(self, edit: Edit, prepare: Callable[[], None] = lambda: None) -> Outputs:
        """The outputs in a trial of `edit`, to which `prepare` may add hooks."""
        with self.trial(edit) as run:
            prepare()
            return run()

    def train(self, edit: Edit) -> None:
        """Run the step as it trains, in a trial of `edit`."""
        batch = self._probe.short_batch
        with without_side_effects(self._probe), self._probe.trial(edit, keep_modes=True):
            self._probe.batch_loss(batch)

    def _record(self, batch: object) -> Outputs:
        outputs: Outputs = {}

        def keep(module: nn.Module | None, _: object, output: object) -> None:
            found = (each for each in tensors_within(output) if each.is_floating_point())
            outputs.setdefault("loss" if module is None else id(module), []).extend(
                (each.shape, spaced(each, _COMPARED_ENTRIES).clone()) for each in found
            )

        root = self._probe.module
        with ExitStack() as hooks, own_randomness("proof", root.device):
            for module in hookable(root):
                hooks.enter_context(module.register_forward_hook(keep))
            keep(None, None, self._probe.batch_loss(batch))
        return outputs


def _halved(values: Values, widths: Sequence[Width]) -> Values:
    sizes = {width.atom: 2 * width.size for width in widths}
    for width in widths:
        for slot in (each for each in width.slots if each.reads):
            weight = values[slot.place].movedim(slot.axis, 0)
            weight[width.owners(slot, sizes) >= 0] /= 2
    return values


def _agree(expected: Outputs, found: Outputs) -> bool:
    # A penalty on the weights changes the loss, so that is compared only if no module has an output.
    keys = [key for key in expected if key != "loss" and expected[key]] or ["loss"]
    pairs = [pair for key in keys for pair in zip(expected[key], found.get(key, ()), strict=False)]
    tolerance = max([_LEAST_TOLERANCE, *(torch.finfo(old.dtype).eps ** 0.5 for (_, old), _ in pairs)])
    return all(
        is_close(old, new, tolerance, absolute=1e-6) for (shape, old), (its, new) in pairs if shape == its
    )
