"""Keeping a Hugging Face model's config true to its shapes, so that `from_pretrained` can rebuild it.

Nothing here knows a family of models. What a field of a config does is found by experiment: the model is built without
weights, from a copy of the config with that field changed.
"""

import logging
import math
import threading
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from fractions import Fraction
from functools import cached_property, reduce
from itertools import chain, count, tee
from typing import Any, NamedTuple

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..edits import own_tensors
from ..probing.batches import is_close, tensors_within
from ..probing.sandbox import own_randomness, swapped_attributes
from ..trainer.internals import unsaved_keys

Shapes = dict[tuple[nn.Module, str], tuple[int, ...]]
"""Tensor shapes, keyed by the live module that holds the tensor and by its name."""
Axis = tuple[nn.Module, str, int]
Field = tuple[str | int, ...]
"""The path from a config to a number: attribute names, and last perhaps an index into a list."""
Changes = Mapping[Field, Any]

_HEAD_SIZE = "head_dim"  # the library's name for it, in every family that can be given one
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))


class Effect(NamedTuple):
    """Fields of a config that are scaled together, and the axes of tensors whose sizes follow them.

    Attributes:
        values: The fields' present values. For one that is unset, the value that gives the present shapes.
    """

    values: Changes
    axes: list[Axis]

    def scaled(self, factor: Fraction) -> Changes:
        return {field: _scaled(value, factor) for field, value in self.values.items()}


def _scaled(value: int | float, factor: Fraction) -> int | float:
    exact = Fraction(value) * factor
    if isinstance(value, int):
        return int(exact)
    # A ratio is rounded up, since models multiply by it and round down.
    return float(exact) if float(exact) >= exact else math.nextafter(exact, math.inf)


class Pretrained:
    """A Hugging Face model, and the models that its config would build.

    Attributes:
        described: The shapes that the config gave when this was made. Empty if no model can be built from it.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        built = build(model, {})
        self._layout = _layout(built)
        self._live = _counterparts(model, built) if built else {}
        self.described = self._shapes_of(built)
        taken = {size for shape in self.described.values() for size in shape}
        # For an unset field: a value with many divisors, which no axis has already.
        self._stand_in = next(each for each in count(24, 12) if each not in taken)

    @property
    def is_described(self) -> bool:
        return bool(self.described) and self.shapes() == self.described

    def shapes(self) -> Shapes:
        """The present shapes of the tensors that the config describes."""
        tensors = {place: getattr(*place, None) for place in self.described}
        return {place: tuple(each.shape) for place, each in tensors.items() if isinstance(each, Tensor)}

    def shapes_with(self, changes: Changes) -> Shapes:
        """The shapes that a changed config gives. Empty if it is refused, or builds other layers."""
        return self._shapes_of(build(self.model, {**self._pinned, **changes}))

    @cached_property
    def _pinned(self) -> Changes:
        """The present `head_dim`, if the config leaves it unset and the model derives it from the number of heads.

        Every change sets it explicitly, so that the number of heads and the hidden size can change independently.
        """
        fields = dict(numeric_fields(self.model.config))
        found: dict[Field, Any] = {}
        counts = (each for each in fields if _counts_heads(each) and isinstance(each[-1], str))
        for field in {(*each[:-1], _HEAD_SIZE) for each in counts}:
            if fields.get(field) is None and (effect := self._effect_of_unset(field, {})):
                found.update(effect.values)
        return found if found and self._shapes_of(build(self.model, found)) == self.described else {}

    def _effect_of_unset(self, field: Field, given: Changes) -> Effect | None:
        tried = self._shapes_of(build(self.model, {**given, field: self._stand_in}))
        if not (axes := _differences(self.described, tried)):
            return None
        return Effect({field: _scaled(self._stand_in, _ratio(self.described, tried, axes[0]))}, axes)

    def _shapes_of(self, built: nn.Module | None) -> Shapes:
        if built is None or _layout(built) != self._layout:
            return {}
        keys = ((key.rpartition("."), each) for key, each in built.state_dict().items())
        return {
            (self._live[path], name): tuple(each.shape)
            for (path, _, name), each in keys
            if isinstance(each, Tensor) and path in self._live
        }

    def effects(self, sizes: Collection[int]) -> Iterator[Effect]:
        """The fields that may give an axis one of `sizes`, with the heads first, and then those that equal a size."""
        fields = dict(numeric_fields(self.model.config))
        # Queries that share keys go together. A config may refuse more heads than it has, but takes the fewest.
        counts = (each for each in fields if _counts_heads(each) and fields[each])
        for first in sorted({min(_head_counts(fields, each)) for each in counts}, key=str):
            heads = _head_counts(fields, first)
            common = math.gcd(*map(int, heads.values()))
            fewest = {each: its // common for each, its in heads.items()}
            if axes := _differences(self.described, self.shapes_with(fewest)):
                yield Effect(heads, axes)
        for field, value in sorted(fields.items(), key=lambda each: each[1] not in sizes):
            if value is None:
                if effect := self._effect_of_unset(field, self._pinned):
                    yield effect
            elif isinstance(value, float) or any(size % value == 0 or value % size == 0 for size in sizes):
                alone = {field: value}
                # Where the heads share the hidden size among them, it can only change with their number.
                heads = _head_counts(fields, field) if value in sizes else {}
                for values in [alone | heads, alone] if heads.keys() - alone else [alone]:
                    # Tripling keeps every divisor that the model may need, and seldom makes two widths equal.
                    tripled = {each: 3 * its for each, its in values.items()}
                    if axes := _differences(self.described, self.shapes_with(tripled)):
                        yield Effect(values, axes)

    @contextmanager
    def rebuilt(self, changes: Changes, same_kernels: bool = True) -> Iterator[bool]:
        """Within it, the model is the one that the changed config builds. Gives whether the live weights fit that.

        Each live module takes on what the built one's `__init__` has made, such as a scale or a buffer that is not
        saved. So no weight is copied, and the user's hooks and adapters stay in place.

        Args:
            same_kernels: Whether to keep the live model's choice of kernels, such as for attention, so that outputs
                can be compared closely. `from_pretrained` takes the default ones.
        """
        built = build(self.model, {**self._pinned, **changes}, with_buffers=True, same_kernels=same_kernels)
        # A tensor that is not saved, such as a table of sinusoids, would not come back as it has been resized.
        recomputed = (key.rpartition(".") for key in unsaved_keys(self.model))
        unsaved = [(self._live[path], name) for path, _, name in recomputed if path in self._live]
        now = self.shapes()
        resized_unsaved = any(now.get(at) != self.described.get(at) for at in unsaved)
        if built is None or self._shapes_of(built) != now or resized_unsaved:
            yield False
            return
        pairs = {built.get_submodule(path): live for path, live in self._live.items()}
        with swapped_attributes(self.model.modules(), _with_own_dicts):
            for fresh, live in pairs.items():
                vars(live).update(
                    {key: each for key, each in vars(fresh).items() if key not in _MODULE_ATTRIBUTES}
                )
                for name, buffer in fresh.named_buffers(recurse=False):
                    old = getattr(live, name, None)
                    if (live, name) not in self.described and isinstance(old, Tensor):
                        setattr(live, name, buffer.to(old))
                # An attribute may refer to the built module, as a bound method does.
                object.__setattr__(fresh, "__dict__", vars(live))
            yield True

    def write(self, changes: Changes, root: nn.Module) -> None:
        write_config(self.model, {**self._pinned, **changes} if changes else {}, root)


def write_config(model: Any, changes: Changes, root: nn.Module) -> None:
    """Change the config. If another model in `root` was built from the same object, this one gets its own."""
    if sum(each.config is model.config for each in pretrained_models(root)) > 1:
        copies: dict[int, Any] = {}
        deepcopy(model.config, copies)
        for module in model.modules():
            configs = {key: each for key, each in vars(module).items() if hasattr(each, "to_dict")}
            vars(module).update({key: copies.get(id(each), each) for key, each in configs.items()})
    _change(model.config, changes)


def configs_within(owners: Iterable[object]) -> list[Any]:
    """The configs that `owners` hold, and those nested in them."""
    found: dict[int, Any] = {}
    waiting = [*owners]
    while waiting:
        for each in vars(waiting.pop()).values():
            if hasattr(type(each), "to_dict") and hasattr(each, "model_type") and id(each) not in found:
                found[id(each)] = each
                waiting.append(each)
    return [*found.values()]


def pretrained_models(root: nn.Module) -> Iterator[Any]:
    """The outermost models that are saved with a config, and built from it."""
    if all(hasattr(type(root), name) for name in ("save_pretrained", "config_class")):
        yield root
    else:
        for child in root.children():
            yield from pretrained_models(child)


def update_configs(root: nn.Module, resized: Collection[nn.Module]) -> None:
    """Write the present shapes into the config of each model that holds a `resized` module, or warn that it cannot."""
    for model in (each for each in pretrained_models(root) if not {*each.modules()}.isdisjoint(resized)):
        pretrained = Pretrained(model)
        if pretrained.is_described:
            continue
        if _answers_alike(pretrained, changes := _changes_to_fit(pretrained)):
            pretrained.write(changes, root)
        else:
            rank_zero_warn(
                f"The config of {type(model).__name__} cannot describe these resized weights, so from_pretrained "
                "will not load what save_pretrained writes. Resize with equal_widths=True for a model that it loads."
            )


def _changes_to_fit(pretrained: Pretrained) -> Changes:
    """A greedy search for the fields that make the config describe the present shapes."""
    described, now = pretrained.described, pretrained.shapes()
    changes: Changes = {}
    wrong = {*_differences(described, now)}
    effects, again = tee(pretrained.effects({described[module, name][axis] for module, name, axis in wrong}))
    # Twice over, since a config may accept one change only together with a later one.
    for effect in chain(effects, again):
        if wrong.issuperset(effect.axes):
            more = {**changes, **effect.scaled(_ratio(now, described, effect.axes[0]))}
            if (shapes := pretrained.shapes_with(more)) and (left := {*_differences(shapes, now)}) < wrong:
                changes, wrong = more, left
        if not wrong:
            break
    return changes


@torch.no_grad()
def _answers_alike(pretrained: Pretrained, changes: Changes) -> bool:
    """With no batch at hand, the outputs are compared on the model's own example, if it has one that runs."""
    model = pretrained.model

    def outputs() -> list[Tensor]:
        with swapped_attributes(model.modules(), _with_own_dicts), own_randomness("example", model.device):
            with suppress(Exception):
                inputs = {name: each.to(model.device) for name, each in model.dummy_inputs.items()}
                return [each.cpu() for each in tensors_within(model.eval()(**inputs))]
            return []

    expected = outputs()
    with pretrained.rebuilt(changes) as fits:
        return fits and (not expected or same_outputs(expected, outputs()))


def same_outputs(expected: list[Tensor], found: list[Tensor]) -> bool:
    """Whether two runs of the same code on the same weights agree, up to the rounding of a GPU's unordered sums."""
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False
    tolerance = max([1e-5, *(torch.finfo(each.dtype).eps for each in expected if each.is_floating_point())])
    return all(is_close(*pair, tolerance) for pair in zip(expected, found, strict=True))


def _with_own_dicts(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: each.copy() if type(each) is dict else each for key, each in attributes.items()}


def _differences(first: Shapes, second: Shapes) -> list[Axis]:
    return [
        (*place, axis)
        for place, shape in first.items()
        for axis, (one, other) in enumerate(zip(shape, second.get(place, ()), strict=False))
        if one != other and one and other
    ]


def _ratio(first: Shapes, second: Shapes, axis: Axis) -> Fraction:
    module, name, at = axis
    return Fraction(first[module, name][at], second[module, name][at])


def _layout(built: nn.Module | None) -> list[tuple[str, str, list[str]]]:
    modules = built.named_modules() if built else ()
    return [(path, type(each).__name__, [*own_tensors(each)]) for path, each in modules]


def _counterparts(model: nn.Module, built: nn.Module) -> dict[str, nn.Module]:
    """The live module for each path in `built`. An adapter or `torch.compile` may have put a wrapper round it."""
    found = {"": model}
    for path, fresh in [*built.named_modules(remove_duplicate=False)][1:]:
        parent, _, name = path.rpartition(".")
        if isinstance(live := getattr(found.get(parent), name, None), nn.Module):
            found[path] = next((each for each in live.modules() if isinstance(each, type(fresh))), live)
    return found


def numeric_fields(config: Any, way: Field = ()) -> Iterator[tuple[Field, int | float | None]]:
    """The positive numbers in a config, and its unset fields, which may stand for a default."""
    for name, value in [*vars(config).items()]:
        if hasattr(value, "to_dict"):
            yield from numeric_fields(value, (*way, name))
        elif type(value) in (list, tuple):
            yield from (((*way, name, at), each) for at, each in enumerate(value) if _is_size(each))
        elif (value is None or _is_size(value)) and not name.startswith("_"):
            yield (*way, name), value


def _head_counts(fields: Mapping[Field, int | float | None], beside: Field) -> dict[Field, int | float]:
    """The numbers of attention heads in the config that has the field `beside`."""
    way = _names(beside)[:-1]
    return {
        field: value
        for field, value in fields.items()
        if value and _names(field)[:-1] == way and _counts_heads(field)
        if isinstance(beside[-1], str) or field[-1] == beside[-1]
    }


def _counts_heads(field: Field) -> bool:
    return _names(field)[-1].endswith(("head", "heads"))


def _names(field: Field) -> list[str]:
    return [step for step in field if isinstance(step, str)]


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def _change(config: Any, changes: Changes) -> None:
    for field, value in changes.items():
        *way, name = _names(field)
        owner = reduce(getattr, way, config)
        if isinstance(place := field[-1], int):
            old = getattr(owner, name)
            setattr(owner, name, type(old)([*old[:place], value, *old[place + 1 :]]))
        else:
            setattr(owner, name, value)


def build(
    model: Any, changes: Changes, with_buffers: bool = False, same_kernels: bool = True
) -> nn.Module | None:
    """The model of a changed config, with its parameters on the meta device. None if the config is refused."""
    config = deepcopy(model.config)
    with suppress(Exception), quietly(), own_randomness("building", torch.device("cpu")):
        _change(config, changes)
        # Through a dict, as a saved config goes, which runs its checks and drops what is not saved.
        saved = type(config).from_dict(config.to_dict())
        if same_kernels:
            _keep_kernels(config, saved)
        with _parameters_on_meta() if with_buffers else torch.device("meta"):
            built: nn.Module = type(model)(saved)
        return built
    return None


def _keep_kernels(config: Any, saved: Any) -> None:
    """Copy the private settings, which choose among kernels and are not saved."""
    for name, value in vars(config).items():
        if name.startswith("_"):
            vars(saved)[name] = value
        elif hasattr(value, "to_dict") and hasattr(inner := vars(saved).get(name), "to_dict"):
            _keep_kernels(value, inner)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Drop each parameter's memory before it is initialised. Buffers are computed as usual."""
    thread = threading.get_ident()

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with register_module_parameter_registration_hook(on_meta):  # type: ignore[arg-type]
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Hides other libraries' logs and warnings, about work that the user has not asked for."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
