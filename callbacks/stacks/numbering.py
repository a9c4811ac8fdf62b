"""The names that layers had when the run began. Removing a block renumbers the later ones, but options name the old."""

from collections.abc import Iterator

from torch import nn

from ..edits import Edit, stack_edits
from ..trainer.internals import children_by_name, uncompiled_path


class Numbering:
    """Follows the edits of containers through a run.

    Attributes:
        names: For each edited container's original path, its children's original names. A copy gets a new number.
    """

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = {}

    def paths(self, root: nn.Module) -> dict[nn.Module, str]:
        """The original path of each submodule, in the order of `root.modules()`."""
        found: dict[nn.Module, str] = {}

        def visit(module: nn.Module, path: str) -> None:
            if module not in found:
                found[module] = path
                for name, child in self._children(module, path):
                    visit(child, uncompiled_path(f"{path}.{name}".lstrip(".")))

        visit(root, "")
        return found

    def follow(self, root: nn.Module, edit: Edit) -> None:
        """Call it before applying `edit`."""
        paths = self.paths(root) if stack_edits(edit) else {}
        for change in stack_edits(edit):
            old = [name for name, _ in self._children(change.module, paths[change.module])]
            unused = max((int(name) + 1 for name in old if name.isdigit()), default=0)
            self.names[paths[change.module]] = [
                str(unused + at) if source in change.sources[:at] else old[source]
                for at, source in enumerate(change.sources)
            ]

    def _children(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        held = {name: each for name, each in children_by_name(module).items() if each is not None}
        # A wrapper of `torch.compile` has the path of what it holds, and loading may have changed the depth.
        is_followed = len(self.names.get(path, ())) == len(held) and all(map(uncompiled_path, held))
        return zip(self.names.get(path, ()) if is_followed else held, held.values(), strict=True)
