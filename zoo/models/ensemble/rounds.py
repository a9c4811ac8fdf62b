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
from zoo.models.training import Plan

_LR = 0.08
# Both an epoch's steps and a batch's rows go by the root of the table's rows.
_STEPS_A_ROOT, _FEWEST_STEPS, _MOST_STEPS = 0.75, 22, 80
_ROWS_A_ROOT, _FEWEST_ROWS, _MOST_ROWS = 4.5, 256, 2048
_GPU_ROWS_A_ROOT, _GPU_MOST_ROWS = 24, 32_768
_FEWEST_MINORITY_ROWS = 2  # in a batch, on average

LEAST_ROUNDS = 3
# A pattern in several columns at once may only show under the weaker regularisation of a later round.
_ROUNDS_OF_PATIENCE = 4
_LENGTHS = 1, 1, 1, 2, 2, 3
_WARM_UP_SHARE = 0.05
# Beyond a small table, each time that the rows grow by this factor spares one round's regularisation.
_SMALL_TABLE, _ROWS_AN_EASING = 3000, 5
# With about as many features as rows a network can fit any labels, and only a strong lasso finds the few that matter.
_LASSO, _LASSO_PER_FEATURE_PER_ROW = 0.12, 8
_FIRST_LASSO_SHARE = 0.2  # the first round has no ramps, and so far fewer inputs to choose among
_MOST_PASSES_A_STEP = 1 / 6
# On random labels, a round's gain is zero or about chi-squared with one degree. The first growth must clear that too.
_CHANCE_NATS = 4
# The summed loss has a standard error of about the root of the rows. To earn another round, a round must gain this
# share of it, and this many times more for each later one, which costs more and gains less.
_LEAST_PROGRESS, _RISE = 0.3, 3


def epoch_plan(n_rows: int, for_gpu: bool, minority_share: float = 1.0) -> Plan:
    """Few and large steps, which Muon makes good use of, in a whole number of passes over the rows.

    `minority_share` is that of the rows outside the largest class. Muon takes a full step on any batch, so one that
    has none of them would be a step in a random direction.
    """
    root = math.sqrt(n_rows)
    rows_a_root, most_rows = (_GPU_ROWS_A_ROOT, _GPU_MOST_ROWS) if for_gpu else (_ROWS_A_ROOT, _MOST_ROWS)
    fewest_rows = min(_FEWEST_MINORITY_ROWS / minority_share, _GPU_MOST_ROWS)
    steps = min(max(_STEPS_A_ROOT * root, _FEWEST_STEPS), _MOST_STEPS)
    batches = max(1, n_rows / max(rows_a_root * root, _FEWEST_ROWS, fewest_rows))
    passes = max(1, round(steps / batches))
    steps_a_pass = round(steps / passes)
    batch_size = min(math.ceil(n_rows / steps_a_pass), max(most_rows, math.ceil(fewest_rows)))
    return Plan(_LR, batch_size, min_steps=passes * steps_a_pass)


class Regularisation(NamedTuple):
    """What holds the networks back in one round.

    Attributes:
        lasso: The penalty on the length of each input's weights, in nats over the root of the rows.
        dropout: The share of a row's columns that are hidden.
        decay: The weight decay of one pass over the rows.
        smooth: Whether the ramps and bumps are hidden.
    """

    lasso: float
    dropout: float
    decay: float
    smooth: bool = False

    @classmethod
    def of_round(cls, index: int, n_rows: int, n_features: int = 0) -> "Regularisation":
        """A smooth function first. Then from what suits a noisy table of this size, down to almost none."""
        lasso = _LASSO * (1 + _LASSO_PER_FEATURE_PER_ROW * n_features / max(n_rows, 1))
        if index == 0:
            return cls(lasso=lasso * _FIRST_LASSO_SHARE, dropout=0.0, decay=1.5, smooth=True)
        eased = index - 1 + math.log(max(1, n_rows / _SMALL_TABLE), _ROWS_AN_EASING)
        return cls(lasso=lasso / 3.5**eased, dropout=0.2 / 2.8**eased, decay=4.2 / 2.2**eased)

    def step_decay(self, passes_a_step: float) -> float:
        """The weight decay of a step. On a table of only a few batches, it would otherwise wipe the weights out."""
        return self.decay * min(passes_a_step, _MOST_PASSES_A_STEP)


@dataclass(frozen=True)
class Rounds:
    """Rounds of growing length, the first of `unit` epochs."""

    unit: int = 1

    def at(self, epoch: int) -> tuple[int, range]:
        """The index of the round that `epoch` belongs to, and that round's epochs."""
        index, epochs = 0, range(self.unit * _LENGTHS[0])
        while epoch not in epochs:
            index += 1
            epochs = range(epochs.stop, epochs.stop + self.unit * _LENGTHS[min(index, len(_LENGTHS) - 1)])
        return index, epochs

    def just_ended(self, epoch: int) -> int:
        """How many rounds are over if a new one starts with `epoch`, and else 0."""
        index, epochs = self.at(epoch)
        return index if epoch == epochs.start else 0


class RestartSchedule(RoundSchedule):
    """Raises the rate quickly in each round, and lowers it to zero by the round's end or the Trainer's limit.

    Nothing is left to learn once the callbacks have finished. One last step, at a rate of zero, has Lightning
    validate and save the pruned model.
    """

    def __init__(self, optimizer: Optimizer, trainer: Trainer, rounds: Rounds) -> None:
        self._rounds = rounds
        # A Trainer that fits again makes a new schedule, but counts its epochs on.
        self.first_epoch = trainer.current_epoch
        self._limit = trainer.current_epoch + RunLength.of(trainer).epochs_left
        super().__init__(optimizer, trainer)

    @property
    def done(self) -> bool:
        return self.last_epoch > self.finish_step

    def get_lr(self) -> list[Any]:
        epoch = self.first_epoch + self.last_epoch / self.epoch_steps
        epochs = self._rounds.at(math.floor(epoch))[1]
        length = min(epochs.stop, self._limit) - epochs.start
        share = (epoch - epochs.start) / length if length > 0 and not self.done else 1.0
        return [rate * max(0.0, min(share / _WARM_UP_SHARE, 1 - share)) for rate in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().state_dict().items() if key not in ("_rounds", "_limit")}


@dataclass
class OutOfFoldGrowth(Policy):
    """After each round, keep its units and train wider networks, if it lowered the out-of-fold loss by `price` nats."""

    state_keys = ()

    price: float
    rounds: Rounds

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if not (ended := self.rounds.just_ended(evidence.epoch)):
            return
        gain = next(iter(evidence.gains), 0.0)
        progress = _LEAST_PROGRESS * _RISE ** (ended - _ROUNDS_OF_PATIENCE) * math.sqrt(evidence.n_rows)
        if ended >= _ROUNDS_OF_PATIENCE and gain <= max(self.price, progress):
            yield Decision("finish")
        elif gain > self.price + (0 if evidence.history else _CHANCE_NATS):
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
        bar = self.price * PRUNING_MARGIN
        if costs := [*takewhile(lambda cost: cost < bar, evidence.costs())]:
            yield Decision("prune", f"each step costs under {bar:g} nats out of fold", len(costs))
        yield Decision("finish")
