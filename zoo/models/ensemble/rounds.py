"""The course of a fit: how long each step and round is, how hard it is regularised, and when the rounds end."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from zoo.callbacks import RoundSchedule
from zoo.callbacks.policies import Decision, Evidence, Policy
from zoo.callbacks.policies.base import PRUNING_MARGIN
from zoo.callbacks.scheduling.run_length import RunLength
from zoo.models.numerics.blocks import MOST_GPU_BATCH
from zoo.models.recipe import SMALL_BATCHES, Plan

# The values in this file were chosen on the tables of `benchmarks.ablation`, which shows what each is worth.
_LR = 0.08  # high, since a round has only some dozens of steps
# The steps of an epoch and the rows of a batch both grow with the square root of the table's rows, within these limits.
# The time of an epoch is then about in proportion to the rows, and a small table still gets enough steps to converge.
_STEPS_PER_SQRT_ROWS, _STEPS = 0.75, (22, 80)
_BATCH_PER_SQRT_ROWS, _GPU_BATCH_PER_SQRT_ROWS = 4.5, 24

LEAST_ROUNDS = 3  # the smooth one, the strongly regularised one, and one more
# Growth goes on this long whatever the gains: an interaction may only show under a later round's weaker regularisation.
_ROUNDS_OF_PATIENCE = 4
_WARM_UP_SHARE = 0.05  # of a round, so that its first step, which may follow pruning, moves nothing
# A large table needs less regularisation. Beyond the rows of a small one, it is divided by `_EASING` each time that
# the rows grow by the factor.
_SMALL_TABLE, _ROWS_FACTOR_PER_EASING = 3000, 5
_LASSO, _DROPOUT, _DECAY = 0.12, 0.2, 4.2  # in the second round, as strong as a small, noisy table needs
_EASING = 3  # each later round divides them by this, so that a few rounds span the useful range
_LEAST_DROPOUT = 0.01  # less changes nothing, and still takes a tenth of a step's time
# With about as many features as rows a network can fit any labels, and only a strong lasso finds the few that matter.
_LASSO_PER_FEATURE_PER_ROW = 8
_MOST_PASSES_PER_STEP = 1 / 6  # see `step_decay`
# To earn another round, round r must gain this · `_EASING`^(r - `_ROUNDS_OF_PATIENCE`) · √rows nats.
# √rows is about the standard error of the summed loss. The threshold rises since later rounds cost more and gain less.
_LEAST_PROGRESS = 0.3


def epoch_plan(n_rows: int, for_gpu: bool) -> Plan:
    """Few and large steps, which Muon makes good use of, in whole passes or, on a very large table, part of one."""
    root = math.sqrt(n_rows)
    per_root, (least_rows, most_rows) = _BATCH_PER_SQRT_ROWS, SMALL_BATCHES
    if for_gpu:
        per_root, most_rows = _GPU_BATCH_PER_SQRT_ROWS, MOST_GPU_BATCH
    steps = min(max(_STEPS_PER_SQRT_ROWS * root, _STEPS[0]), _STEPS[1])
    batches = max(1, n_rows / max(per_root * root, least_rows))
    passes = max(1, round(steps / batches))
    steps_per_pass = round(steps / passes)
    return Plan(_LR, min(math.ceil(n_rows / steps_per_pass), most_rows), passes * steps_per_pass, "muon")


class Regularisation(NamedTuple):
    """How strongly the networks are regularised in one round.

    Attributes:
        lasso: λ, the weight of the group lasso in the objective that `ensemble` states.
        dropout: The share of a row's columns that are hidden.
        decay: The weight decay of one pass over the rows.
        smooth: Whether the ramps are hidden.
    """

    lasso: float
    dropout: float
    decay: float
    smooth: bool = False

    @classmethod
    def of_round(cls, index: int, n_rows: int, n_features: int = 0) -> "Regularisation":
        """A smooth function first. Then from what suits a noisy table of this size, down to almost none."""
        lasso = _LASSO * (1 + _LASSO_PER_FEATURE_PER_ROW * n_features / max(n_rows, 1))
        if index == 0:  # without ramps there is less to overfit
            return cls(lasso / _EASING, 0.0, _DECAY / _EASING, smooth=True)
        share = _EASING ** -(index - 1 + math.log(max(1, n_rows / _SMALL_TABLE), _ROWS_FACTOR_PER_EASING))
        dropout = _DROPOUT * share
        return cls(lasso * share, dropout if dropout >= _LEAST_DROPOUT else 0.0, _DECAY * share)

    def step_decay(self, passes_per_step: float) -> float:
        """The weight decay of a step. It is capped, or on a table of a few batches it would wipe out the weights."""
        return self.decay * min(passes_per_step, _MOST_PASSES_PER_STEP)


@dataclass(frozen=True)
class Rounds:
    """Rounds of 1, 1, 1, 2, 2, 3, 3... times `unit` epochs: with less regularisation there is more to learn."""

    unit: int = 1

    def at(self, epoch: int) -> tuple[int, range]:
        """The index of the round that `epoch` belongs to, and that round's epochs."""
        index, epochs = 0, range(self.unit)
        while epoch not in epochs:
            index += 1
            epochs = range(epochs.stop, epochs.stop + self.unit * math.ceil(index / 2))
        return index, epochs

    def just_ended(self, epoch: int) -> int:
        """How many rounds are over if a new one starts with `epoch`, and else 0."""
        index, epochs = self.at(epoch)
        return index if epoch == epochs.start else 0


class RestartSchedule(RoundSchedule):
    """Raises the rate from zero in each round, and lowers it to zero by the round's end or the Trainer's limit.

    Nothing is left to learn once the callbacks have finished. One last step, at a rate of zero, has Lightning
    validate and save the pruned model.
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, rounds: Rounds) -> None:
        self._rounds = rounds
        # A Trainer that fits again makes a new schedule, but counts its epochs on.
        self.first_epoch = trainer.current_epoch
        self._limit = trainer.current_epoch + RunLength.of(trainer).epochs_left
        super().__init__(optimizer, trainer, finishing_epochs=0)

    @property
    def done(self) -> bool:
        return self.last_epoch > self.finish_step

    def get_lr(self) -> list[Any]:
        epoch = self.first_epoch + self.last_epoch / self.epoch_steps
        epochs = self._rounds.at(math.floor(epoch))[1]
        deadline = self.first_epoch + self.deadline_step / self.epoch_steps
        length = min(epochs.stop, self._limit, deadline) - epochs.start
        share = (epoch - epochs.start) / length if length > 0 and not self.done else 1.0
        return [rate * max(0.0, min(share / _WARM_UP_SHARE, 1 - share)) for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key not in ("_rounds", "_limit")}


@dataclass
class OutOfFoldGrowth(Policy):
    """Keeps a snapshot of each round that lowers the out-of-fold loss by more than `price` nats.

    From the fourth round on, growth ends at the first gain under a threshold that rises with each round.
    """

    state_keys = ()

    price: float
    rounds: Rounds

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if not (ended := self.rounds.just_ended(evidence.epoch)):
            return
        gain = next(iter(evidence.gains), 0.0)
        progress = _LEAST_PROGRESS * _EASING ** (ended - _ROUNDS_OF_PATIENCE) * math.sqrt(evidence.n_rows)
        if ended >= _ROUNDS_OF_PATIENCE and gain <= max(self.price, progress):
            yield Decision("finish")
        elif gain > self.price:
            yield Decision("grow", f"the last round gained {gain:.1f} nats out of fold")


@dataclass
class OutOfFoldPruning(Policy):
    """After the last round, remove all that the out-of-fold loss does without."""

    state_keys = ()

    price: float
    rounds: Rounds

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.others_growing or self.rounds.just_ended(evidence.epoch) < LEAST_ROUNDS:
            return
        yield from self._removals(evidence)

    def conclude(self, evidence: Evidence) -> Iterator[Decision]:
        """A deadline may cut the last round short."""
        if evidence.out_of_time and not evidence.history:
            yield from self._removals(evidence)

    def _removals(self, evidence: Evidence) -> Iterator[Decision]:
        bar = self.price * PRUNING_MARGIN
        if costs := [*takewhile(lambda cost: cost < bar, evidence.costs())]:
            yield Decision("prune", f"each step costs under {bar:g} nats out of fold", len(costs))
        yield Decision("finish")
