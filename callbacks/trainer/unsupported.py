"""The set-ups under which a model cannot change its shape."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from .internals import callbacks_of


def refuse_set_up(trainer: Trainer, callback: Callback) -> None:
    name, module = type(callback).__name__, trainer.lightning_module
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy | ModelParallelStrategy):
        raise ValueError(
            f"{name} cannot resize a model that {type(trainer.strategy).__name__} has sharded. "
            "Use one device, 'ddp' or 'ddp_spawn'."
        )
    if sum(each.state_key == callback.state_key for each in callbacks_of(trainer)) > 1:
        raise ValueError(
            f"The Trainer has {callback.state_key} twice. Use one {name} for each layer or tree."
        )
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        raise ValueError(
            f"{name} runs {type(module).__name__}.training_step on batches of its own choice, "
            "so that must take a batch, not 'dataloader_iter'."
        )


def refuse_optimizers(trainer: Trainer, callback: Callback) -> None:
    for optimizer in trainer.optimizers:
        # The mark of an optimizer whose state is spread over the ranks, such as ZeroRedundancyOptimizer.
        if hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{type(callback).__name__} cannot resize the state that {type(optimizer).__name__} has sharded. "
                "Use the optimizer that it wraps."
            )
