"""Measuring the running statistics of BatchNorm layers again."""

from contextlib import suppress

import torch

from ..edits import Edit, TensorEdit
from .probe import Probe


@torch.no_grad()
def fresh_statistics(probe: Probe) -> Edit:
    """The edit that gives each such layer its statistics on the sample. Empty unless that lowers the sample's loss."""
    norms = [each for each in probe.module.modules() if getattr(each, "track_running_stats", False)]
    if not norms:
        return ()
    edit = []
    with suppress(ValueError), probe.trial():  # a batch of one row has no variance
        for count, batch in enumerate(probe.batches, 1):
            for norm in norms:
                vars(norm).update(training=True, momentum=1 / count)
            probe.batch_loss(batch)
        edit = [
            TensorEdit(each, name, getattr(each, name))
            for each in norms
            for name in ("running_mean", "running_var")
        ]
    return edit if edit and probe.loss(edit) < probe.loss() else ()
