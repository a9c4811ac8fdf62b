"""The layers that peft has added to a model, such as LoRA's. They are saved apart, with a config of their own."""

from collections.abc import Sequence

from torch import nn

from ...trainer.internals import uncompiled_path
from ..tracing.widths import Slot, Width
from .selection import matches


class Adapters:
    """The adapters in `root`. Whatever the method, peft keeps all that one has in dicts under the adapter's name.

    Attributes:
        hosts: For the name of each of their layers, the name of the layer that the adapter is attached to.
    """

    def __init__(self, root: nn.Module) -> None:
        names = {name for each in root.modules() for name in getattr(each, "peft_config", None) or ()}
        self.hosts: dict[str, str] = {}
        for path, holder in root.named_modules():
            if isinstance(holder, nn.ModuleDict | nn.ParameterDict) and names & {*holder.keys()}:
                host = uncompiled_path(path.rpartition(".")[0])
                self.hosts |= {uncompiled_path(name): host for name, _ in holder.named_modules(prefix=path)}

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
