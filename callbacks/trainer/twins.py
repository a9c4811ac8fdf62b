"""Copies of a model that the user's own code keeps in step with it, such as the EMA teacher of BYOL.

Such a twin must be resized with the model, or its next update fails. A frozen teacher of the same shapes must not be.
Only what happens to them tells the two apart: a twin's weights change although they get no gradient.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..checkpointing.loading import resize_on_load
from ..edits import Place, TensorEdit, for_followers, own_tensors, submodules
from ..probing.batches import spaced
from ..stacks.children import CONTAINERS
from .internals import averaged_copies, callbacks_of

_WATCHED_ENTRIES = 256  # of each weight; an average changes nearly all of them, so a few show it


class Twins:
    """Watches the copies that a module holds, and resizes those that follow their original.

    Attributes:
        originals: For the name of each copy that has been seen to follow, the name of its original.
        copies: The copies that have not, each with the modules that have its shapes.
    """

    def __init__(self) -> None:
        self.originals: dict[str, str] = {}
        self.copies: dict[nn.Module, list[nn.Module]] = {}
        self._named: dict[str, nn.Module] = {}
        self._first_seen: dict[nn.Module, Tensor] = {}
        self._load_hooks: list[RemovableHandle | None] = []

    def attach(self, root: LightningModule) -> None:
        """Name the submodules of `root`, and the modules that it or a callback holds without registering them."""
        self._named = dict(root.named_modules())
        known = submodules([root, *averaged_copies(root.trainer)])
        for owner in (root, *callbacks_of(root.trainer)):
            for name, value in vars(owner).items():
                held = value if type(value) in (list, tuple) else [value]
                for at, module in enumerate(held):
                    if isinstance(module, nn.Module):
                        modules = module.named_modules(prefix=f"{type(owner).__name__}:{name}[{at}]")
                        self._named |= {
                            path: each for path, each in modules if known.isdisjoint(each.modules())
                        }

    def watch(self, root: nn.Module, idle: Sequence[nn.Module]) -> None:
        """Find the copies of learning modules, among the `idle` submodules of `root` and the modules outside it."""
        inside = {*root.modules()}
        learning: dict[tuple[torch.Size, ...], list[nn.Module]] = {}
        resting = submodules(idle)
        for module in (each for each in root.modules() if each not in resting and [*each.parameters()]):
            learning.setdefault(_shapes(module), []).append(module)
        taken = submodules(twin for twin, _ in self.pairs())
        # Parents come before their children, so the largest copies are taken.
        for module in self._named.values():
            if (module in resting or module not in inside) and module not in taken:
                shapes = _shapes(module)
                if shapes in learning and any(shape[1:] for shape in shapes):
                    self.copies[module], self._first_seen[module] = learning[shapes], _entries(module)
                    taken.update(module.modules())
                    # A target network may be updated by `load_state_dict`, and for the first time after a resize.
                    if not isinstance(module, torch.jit.ScriptModule):
                        self._load_hooks.append(resize_on_load(module))

    def forget_learners(self) -> None:
        """Call after a backward pass. A layer that the first batch did not reach may learn from a later one."""
        for copy in [*self.copies]:
            if any(each.grad is not None for each in copy.parameters()):
                del self.copies[copy]

    def look(self) -> None:
        """Count each copy whose weights have changed since `watch` as a twin."""
        for copy, originals in [*self.copies.items()]:
            if not torch.equal(_entries(copy), self._first_seen[copy]):
                self.pair(copy, originals)

    def pair(self, copy: nn.Module, originals: Iterable[nn.Module]) -> None:
        """Make `copy` the twin of the nearest of `originals`."""
        if alike := [each for each in originals if _shapes(each) == _shapes(copy)]:
            entries, names = _entries(copy), {module: name for name, module in self._named.items()}
            nearest = min(alike, key=lambda each: float((_entries(each) - entries).norm()))
            self.originals[names[copy]] = names[nearest]
            del self.copies[copy]

    def pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        named = self._named
        return [
            (named[twin], named[its]) for twin, its in self.originals.items() if {twin, its} <= named.keys()
        ]

    def places(self) -> dict[Place, Place]:
        """For each tensor of a twin, the tensor that it follows."""
        return {own: its for twin, original in self.pairs() for own, its in matched_places(twin, original)}

    def mirrored(self, edit: Sequence[TensorEdit]) -> list[TensorEdit]:
        """`edit`, with the twins following their originals."""
        places = self.places()
        # Only an undo, whose changes have no `source`, sets a twin directly: to its own earlier values.
        direct = [each for each in edit if each.source is None or (each.module, each.name) not in places]
        return for_followers(edit, places) + direct

    def containers_like(self, container: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
        """Each twin that has a counterpart of `container`, and that counterpart."""
        shapes = _shapes(container)
        return [
            (twin, own)
            for twin, original in self.pairs()
            for own, its in zip(_containers(twin), _containers(original), strict=False)
            if its is container
            and _shapes(own) == shapes
            and len([*own.children()]) == len([*its.children()])
        ]

    def can_follow(self, container: nn.Module, child: nn.Module) -> bool:
        """Whether every twin can lose or copy `child` when `container` does."""
        sharing = [
            its for _, its in self.pairs() if container in {*its.modules()} or its in {*child.modules()}
        ]
        return len(sharing) == len(self.containers_like(container))

    def names(self, modules: Iterable[nn.Module]) -> list[str]:
        wanted = {*modules}
        return [name for name, each in self._named.items() if each in wanted]

    def release(self) -> None:
        for hook in filter(None, self._load_hooks):
            hook.remove()
        self._load_hooks, self.copies, self._first_seen = [], {}, {}


def matched_places(twin: nn.Module, original: nn.Module) -> Iterator[tuple[Place, Place]]:
    """Pairs their weights by position, as an EMA update does, and their buffers too if those have the same names."""
    yield from zip(_weights(twin), _weights(original), strict=False)
    own, its = _places(twin, parameters=False), _places(original, parameters=False)
    if [each.name for each in own] == [each.name for each in its]:
        yield from zip(own, its, strict=True)


def _containers(root: nn.Module) -> list[nn.Module]:
    return [each for each in root.modules() if isinstance(each, CONTAINERS)]


def _places(root: nn.Module, parameters: bool) -> list[Place]:
    """The parameters, or else the buffers except counters and other scalars."""
    tensors = ((module, *each) for module in root.modules() for each in own_tensors(module).items())
    return [
        Place(module, name)
        for module, name, each in tensors
        if isinstance(each, nn.Parameter) == parameters and (parameters or each.ndim)
    ]


def _weights(module: nn.Module) -> list[Place]:
    """The parameters or, in a module that keeps its averages as buffers, those."""
    return _places(module, parameters=True) or _places(module, parameters=False)


def _shapes(module: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(each.tensor.shape for each in _weights(module))


def _entries(module: nn.Module) -> Tensor:
    """A few entries from all over each weight."""
    parts = [spaced(each.tensor, _WATCHED_ENTRIES).cpu().double() for each in _weights(module)]
    return torch.cat(parts).nan_to_num()
