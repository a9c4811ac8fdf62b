"""Which widths of a module the user has asked for, and which belong to an adapter such as LoRA."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import get_args

from torch import nn

from ....cost import CostName
from ....options import one_of
from ....protocols import T, find_part
from ....stacks.numbering import Numbering
from ....trainer.internals import uncompiled_path
from ...tracing.widths import Slot, Width

Names = str | Sequence[str] | None


class Selection:
    """The callbacks' options of the same names, which say what is resized, and how.

    Attributes:
        is_plain: Whether `cost`, `round_to` and `blocks` are all unused. Only the whole-network engine supports them.
    """

    def __init__(
        self,
        layers: tuple[str, str] | None = None,
        include: Names = None,
        exclude: Names = None,
        equal_widths: bool = False,
        cost: CostName | None = None,
        round_to: int = 1,
        blocks: bool = False,
    ) -> None:
        is_pair = isinstance(layers, tuple | list) and len(layers) == 2
        if layers is not None and not (is_pair and all(isinstance(each, str) for each in layers)):
            raise ValueError(
                "layers takes two names, the layer that makes the hidden units and the layer that reads them, "
                f"as in layers=('net.0', 'net.2'), not {layers!r}. For several widths, leave it out or use include."
            )
        if layers and (include or exclude or equal_widths):
            raise ValueError("layers names one width, and takes none of include, exclude and equal_widths.")
        if layers and blocks:
            raise ValueError(
                "layers names one width, so no blocks can be removed. Leave it out, or use include."
            )
        if type(round_to) is not int or round_to < 1:
            raise ValueError(f"round_to must be a whole number of at least 1, not {round_to!r}.")
        # Growth puts units where they cost least work. With one width there is no such choice.
        self.cost = one_of("cost", cost or ("parameters" if layers else "flops"), get_args(CostName))
        self.is_plain = cost in (None, "parameters") and round_to == 1 and not blocks
        self.round_to = round_to
        self.blocks = one_of("blocks", blocks, (False, True))
        self.layers = layers
        self.include = _globs("include", include)
        self.exclude = _globs("exclude", exclude)
        self.equal_widths = equal_widths

    @property
    def name(self) -> str | None:
        """The name that tells its callback apart from others of the same class, in logs and checkpoints."""
        if self.layers:
            return self.layers[0]
        return ",".join([*self.include, *(f"-{each}" for each in self.exclude)]) or None

    @property
    def patterns(self) -> Sequence[str]:
        """The layers that have been asked for by name."""
        return self.layers or self.include

    def own_target(self, root: nn.Module, protocol: type[T], path: str | None = None) -> T | None:
        """The submodule that proposes its own changes by `protocol`, unless widths have been asked for by name."""
        target = None if self.name else find_part(root, protocol, path)
        if target and not self.is_plain:
            raise ValueError(
                f"{type(target).__name__} proposes its own changes, and takes none of cost, round_to and blocks."
            )
        return target

    def takes_layers(self, layers: Sequence[str], rule: Callable[[Iterable[bool]], bool]) -> bool:
        """Whether none of `layers` is excluded, and `all` or `any` of them are included, as `rule` says."""
        excluded = any(matches(name, self.exclude) for name in layers)
        return not excluded and (not self.include or rule(matches(name, self.include) for name in layers))

    def takes(self, width: Width) -> bool:
        if self.layers:
            return uncompiled_path(self.layers[0]) in width.writers
        # Many layers add to a residual stream, so it is included only if all of them are.
        return self.takes_layers(width.writers, all if width.kind == "residual channels" else any)


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether one of `patterns` names this layer, or a module that holds it."""
    return any(
        fnmatchcase(name, each + tail) for each in map(uncompiled_path, patterns) for tail in ("", ".*")
    )


def _globs(option: str, value: Names) -> tuple[str, ...]:
    found = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(each, str) for each in found):
        raise ValueError(f"{option} takes names of layers, in which * stands for anything, not {value!r}.")
    return found


class Adapters:
    """The layers that peft has added to `root`. They are saved apart from the model, with a config of their own.

    Whatever the method, peft keeps an adapter's layers in dicts, under the adapter's name.

    Attributes:
        hosts: For the name of each of their layers, the name of the layer that the adapter is attached to.
    """

    def __init__(self, root: nn.Module, numbering: Numbering) -> None:
        names = {name for each in root.modules() for name in getattr(each, "peft_config", None) or ()}
        self.hosts: dict[str, str] = {}
        paths = numbering.paths(root)
        for holder, path in paths.items():
            if isinstance(holder, nn.ModuleDict | nn.ParameterDict) and names & {*holder.keys()}:
                self.hosts |= {paths[each]: path.rpartition(".")[0] for each in holder.modules()}

    def base_slots(self, width: Width) -> list[Slot]:
        """The slots in the base model. There are none if the width lies within an adapter, as LoRA's rank does."""
        return [slot for slot in width.own_slots if slot.traced.layer not in self.hosts]

    def are_named(self, width: Width, patterns: Sequence[str]) -> bool:
        """Whether a pattern names the adapter's own layers, and not just a module that holds the adapter."""
        return any(
            matches(writer, [each]) and not matches(self.hosts[writer], [each])
            for writer in width.writers
            for each in patterns
        )
