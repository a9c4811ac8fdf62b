"""Which widths of a Hugging Face model can change so that `from_pretrained` gives the same model back.

A field of the config gives one width of every block, or several in proportion, as in a bottleneck. Such widths form a
group. A group is verified at trial sizes, and again before each change: the model that the changed config builds must
take the weights, and every module must give the same outputs as in the live model.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import filterfalse

import torch
from torch import Tensor, nn

from ....checkpointing.pretrained import Changes, Effect, Pretrained, Shapes, pretrained_models, same_outputs
from ...tracing.finding import Outputs, Proof
from ...tracing.widths import Group, Width, WidthKey, replacing, select, tensors_of, values_of

_NO_FIELD = "the model's config cannot describe another number of them"
_ALTERED = "the model differs from the one that its config builds, even before any change"
_OTHER_OUTPUTS = "a model that is built from the config with another number of them answers otherwise"


@dataclass(eq=False)
class Setting:
    """The fields of a config that give a group of widths.

    Attributes:
        size: The group's size for which `effect.values` stand.
        strides: The units that each width has for one of the group's.
    """

    pretrained: Pretrained
    effect: Effect
    size: int
    strides: dict[WidthKey, int]

    def changes(self, size: int) -> Changes:
        return self.effect.scaled(Fraction(size, self.size))

    def shapes(self, size: int) -> Shapes:
        """The shapes that the config gives if the group has that `size`. Empty if it refuses the size."""
        return self.pretrained.shapes_with(self.changes(size))


class Configs:
    """The configs of the Hugging Face models in `root`, as far as they describe `widths`.

    Attributes:
        refused: The widths that lie in such a model and must stay as they are, each with the reason.
    """

    def __init__(self, root: nn.Module, widths: Sequence[Width], proof: Proof, growing: bool) -> None:
        self._root = root
        self._growing = growing
        self._models: list[Pretrained] = []
        self._settings: dict[WidthKey, Setting] = {}
        self.refused: dict[WidthKey, str] = {}
        for model in pretrained_models(root):
            if within := widths_within(model, widths):
                self._models.append(pretrained := Pretrained(model))
                self._find_settings(pretrained, within, proof)

    def groups(self, widths: Iterable[Width]) -> list[Group]:
        """Those of `widths` that a field gives, by field."""
        found: dict[Setting, list[Width]] = {}
        for width in widths:
            if width.key in self._settings:
                found.setdefault(self._settings[width.key], []).append(width)
        return [
            _with_barred_sizes(Group(tuple(its), its[0].size // setting.strides[its[0].key]), setting)
            for setting, its in found.items()
        ]

    def failures(self, proof: Proof, sizes: Mapping[Group, int]) -> list[Group]:
        """The groups that cannot have the given `sizes`, given that those before them have theirs."""
        sizes = {group: size for group, size in sizes.items() if size != group.size and self._setting(group)}
        if not sizes or not self._objection(proof, sizes):
            return []
        passed: dict[Group, int] = {}
        for group, size in sizes.items():
            if len(sizes) > 1 and not self._objection(proof, passed | {group: size}):
                passed[group] = size
        return [group for group in sizes if group not in passed]

    def write(self, sizes: Mapping[Group, int]) -> None:
        for pretrained in self._models:
            pretrained.write(self._changes(pretrained, sizes), self._root)

    def _setting(self, group: Group) -> Setting | None:
        return self._settings.get(group.widths[0].key)

    def _changes(self, pretrained: Pretrained, sizes: Mapping[Group, int]) -> Changes:
        changes: Changes = {}
        for group, size in sizes.items():
            if size != group.size and (setting := self._setting(group)) and setting.pretrained is pretrained:
                changes = {**changes, **setting.changes(size)}
        return changes

    def _objection(self, proof: Proof, sizes: Mapping[Group, int]) -> str:
        """Why a model that is saved at these sizes would not come back as it was, or ""."""
        units = {
            width: torch.arange(size * group.stride(width)) % width.size
            for group, size in sizes.items()
            for width in group
        }
        changes = {
            each: self._changes(each, sizes) for each in self._models if widths_within(each.model, units)
        }
        with proof.trial(replacing(select(values_of(units), units))) as outputs:
            expected, found = _outputs({}, outputs), _outputs(changes, outputs)
            if expected is None or found is None:
                return _NO_FIELD
            if not same_outputs(expected, found):
                return _OTHER_OUTPUTS
            del expected, found
            if _outputs(changes, outputs, same_kernels=False) is not None:
                return ""
        # A default kernel may need aligned sizes. That matters only if the model runs on it now.
        with proof.trial(()) as outputs:
            unchanged = _outputs({each: {} for each in changes}, outputs, same_kernels=False)
        return "" if unchanged is None else _NO_FIELD

    def _find_settings(self, pretrained: Pretrained, widths: Sequence[Width], proof: Proof) -> None:
        is_described = pretrained.is_described
        self.refused |= {width.key: _NO_FIELD if is_described else _ALTERED for width in widths}
        left = {width: _axes(width, pretrained.described) for width in widths}
        effects = pretrained.effects({width.size for width in widths}) if is_described else ()
        # A width is better resized by a field of its own, such as a ratio, than along with the hidden size.
        for effect in sorted(effects, key=lambda each: len(each.axes)):
            moved = {*effect.axes}
            given = tuple(width for width, axes in left.items() if axes and axes <= moved)
            if moved == {axis for width in given for axis in left[width]}:
                reason = self._adopt(pretrained, effect, given, proof)
                for width in given:
                    if not reason:
                        del left[width], self.refused[width.key]
                    elif reason != _NO_FIELD:
                        self.refused[width.key] = reason

    def _adopt(self, pretrained: Pretrained, effect: Effect, widths: tuple[Width, ...], proof: Proof) -> str:
        """Tie `widths` to the fields of `effect`, in the smallest steps that work. Gives the reason if none does."""
        counts = (value for value in effect.values.values() if isinstance(value, int))
        most = math.gcd(*counts, *(width.size for width in widths))
        for group in (Group(widths, size) for size in range(most, 0, -1) if most % size == 0):
            strides = {width.key: group.stride(width) for width in group}
            setting = Setting(pretrained, effect, group.size, strides)
            sizes = self._trial_sizes(_with_barred_sizes(group, setting))
            fits = (setting.shapes(size) == _shapes_at(group, size, pretrained.described) for size in sizes)
            if not sizes or not all(fits):
                continue
            self._settings |= dict.fromkeys(strides, setting)
            if not (reason := self._objection(proof, {group: sizes[-1]})):
                return ""
            self._settings = {key: each for key, each in self._settings.items() if each is not setting}
            if reason != _NO_FIELD:
                return reason
        return _NO_FIELD

    def _trial_sizes(self, group: Group) -> list[int]:
        """The neighbouring size, and an odd one far enough away to reveal a scale factor that depends on the size."""
        if self._growing:
            return [group.size + 1, 2 * group.size + 1]
        if group.barred:
            return [*filter(group.allows, range(group.size - 1, group.least - 1, -1))][-1:]
        return [size for size in (group.size - 1, group.size // 2 | 1) if group.least <= size < group.size]


def _with_barred_sizes(group: Group, setting: Setting) -> Group:
    """A config may take only some numbers of heads, such as the divisors of the hidden size. So each is tried."""
    if any(width.kind != "heads" for width in group):
        return group
    return replace(group, barred=frozenset(filterfalse(setting.shapes, range(1, group.size))))


def _outputs(
    changes: Mapping[Pretrained, Changes], outputs: Callable[[], Outputs], same_kernels: bool = True
) -> list[Tensor] | None:
    """The outputs with some models rebuilt from changed configs. None if the weights do not fit, or the step fails."""
    with suppress(Exception), ExitStack() as stack:
        if all(stack.enter_context(model.rebuilt(its, same_kernels)) for model, its in changes.items()):
            return [sample for each in outputs().values() for _, sample in each]
    return None


def widths_within(model: nn.Module, widths: Iterable[Width]) -> list[Width]:
    modules = {*model.modules()}
    return [width for width in widths if width.modules & modules]


def _axes(width: Width, described: Shapes) -> set[tuple[nn.Module, str, int]]:
    return {(*slot.place, slot.axis) for slot in width.slots if slot.place in described}


def _shapes_at(group: Group, size: int, described: Shapes) -> Shapes:
    sizes = {width.atom: size * group.stride(width) for width in group}
    tensors = {place: traced for place, traced in tensors_of(group).items() if place in described}
    return described | {at: tuple(dim.size_with(sizes) for dim in each.dims) for at, each in tensors.items()}
