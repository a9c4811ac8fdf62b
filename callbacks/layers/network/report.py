"""Telling the user which widths were found, which were skipped and why, and how the result can be saved."""

from collections.abc import Iterator, Mapping, Sequence

from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from ...checkpointing.pretrained import pretrained_models
from ...records.summary import pattern
from ..tracing.finding import Finder
from ..tracing.stacks import Block
from ..tracing.widths import Width, WidthKey
from .scope.portable import widths_within
from .scope.selection import Adapters, Selection

NO_BLOCKS = "  no blocks: no child of a ModuleList or a Sequential has a skip connection round it"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def describe(
    finder: Finder, taken: Sequence[Width], refused: Mapping[WidthKey, str], selection: Selection
) -> list[str]:
    """A line for each width, or for the same width of all blocks. `refused` says why a valid one was not `taken`."""
    told = [*finder.widths]
    skipped = [(width.name, refused[width.key]) for width in told if width not in taken]
    for width, reason in finder.skipped.items():
        # The same layers may show several widths, such as heads and the units within each. Report only the first.
        known = any(width.readers == each.readers and {*width.writers} <= {*each.writers} for each in told)
        if width.writers and width.readers and selection.takes(width) and not known:
            told.append(width)
            skipped.append((width.name, reason))
    if not selection.include:
        reason = "the layer's weight is not used in a plain product or convolution"
        skipped += [(layer, reason) for layer in _opaque_layers(finder, told)]
    found = [(width.name, f"{width.size} {width.kind}") for width in taken]
    return [*_lines(found, "  "), *_lines(skipped, "  skipped ")]


def describe_blocks(blocks: Sequence[Block], skipped: Mapping[str, str]) -> list[str]:
    found = [(block.name, "residual block") for block in blocks]
    return [*_lines(found, "  "), *_lines([*skipped.items()], "  skipped block ")] or [NO_BLOCKS]


def _opaque_layers(finder: Finder, told: Sequence[Width]) -> list[str]:
    """The layers with a matrix that has shown no width at all, such as an LSTM."""
    tensors = finder.trace.tensors
    seen = {slot.traced.layer for width in told for slot in width.slots}
    seen |= {each.layer for each in tensors.values() if each.made}
    trained = (
        each for at, each in tensors.items() if each.used and each.dims[1:] and at.tensor.requires_grad
    )
    return [*dict.fromkeys(each.layer for each in trained if each.layer not in seen)]


def _lines(notes: Sequence[tuple[str, str]], lead: str) -> Iterator[str]:
    alike: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for name, note in notes:
        # Merge reasons that differ only in a block's number, but keep different sizes apart.
        key = pattern(name), note if note[0].isdigit() else pattern(note)
        alike.setdefault(key, []).append((name, note))
    for (name, note), *others in alike.values():
        label = f"{pattern(name)} ({1 + len(others)} layers)" if others else name
        yield f"{lead}{label}: {note}"


def warn_of_saving(
    caller: str, root: nn.Module, widths: Sequence[Width], adapters: Adapters, selection: Selection
) -> None:
    """Say before the run which usual ways to save the model will not give it back."""
    in_base = [*filter(adapters.base_slots, widths)]
    models = [type(each).__name__ for each in pretrained_models(root) if widths_within(each, in_base)]
    if models and not selection.equal_widths:
        rank_zero_warn(
            f"{caller} will give {models[0]} sizes that its config does not describe, so from_pretrained will not "
            "load what save_pretrained writes. For a model that it loads, use equal_widths=True and no `layers`. "
            "Otherwise load the weights with load_resized."
        )
    if adapters.hosts and widths:
        rank_zero_warn(
            f"{caller} will resize {'the base model' if in_base else 'the adapter'}, so the adapter cannot be "
            "saved and loaded by itself. Merge it first, with merge_and_unload, or load with load_resized."
        )
