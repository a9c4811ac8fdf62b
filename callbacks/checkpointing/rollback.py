"""Putting a module back as it was, if what is being done to it fails."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ..edits import own_tensors
from ..probing.lending import Lender
from .pretrained import configs_within


@contextmanager
def undone_on_failure(root: nn.Module) -> Iterator[Lender]:
    """On an exception, each submodule and config gets back the very objects that it held, so no weight is copied.

    Changes that are made in place are undone only if they are made within the `Lender` that this gives.
    """
    modules, lender = [*root.modules()], Lender()
    holders = [vars(each) for each in (*modules, *configs_within(modules))]
    holders += [each for held in holders for each in held.values() if type(each) is dict]
    contents = [dict(each) for each in holders]
    gradients = {each: each.grad for each in root.parameters() if not nn.parameter.is_lazy(each)}
    for module in modules:
        for tensor in own_tensors(module).values():
            lender.lends(tensor)
    try:
        yield lender
    except BaseException:
        lender.undo()
        for holder, content in zip(holders, contents, strict=True):
            holder.clear()
            holder.update(content)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        raise
