"""When a whole network grows. Growth makes every later step slower, so both rules plan over the length of the run."""

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from ..scheduling.losses import Estimate
from .base import Decision, Evidence, Policy
from .learning_curve import Curve, Point

# The share of the steps that the final size gets under both rules, since a gain builds up slowly.
_LAST_STAGE = 0.3
_FIRST_TRIAL = 0.1  # the share of the run from which its learning curve is extrapolated at the earliest
_MOST_SLOWDOWN = 2.0  # of one growth on trial, so that a mistake wastes at most half of the trial's time
_PATIENCE = 2  # growth ends after more than so many empty offers in a row, since each rests on one sample
_SURE = 2.0  # standard errors, for a one-sided test at about 2.5%


@dataclass
class PacedPolicy(Policy):
    """A policy that reads the run's progress. It starts by taking the growth that hardly slows a step.

    A small network's step is mostly overhead, so there is nothing to save by keeping it smaller.

    Args:
        free_slowdown: The factor by which growth may slow a step in all, and still be taken at once.
    """

    paced = True

    free_slowdown: float = 1.0
    spent: float = field(default=1.0, init=False)  # the slowdown so far
    strikes: int = field(default=0, init=False)
    next_check: int = field(default=0, init=False)

    @property
    def charges_time(self) -> bool:
        return self.spent >= self.free_slowdown

    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.in_rounds:  # the run then lasts as long as growth does, so there is no end to plan for
            if count := self._on_offer(evidence):
                yield Decision("grow", "it is worth its price", count)
            elif self.strikes > _PATIENCE:
                yield Decision("finish")
        elif self.charges_time:
            yield from self.plan(evidence)
        else:
            count = _worthwhile(evidence)
            self.spent *= evidence.slowdowns[count - 1] if count else self.free_slowdown
            if not self.charges_time:
                yield Decision("grow", "it hardly slows a step", count)

    @abstractmethod
    def plan(self, evidence: Evidence) -> Iterator[Decision]:
        """Decide on the growth that is not free."""

    def _on_offer(self, evidence: Evidence) -> int:
        """How many changes gain anything. Each growth step that finds none doubles the wait for the next."""
        if evidence.epoch < self.next_check:
            return 0
        count = _worthwhile(evidence)
        self.strikes = 0 if count else self.strikes + 1
        self.next_check = evidence.epoch + 2**self.strikes
        return count


def _worthwhile(evidence: Evidence) -> int:
    """How many of the changes on offer gain anything."""
    return sum(gain > 0 for gain in evidence.gains)


@dataclass
class StagedPolicy(PacedPolicy):
    """Grow to the callback's final size in stages, each of which is about twice as large as the one before.

    The full-sized model gets the last 30% of the steps. The other stages share the rest in proportion to their sizes,
    since a small model soon levels off. From one block to eight, the blocks then do 56% of the work of a fixed eight.

    Example:
        >>> from zoo.callbacks import BlockInsertion
        >>> insertion = BlockInsertion(max_blocks=8, growth_policy=StagedPolicy())
    """

    reads_recent_loss = False

    # The model's cost when the stages began and at their end, and the stage that it is in.
    first: int = field(default=0, init=False)
    goal: float = field(default=0, init=False)
    stage: int = field(default=0, init=False)

    def plan(self, evidence: Evidence) -> Iterator[Decision]:
        if not self.first:
            self.first, self.goal = evidence.model_cost, evidence.final_cost
            if self.goal == math.inf:
                raise ValueError("StagedPolicy needs a final size: max_blocks, max_params or max_hidden.")
        n_stages = max(1, math.ceil(math.log2(max(self.goal / self.first, 1)) - 1e-9))
        factor = (self.goal / self.first) ** (1 / n_stages)
        sizes = [factor**stage for stage in range(n_stages)]
        shares = [(1 - _LAST_STAGE) * size / sum(sizes) for size in sizes] + [_LAST_STAGE]
        if evidence.timed:  # progress is then a share of the time, and a larger model's steps take more of it
            shares = [share * factor**stage for stage, share in enumerate(shares)]
        *starts, whole = accumulate(shares)
        is_last_chance = evidence.epochs_left < 2
        stage = n_stages if is_last_chance else bisect_right(starts, evidence.progress * whole + 1e-9)
        if stage > self.stage or (stage == n_stages and not evidence.others_growing):
            self.stage = stage
            yield from self._grow_to(evidence, round(self.first * factor**stage))
            if stage == n_stages and (evidence.model_cost >= self.goal or not evidence.others_growing):
                yield Decision("finish")

    def _grow_to(self, evidence: Evidence, target: int) -> Iterator[Decision]:
        def cost_after(count: int) -> int:
            return evidence.model_cost_after(Decision("grow", count=count))

        # One offer may not reach the target, so go on for as long as whole offers are taken.
        while (before := evidence.model_cost) < target and (offered := _worthwhile(evidence)):
            count = max(1, bisect_right(range(1, offered + 1), target, key=cost_after))
            yield Decision("grow", f"on the way to {self.goal:,.0f} {evidence.cost_unit}", count)
            if count < offered or evidence.model_cost == before:
                return


@dataclass
class ForecastPolicy(PacedPolicy):
    """Grow only where the larger model will be ahead at the end of the run, as far as the learning curve can tell.

    The curve is that of the training steps' own losses (see learning_curve.py). The *cost* of a growth is the fall in
    loss that is forgone because a slower model takes fewer steps. A limit on steps counts as a limit on time: that
    which the present model would need for them.

    The *gain* of the last growth is how far the loss now lies under the smaller model's curve. The next gain is taken
    to be its lower confidence bound, scaled by the steps that are left on a log scale. If that exceeds the cost, the
    model grows so that a step takes up to twice as long. The first growth has no gain to go by, and is tried early,
    while a mistake is cheap.

    Each growth is on trial until the steps have doubled, or for half of the rest of the run. If the loss has not fallen
    by then, or the smaller model is sure to be ahead at the end, it is undone and growth ends. It also ends when a
    larger model would get too few of the steps. So a run has time for about three doublings.

    Example:
        >>> from zoo.callbacks import BlockInsertion
        >>> at_most_twelve = BlockInsertion(max_blocks=12, growth_policy=ForecastPolicy())
    """

    # The learning curves of the present size and of the one before.
    points: list[Point] = field(default_factory=list, init=False)
    smaller: list[Point] = field(default_factory=list, init=False)
    # The factor by which the last growth slowed a step, and the run's projected steps before that growth.
    slowdown: float = field(default=_MOST_SLOWDOWN, init=False)
    pace: float = field(default=0.0, init=False)
    # The optimizer's step count when the policy was last asked, and when the model last grew.
    seen: int = field(default=0, init=False)
    grown_at: int = field(default=0, init=False)
    holds_growth: bool = field(default=False, init=False)  # while a growth is on trial, other callbacks wait

    def plan(self, evidence: Evidence) -> Iterator[Decision]:
        steps, left = evidence.step, evidence.steps_left
        # The first quarter of a size's steps show the warm-up, or the recovery from growth.
        self.points = [each for each in self.points if 4 * each[0] >= 3 * self.grown_at + steps]
        self.points.append((max((self.seen + steps) / 2, 1), *evidence.recent_loss))
        self.seen = steps
        if self.holds_growth:
            if steps - self.grown_at >= min(self.grown_at, left):
                yield from self._judge(evidence, steps)
        elif left / self.slowdown < _LAST_STAGE * (steps + left / self.slowdown):
            yield Decision("finish")
        elif Curve(self.points).at(steps + left) <= 0 < self.points[-1][1]:
            return  # the forecast loss reaches zero without any growth
        elif self.smaller:
            gain, end = self._gain, steps + left / self.slowdown
            # A gain builds up with the logarithm of the steps, so a late growth brings less than the last one has.
            share = math.log(end / steps) / math.log(steps / self.grown_at)
            cost = Curve(self.smaller).fall(end, steps + left)
            if share * (gain.mean - _SURE * gain.standard_error) > cost:
                yield from self._try(evidence, steps)
        elif evidence.progress >= _FIRST_TRIAL and len(self.points) > 1:
            yield from self._try(evidence, steps)

    @property
    def _gain(self) -> Estimate:
        """The gain of the last growth. It builds up over time, so only the later points count."""
        return Curve(self.smaller).gain(self.points[len(self.points) // 2 :])

    def _try(self, evidence: Evidence, steps: int) -> Iterator[Decision]:
        if not (offered := self._on_offer(evidence)):
            if self.strikes > _PATIENCE:
                yield Decision("finish")
            return
        count, size = max(1, bisect_right(evidence.slowdowns[:offered], _MOST_SLOWDOWN)), evidence.size
        slowdown = evidence.slowdowns[count - 1]
        yield Decision("remember")
        yield Decision("grow", "on trial", count)
        if evidence.size == size:
            yield Decision("finish")
            return
        self.smaller, self.points = self.points, []
        self.slowdown, self.pace = slowdown, _projected_steps(evidence)
        self.grown_at, self.holds_growth = steps, True

    def _judge(self, evidence: Evidence, steps: int) -> Iterator[Decision]:
        self.holds_growth, gain, left = False, self._gain, evidence.steps_left
        if evidence.timed:
            self.slowdown = max(self.pace / _projected_steps(evidence), 1.0)
        # An undo loses the trial's steps, but leaves faster ones.
        lead = gain.mean - Curve(self.smaller).fall(steps + left, self.grown_at + left * self.slowdown)
        fall = Curve(self.smaller[-1:]).gain(self.points[-1:])
        if lead < -_SURE * gain.standard_error or fall.mean <= fall.standard_error:
            yield Decision("undo", "the larger model would not be ahead at the end")
            yield Decision("finish")


def _projected_steps(evidence: Evidence) -> float:
    """The steps that the whole run would take at the present speed."""
    return max(evidence.steps_left, 1) / max(1 - evidence.progress, 1e-9)
