"""Measuring a model on a sample of rows, through its own loss."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from traceback import walk_stack
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from ..checkpointing.pretrained import configs_within
from ..edits import Edit, assign, stack_edits, tensor_edits
from ..stacks.restacking import restack
from ..trainer.internals import without_recomputation, without_reentrancy
from .batches import copied, count_rows, has_long_rows, shortened, some_rows
from .progress import with_progress
from .sandbox import own_randomness, sandbox, swapped_attributes

_GROUPS = 16  # the means of so many groups estimate the sd of a row's loss to about a fifth
_FEW_ROWS = 3  # few for speed, but more than the two that BatchNorm maps to ±1


class Score(NamedTuple):
    """A mean loss, without penalties where the model tells them apart, and an error between 0 and 1.

    Attributes:
        loss: The mean loss of a row.
        error: The share of rows that are wrong, or what stands for it in regression.

    Example:
        >>> loss, error = Score(0.31, 0.08)
    """

    loss: float
    error: float


@runtime_checkable
class Scorable(Protocol):
    """A module that scores its own batches. Its step is trusted to give a mean loss and to leave the batch alone."""

    def score_batch(self, batch: Any) -> Score: ...

    def batch_row_losses(self, batch: Any) -> Tensor:
        """Each row's loss, (rows,)."""


class NoLossError(ValueError):
    def __init__(self, module: LightningModule) -> None:
        name = type(module).__name__
        super().__init__(f"{name}.training_step gave no loss: return one, or pass it to manual_backward.")


@dataclass(frozen=True)
class LayerTrace:
    """What passed through a layer, as (rows, features), with leading dimensions flattened into rows.

    `gradient` is that of the loss summed over the sampled rows, with respect to `outputs`.
    """

    inputs: Tensor
    outputs: Tensor
    gradient: Tensor


class _Rehearsal(NamedTuple):
    """The smallest cut of a batch on which the step still runs, and whether the step takes gradients of its own."""

    batch: Any
    differentiates: bool


class Probe:
    """Runs a module on sampled batches, as it is or under a trial edit, and leaves it untouched.

    Args:
        module: The LightningModule that the Trainer runs.
        batches: The sample, on the module's device.
        n_rows: The rows that the sample stands for. A mean loss times this is in nats over the data.
        summed: Whether the module's loss is a sum over the rows of a batch, rather than their mean.
        example: A batch as the loader gave it, on which FLOPs and latency are measured. By default the first.

    Example:
        >>> def cost_in_nats(probe: Probe, edit) -> float:
        ...     return (probe.loss(edit) - probe.loss()) * probe.n_rows
        >>> Probe(LightningModule(), [torch.zeros(32, 4)], n_rows=1000).n_sampled
        32
    """

    def __init__(
        self,
        module: LightningModule,
        batches: Sequence[Any],
        n_rows: int,
        summed: bool = False,
        example: Any = None,
    ):
        self.module = module
        self.batches = batches
        self.n_rows = n_rows
        self.summed = summed
        self.example = batches[0] if example is None else example
        self.batch_sizes = [count_rows(batch) for batch in batches]
        self.n_sampled = sum(self.batch_sizes)
        self._foreign = not isinstance(module, Scorable)
        self._is_long = self._foreign and has_long_rows(self.example)

    def part(self, share: float) -> "Probe":
        """A probe on that share of the batches, or on one."""
        batches = self.batches[: max(1, round(share * len(self.batches)))]
        return Probe(self.module, batches, self.n_rows, self.summed, self.example)

    @contextmanager
    def trial(self, edit: Edit = (), keep_modes: bool = False) -> Iterator[None]:
        """A sandbox, with `edit` applied, in which to add hooks and call `batch_loss`."""
        if self._is_long:
            _ = self._rehearsal  # now, since the caller's hooks must not see it
        configs = configs_within(self.module.modules()) if stack_edits(edit) else []
        with sandbox(self.module, keep_modes) as lends, swapped_attributes(configs, dict.copy):
            for change in tensor_edits(edit):
                assign(change.module, change.name, change.value, copy=not lends(change.value))
            restack([(self.module, each) for each in stack_edits(edit)])
            yield

    @contextmanager
    def noisy_trial(self, edit: Edit = ()) -> Iterator[None]:
        """A trial with dropout as in training, but running statistics as they are, in which gradients can be taken.

        Activation checkpointing stays on, so a forward hook may run again in the backward pass.
        """
        with without_reentrancy() if self.recomputes else nullcontext(), self._training_trial(edit):
            yield

    @contextmanager
    def _training_trial(self, edit: Edit = ()) -> Iterator[None]:
        with self.trial(edit, keep_modes=True):
            for module in self.module.modules():
                if getattr(module, "track_running_stats", False):
                    module.training = False
                # Hugging Face's blocks recompute in training mode only.
                elif _checkpoints(module) and not any(map(_checkpoints, [*module.modules()][1:])):
                    module.training = True
            yield

    def whole_graph(self) -> AbstractContextManager[None]:
        """Within it, activation checkpointing is off. torch is patched only for a step that uses it."""
        return without_recomputation() if self.recomputes else nullcontext()

    def without_activations(self) -> AbstractContextManager[None]:
        """Within it and a trial, the graph of long rows keeps no tensors, unless the step takes gradients itself."""
        return _saving_nothing() if self._is_long and not self._rehearsal.differentiates else nullcontext()

    @property
    def short_batch(self) -> Any:
        """A few rows of `example`, with long sequences cut short, as far as the step still runs on that."""
        return self._rehearsal.batch

    def batch_loss(self, batch: Any) -> Tensor:
        """The loss that the module's `training_step` would minimise, as a mean. Call it inside `trial`."""
        # An unknown step may take gradients of its own, even where the caller wants none.
        with nullcontext() if torch.is_grad_enabled() else self.without_activations():
            return self._step(batch, self._foreign or torch.is_grad_enabled(), nullcontext())

    def inference_trial(self, edit: Edit = ()) -> AbstractContextManager[None]:
        """A trial in which to call `infer`."""
        _ = self._rehearsal  # now, since the caller's hooks must not see it
        return self.trial(edit)

    def infer(self, around: AbstractContextManager[Any] | None = None) -> None:
        """Run the step on `example`, within `around`, and with no graph if it needs none."""
        self._step(self.example, self._rehearsal.differentiates, around or nullcontext())

    def _step(self, batch: Any, with_graph: bool, around: AbstractContextManager[Any]) -> Tensor:
        losses: list[Tensor] = []
        step = self.module.training_step
        vars(self.module)["manual_backward"] = lambda loss, *_, **__: losses.append(loss)
        # An unknown step may change its batch.
        arguments = [copied(batch) if self._foreign else batch]
        if is_param_in_hook_signature(step, "batch_idx", min_args=2):
            arguments.append(0)
        with (
            torch.set_grad_enabled(with_graph),
            self.module.trainer.precision_plugin.train_step_context(),
            around,
        ):
            output = step(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not losses:
            if not isinstance(loss, Tensor):
                raise NoLossError(self.module)
            losses.append(loss)
        total = torch.stack([each.sum() for each in losses]).sum()
        return total / count_rows(batch) if self.summed else total

    @torch.no_grad()
    def loss(self, edit: Edit = ()) -> float:
        """The mean training loss on the sample, penalties included."""
        with self.trial(edit):
            return self._mean_loss()

    @torch.no_grad()
    def loss_spread(self) -> float:
        """The standard deviation of a row's loss.

        A `training_step` gives only a mean, so unless the module is `Scorable` this is estimated from the means of
        groups of rows. It is 0 if there is only one group.
        """
        with self.trial():
            if isinstance(self.module, Scorable):
                return float(torch.cat([*map(self.module.batch_row_losses, self.batches)]).std(correction=0))
            with suppress(Exception):  # a batch that cannot be cut, such as a graph
                groups = []
                for batch, size in zip(self.batches, self.batch_sizes, strict=True):
                    count = max(1, min(math.ceil(_GROUPS / len(self.batches)), size // 2))
                    groups += [some_rows(batch, slice(start, None, count)) for start in range(count)]
                return self._spread_between(groups)
            return self._spread_between(self.batches)

    def _spread_between(self, groups: Sequence[Any]) -> float:
        means = torch.tensor([float(self.batch_loss(group)) for group in groups], dtype=torch.float64)
        sizes = means.new_tensor([*map(count_rows, groups)])
        squares = sizes @ (means - sizes @ means / sizes.sum()).square()
        return math.sqrt(squares / max(1, len(groups) - 1))

    @torch.no_grad()
    def noisy_loss(self, edit: Edit = ()) -> float:
        """The mean loss in a `noisy_trial`. While the shapes stay, each call drops the same units."""
        with self.noisy_trial(edit), own_randomness("noisy loss", self.module.device):
            return self._mean_loss()

    @torch.no_grad()
    def score(self, edit: Edit = ()) -> Score:
        if not isinstance(self.module, Scorable):
            loss = self.loss(edit)
            # The task is unknown, so read the loss as a negative log-likelihood: 1 - the typical row's probability.
            return Score(loss, 1 - math.exp(-max(loss, 0.0)))
        with self.trial(edit):
            losses, errors = zip(*map(self.module.score_batch, self.batches), strict=True)
        return Score(self._mean(losses), self._mean(errors))

    @torch.enable_grad()
    def trace(self, *layers: nn.Module) -> list[LayerTrace]:
        """One `LayerTrace` for each layer. A layer that runs several times a step gives rows for each call."""
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []
        pieces: dict[nn.Module, list[tuple[Tensor, ...]]] = {layer: [] for layer in layers}

        def record(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            calls.append((layer, inputs[0].detach().clone(), output.requires_grad_()))
            # An in-place activation then changes the copy, and not the recorded tensor.
            return output.clone()

        with self.trial(), self.whole_graph():
            for layer in layers:
                layer.register_forward_hook(record)
            for batch, size in zip(self.batches, self.batch_sizes, strict=True):
                calls.clear()
                loss = self.batch_loss(batch) * size
                outputs = [output for _, _, output in calls]
                gradients = torch.autograd.grad(loss, outputs, materialize_grads=True)
                for (layer, *tensors), gradient in zip(calls, gradients, strict=True):
                    pieces[layer].append(tuple(map(_as_rows, (*tensors, gradient))))
        return [LayerTrace(*map(_joined, zip(*pieces[layer], strict=True))) for layer in layers]

    @cached_property
    def _rehearsal(self) -> _Rehearsal:
        candidates = [self.example]
        with suppress(Exception):  # a batch that cannot be cut, such as a graph
            few = some_rows(self.example, slice(_FEW_ROWS))
            candidates[:0] = [*shortened(few), few]
        for batch, differentiates in product(candidates, (False, True)):
            with suppress(Exception), own_randomness("rehearsal", self.module.device):
                for keep_modes in (True, False):
                    with sandbox(self.module, keep_modes):
                        loss = self._step(batch, True, nullcontext() if differentiates else _saving_nothing())
                if loss.isfinite():
                    return _Rehearsal(batch, differentiates)
        return _Rehearsal(self.example, True)

    @cached_property
    def recomputes(self) -> bool:
        """Whether the step uses activation checkpointing, which keeps a layer's outputs out of the graph."""
        if not self._foreign:
            return False
        with (
            self._training_trial(),
            own_randomness("recomputes", self.module.device),
            _CheckpointWatch() as watch,
        ):
            self.batch_loss(self.short_batch if self._is_long else self.batches[0])
        return bool(watch.seen)

    def _mean_loss(self) -> float:
        batches = with_progress(self.batches, "Scoring batches")
        return self._mean([float(self.batch_loss(each)) for each in batches])

    def _mean(self, by_batch: Sequence[float]) -> float:
        total = sum(value * size for value, size in zip(by_batch, self.batch_sizes, strict=True))
        return total / self.n_sampled


def _checkpoints(module: nn.Module) -> bool:
    return vars(module).get("gradient_checkpointing") is True


def _saving_nothing() -> AbstractContextManager[None]:
    def missing(_: None) -> Tensor:
        raise RuntimeError("This pass has kept no activations from which to take gradients.")

    return torch.autograd.graph.saved_tensors_hooks(lambda _: None, missing)


class _CheckpointWatch(TorchFunctionMode):
    seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen = self.seen or any(frame.f_globals is vars(checkpoint) for frame, _ in walk_stack(None))
        return function(*args, **kwargs or {})


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat([*pieces])


def _as_rows(tensor: Tensor) -> Tensor:
    rows = tensor.detach().reshape(-1, tensor.shape[-1])
    return rows.to(torch.promote_types(rows.dtype, torch.float32))
