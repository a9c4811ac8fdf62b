"""Every private attribute of Lightning and torch that the callbacks rely on."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.optim import LBFGS, Optimizer


def averaged_copies(trainer: Trainer) -> list[nn.Module]:
    """The copies of the LightningModule in which weight-averaging callbacks keep their averages."""
    copies: list[nn.Module] = []
    for callback in callbacks_of(trainer):
        if isinstance(callback, WeightAveraging) and callback._average_model is not None:
            copies.append(callback._average_model.module)
        elif isinstance(callback, StochasticWeightAveraging) and callback._average_model is not None:
            copies.append(callback._average_model)
    return copies


def callbacks_of(trainer: Trainer) -> list[Any]:
    return trainer.callbacks  # type: ignore[attr-defined,no-any-return]


def reset_lbfgs(optimizer: LBFGS) -> None:
    """Forget curvature pairs, which are flat vectors over all parameters, and the cached size."""
    optimizer.state.clear()
    optimizer._params = optimizer.param_groups[0]["params"]
    optimizer._numel_cache = None


def gradient_scale(trainer: Trainer, optimizer: Optimizer) -> torch.Tensor | float:
    """The factor by which gradients are still scaled just before a step: fused optimizers unscale late."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler is None or not getattr(optimizer, "_step_supports_amp_scaling", False):
        return 1.0
    return scaler._get_scale_async()  # type: ignore[no-any-return]


def load_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [getattr(wrapper, "hook", wrapper) for wrapper in module._load_state_dict_pre_hooks.values()]


def detach_storage_dicts(module: nn.Module) -> None:
    """Give `module` stand-in parameters (on the same storage) and buffers (copied), in dicts of their own."""
    module._parameters = {
        name: None if value is None else nn.Parameter(value.detach(), value.requires_grad)
        for name, value in module._parameters.items()
    }
    module._buffers = {
        name: None if value is None else value.clone() for name, value in module._buffers.items()
    }


def prepare_batch(trainer: Trainer, batch: Any) -> Any:
    """Take a batch from a loader through the conversions and transfer hooks that a training batch passes."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch)
    return trainer.strategy.batch_to_device(batch)
