"""Small things that many tests need."""

import torch
from lightning.pytorch import Trainer

from zoo.callbacks.edits import assign


def quiet_trainer(*callbacks, max_epochs=3, **options):
    """A CPU Trainer that writes and prints nothing unless told to."""
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(callbacks=list(callbacks), max_epochs=max_epochs, **defaults | options)


def apply(edit):
    for change in edit:
        assign(change.module, change.name, change.value)


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first.state_dict()), dict(second.state_dict()), rtol=0, atol=0)
