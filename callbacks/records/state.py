"""What a resizing callback remembers of a run, and how that reaches a checkpoint or the parent process."""

from collections.abc import Callable
from copy import copy, deepcopy
from dataclasses import asdict
from inspect import signature
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.hooks import RemovableHandle

from ..checkpointing.exact_resume import ExactResume
from ..checkpointing.loading import adopt_next_shapes, resize_on_load
from ..edits import Offer, Ranking
from ..policies import Policy
from ..probing.probe import Probe
from ..protocols import Resizer
from ..scheduling.losses import StepLosses
from ..scheduling.timing import Timing
from ..stacks.numbering import Numbering
from ..trainer.internals import averaged_copies, callbacks_of
from ..trainer.twins import Twins
from .history import Change


class ResizingState(ExactResume):
    """The state of an `ArchitectureCallback`. A new fit starts it afresh, and a continued or resumed fit keeps it.

    Attributes:
        grows: False for a callback that prunes.
        numbering: The names that the layers had when the run began, to which the options refer.
        totals: The FLOPs or the latencies that have been measured.
        snapshot: The weights and the optimizer state that the policy last asked to remember.
        loss_before_change: The summed loss before the last change, and how much of that loss is one nat. The next
            growth step reads the realised gain from them.
        has_looked: Whether the policy has read any measurement of the model.
        concluded: Whether the policy's `conclude` has run since the last growth step.
        plain_state: The attributes that a checkpoint stores as they are, under their own names.
    """

    grows: ClassVar[bool] = True
    plain_state: ClassVar = ["finished", "seed", "snapshot", "loss_before_change", "has_looked", "concluded"]
    # `ArchitectureCallback` supplies these.
    target: Any
    resizer: Resizer
    final_cost: Callable[[Probe], float]
    propose_growth: Callable[[Probe], Offer]
    propose_removals: Callable[[Probe, Ranking], Offer]

    def __init__(self, policy: Policy, part: str | None, timing: Timing) -> None:
        self.part_name = part
        self._initial_policy, self._initial_timing = policy, timing
        self._fitting = False
        self._fitted_id: int | None = None
        self._load_hook: RemovableHandle | None = None
        self._reset()

    def _reset(self) -> None:
        self.policy = deepcopy(self._initial_policy)
        self.timing = deepcopy(self._initial_timing)
        self.losses = StepLosses()
        self.history: list[Change] = []
        self.finished = False
        self.twins = Twins()
        self.numbering = Numbering()
        self.totals: dict[int, int] = {}
        self.snapshot: dict[str, Any] | None = None
        self.loss_before_change: tuple[float, float] | None = None
        self._loaded_policy_state: dict[str, Any] = {}
        self.seed = torch.initial_seed()
        self.has_looked = self.concluded = False

    def _adopt_policy(self, policy: Policy) -> None:
        """Follow `policy`, from the state that a checkpoint has given or that the previous fit has left."""
        continued = type(policy) is type(self.policy)
        policy.load_state_dict(self.policy.state_dict() if continued else self._loaded_policy_state)
        self.policy = policy

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._load_hook = resize_on_load(pl_module)
        for average in averaged_copies(trainer):
            resize_on_load(average)
        self._fitting = stage == "fit"
        if self._fitting:
            if trainer.current_epoch == 0 or self._fitted_id != id(pl_module):
                self._reset()
            self._fitted_id = id(pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Nothing of ours stays on the module, so that it pickles without this package.
        self.twins.release()
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None

    @property
    def part_key(self) -> tuple[str | None, str]:
        """Equal for callbacks that resize the same thing."""
        return self.part_name, self.resizer.size_unit

    @property
    def state_key(self) -> str:
        return f"{type(self).__name__}[{self.part_name}]" if self.part_name else type(self).__name__

    def state_dict(self) -> dict[str, Any]:
        self.twins.look()
        # The constructor's plain arguments are not restored. They tell a reader of the checkpoint how it was trained.
        given = {name: vars(self)[name] for name in signature(type(self)).parameters if name in vars(self)}
        plain = type(None), str, int, float, bool
        return {
            "policy": self.policy.state_dict(),
            "history": [asdict(change) for change in self.history],
            **{name: copy(getattr(self, name)) for name in self.plain_state},
            **self.timing.state_dict(),
            "losses": self.losses.state_dict(),
            "twins": dict(self.twins.originals),
            "numbering": deepcopy(self.numbering.names),
            "totals": dict(self.totals),
            "options": {name: each for name, each in given.items() if type(each) in plain},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing an earlier checkpoint must not rewind the record of the run.
        if self._fitting or self._fitted_id is None:
            self._restore(state_dict)

    def _restore(self, state_dict: dict[str, Any]) -> None:
        self._loaded_policy_state = state_dict["policy"]
        self.policy.load_state_dict(state_dict["policy"])
        self.history = [Change(**change) for change in state_dict["history"]]
        vars(self).update({name: copy(state_dict[name]) for name in self.plain_state})
        self.timing.load_state_dict(state_dict)
        self.losses.load_state_dict(state_dict["losses"])
        self.twins.originals = dict(state_dict["twins"])
        self.numbering.names = deepcopy(state_dict["numbering"])
        self.totals.update(state_dict["totals"])

    def state_for_parent(self, trainer: Trainer) -> dict[str, Any]:
        return self.state_dict()

    def adopt_from_worker(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self._restore(state)
        self._fitted_id = id(trainer.lightning_module)
        adopt_next_shapes(trainer.lightning_module)


def resizing_callbacks(trainer: Trainer) -> list[ResizingState]:
    """In the order in which they act: pruning first, so that it never sees untrained parts."""
    found = (each for each in callbacks_of(trainer) if isinstance(each, ResizingState))
    return sorted(found, key=lambda each: each.grows)


def one_for_each_part(trainer: Trainer) -> list[ResizingState]:
    """One callback for each resized part: where a part is both grown and pruned, the one that grows it."""
    return list({each.part_key: each for each in resizing_callbacks(trainer)}.values())
