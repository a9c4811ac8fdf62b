"""Which widths of a module the user has asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from ...options import globs
from ...trainer.internals import uncompiled_path
from ..tracing.widths import Width

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Selection:
    """The callbacks' options of the same names, which choose the widths to resize."""

    layers: tuple[str, str] | None
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    equal_widths: bool

    @classmethod
    def checked(
        cls, layers: tuple[str, str] | None, include: Names, exclude: Names, equal_widths: bool
    ) -> Self:
        is_pair = isinstance(layers, tuple | list) and len(layers) == 2
        if layers is not None and not (is_pair and all(isinstance(each, str) for each in layers)):
            raise ValueError(
                "layers takes two names, the layer that makes the hidden units and the layer that reads them, "
                f"as in layers=('net.0', 'net.2'), not {layers!r}. For several widths, leave it out or use include."
            )
        if layers and (include or exclude or equal_widths):
            raise ValueError("layers names one width, and takes none of include, exclude and equal_widths.")
        return cls(layers, globs("include", include), globs("exclude", exclude), equal_widths)

    @property
    def name(self) -> str | None:
        """What tells a callback from others of its class."""
        if self.layers:
            return self.layers[0]
        return ",".join([*self.include, *(f"-{each}" for each in self.exclude)]) or None

    @property
    def patterns(self) -> Sequence[str]:
        """The layers that have been asked for by name."""
        return self.layers or self.include

    def takes(self, width: Width) -> bool:
        if self.layers:
            return uncompiled_path(self.layers[0]) in width.writers
        # Many layers add to a residual stream, so it is included only if all of them are.
        included = all if width.kind == "residual channels" else any
        return not any(matches(name, self.exclude) for name in width.writers) and (
            not self.include or included(matches(name, self.include) for name in width.writers)
        )


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether one of `patterns` names this layer, or a module that holds it."""
    return any(
        fnmatchcase(name, each + tail) for each in map(uncompiled_path, patterns) for tail in ("", ".*")
    )
