"""Pruning a model at once, with no training: `Pruning` takes its growth steps one after another."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment  # type: ignore[attr-defined]
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from .base import DEFAULT_ROWS
from .checkpointing.pretrained import quietly
from .checkpointing.rollback import undone_on_failure
from .cost import CostName
from .edits import Edit, TensorEdit
from .growth_step import GrowthStep
from .policies import BudgetPolicy, Decision, Policy
from .policies.base import DEFAULT_PRICE
from .probing.lending import Lender
from .probing.probe import Probe
from .probing.sampling import RowSample
from .probing.sandbox import own_randomness
from .pruning import Pruning
from .records.summary import PruningReport
from .trainer.applying import apply_edit
from .trainer.internals import WRAPPED, connect

ModelT = TypeVar("ModelT", bound=nn.Module)


def prune(
    model: ModelT,
    batches: Iterable[Any],
    loss: Callable[[ModelT, Any], Tensor],
    amount: float | None = None,
    *,
    max_params: int | None = None,
    cost: CostName = "parameters",
    round_to: int = 1,
    blocks: bool = False,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    equal_widths: bool = False,
    layers: tuple[str, str] | None = None,
    price: float = DEFAULT_PRICE,
    policy: Policy | None = None,
    sample_rows: int | None = None,
) -> PruningReport:
    """Prune any module in place, as `Pruning` would, and say what was done. A call that fails changes nothing.

    The model is measured on some of the batches, and then cut. The layers that read the removed units are refitted, and
    BatchNorm statistics are measured again where that lowers the loss. Nothing else is trained. The refit improves with
    the rows that it sees, so give a language model many thousands of tokens.
    Make optimizers afterwards, since a resized parameter is a new object.

    Args:
        model: It is measured in the mode that it is in. Call `eval()` first, unless it is to train on with dropout.
        batches: A DataLoader, a list or any other iterable. They are moved to the model's device. FLOPs and latency are
            those of one batch, so give batches of the size that the model is to serve.
        loss: `loss(model, batch)` gives a scalar, through which gradients reach the model.
        amount: The share of the cost to remove. For this and the other options, see `Pruning`.

    Raises:
        ValueError: If there is nothing to prune, or the budget cannot be reached.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
        >>> batches = torch.randn(4, 32, 8)
        >>> report = prune(model, batches, lambda model, x: (model(x) - x[:, :1]).square().mean(), 0.5, round_to=16)
        >>> report.widths
        {'0': (64, 16)}
    """
    if not isinstance(model, nn.Module) or not [*model.parameters()]:
        raise ValueError(f"prune takes an nn.Module that has parameters, not this {type(model).__name__}.")
    pruning = Pruning(
        layers,
        price,
        policy,
        sample_rows=sample_rows,
        amount=amount,
        max_params=max_params,
        cost=cost,
        round_to=round_to,
        blocks=blocks,
        include=include,
        exclude=exclude,
        equal_widths=equal_widths,
    )
    if policy is None and isinstance(pruning.policy, BudgetPolicy):
        pruning.policy.cuts = 1  # with no training between them, three cuts take longer and are no better
    if pruning.policy.needs_validation:
        raise ValueError(f"{type(policy).__name__} needs validation data, which prune has not. Use Pruning.")
    trainer = _idle_trainer(model, loss, pruning)
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        _thawed(model),
        undone_on_failure(model) as lender,
        own_randomness(pruning.seed, trainer.strategy.root_device),
        ExitStack() as stack,
    ):
        stack.callback(pruning.twins.release)
        probe = _sample(trainer, batches, pruning)
        pruning.on_fit_start(trainer, trainer.lightning_module)
        pruning.verify(probe)
        if not pruning.resizer.verbose:  # a whole network is summarised when it is first measured
            pruning.summarise(probe)
        while _take_step(trainer, pruning, probe, pruning.policy.decide, lender) and not pruning.finished:
            pass
        _take_step(trainer, pruning, probe, pruning.policy.conclude, lender)
        if shortfall := pruning.shortfall:
            raise ValueError(shortfall)
        return pruning.summarise(probe)


class _Host(LightningModule):
    """Makes a model and its loss a step that a probe can run."""

    learns_between_checks = False

    def __init__(self, loss: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self._loss = [loss]  # in a list, so that a loss that is a module does not count as part of the model

    def training_step(self, batch: Any) -> Tensor:
        loss = self._loss[0](getattr(self, WRAPPED), batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = (
                f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            )
            raise ValueError(f"loss(model, batch) must give a tensor with one number, not {found}.")
        return loss


def _idle_trainer(model: nn.Module, loss: Callable[[Any, Any], Tensor], pruning: Pruning) -> Trainer:
    """A Trainer that never runs. It stands for a run on the model's device that has no optimizer and no end."""
    device = next(model.parameters()).device
    with quietly():
        trainer = Trainer(
            accelerator="cpu",
            strategy=SingleDeviceStrategy(device),
            devices=1,
            plugins=[LightningEnvironment()],
            callbacks=[pruning],
            max_epochs=-1,
            barebones=True,
        )
    # Under the model's own name, for the messages.
    host = type(type(model).__name__, (_Host,), {})(loss).to(device)
    host.trainer = trainer
    host.add_module(WRAPPED, model)
    connect(trainer, host)
    return trainer


@contextmanager
def _thawed(model: nn.Module) -> Iterator[None]:
    """Unfreeze a wholly frozen model for the time being. It is set up for inference, not to protect its layers."""
    frozen = not any(each.requires_grad for each in model.parameters())
    for each in model.parameters() if frozen else ():
        each.requires_grad_(each.is_floating_point())
    try:
        yield
    finally:
        if frozen:
            model.requires_grad_(False)


def _sample(trainer: Trainer, batches: Iterable[Any], pruning: Pruning) -> Probe:
    sample = RowSample(
        trainer, batches, pruning.sample_rows or DEFAULT_ROWS, pruning.seed, bool(pruning.sample_rows)
    )
    for batch in batches if sample.is_stream else ():
        sample.observe(move_data_to_device(batch, trainer.strategy.root_device))
        if sample.is_full and not isinstance(batches, Sized):  # it may be endless
            break
    if (probe := sample.probe()) is None:
        raise ValueError("prune needs some batches to measure on, and was given none.")
    short = probe.short_batch
    with probe.trial():
        if not probe.batch_loss(short).requires_grad:
            raise ValueError(
                "loss(model, batch) gives no gradient. Do not detach it, or compute it under no_grad."
            )
    return probe


def _take_step(
    trainer: Trainer,
    pruning: Pruning,
    probe: Probe,
    rule: Callable[[GrowthStep], Iterator[Decision]],
    lender: Lender,
) -> bool:
    """Carry out what `rule` decides, and say whether that has changed the model."""
    changes, step = len(pruning.history), GrowthStep(trainer, pruning, {"train": probe})
    for decision in rule(step):
        with lender:
            step.carry_out(decision)
            if decision.action == "prune":
                apply_edit(trainer, _fresh_statistics(probe))
    return len(pruning.history) > changes


@torch.no_grad()
def _fresh_statistics(probe: Probe) -> Edit:
    """The edit that gives each BatchNorm layer its statistics on the sample. Empty unless that lowers the loss."""
    norms = [each for each in probe.module.modules() if getattr(each, "track_running_stats", False)]
    if not norms:
        return ()
    edit, names = [], ("running_mean", "running_var")
    with suppress(ValueError), probe.trial():  # a batch of one row has no variance
        for count, batch in enumerate(probe.batches, 1):
            for norm in norms:
                vars(norm).update(training=True, momentum=1 / count)
            probe.batch_loss(batch)
        edit = [TensorEdit(each, name, getattr(each, name)) for each in norms for name in names]
    return edit if edit and probe.loss(edit) < probe.loss() else ()
