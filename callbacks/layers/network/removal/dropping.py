"""Which residual blocks to remove whole, in place of units.

A block is too large a change for a second-order estimate, so what it adds to the loss is measured by running the model
without it. The units' estimates are put on that scale by one trial of their own. Blocks are offered apart from units,
so that the units are then measured, and their readers refitted, in the model as it has become.
"""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from torch import nn

from ....cost import Cost
from ....edits import Edit, Offer
from ....probing.probe import Probe
from ....probing.progress import with_progress
from ....probing.sandbox import own_randomness
from ...tracing.stacks import Block, modules_of, obstacle, without
from ...tracing.tally import Ledger
from ..readings import TINY
from .aiming import Aim
from .cuts import BUDGET_TOLERANCE

# Trying each block alone takes about so many passes over the sample, or one batch a block.
_SCREENING_PASSES = 2
_PATIENCE = 2  # blocks come in the order of their merit, so after so many that do not pay, the rest will not

LeastCost = Callable[[Collection[nn.Module]], float]
"""Gives the model's cost at its narrowest widths, without the given modules."""


def offer_blocks_for_budget(
    probe: Probe, blocks: Sequence[Block], aim: Aim, goal: int, cost: Cost, least: LeastCost
) -> Offer:
    """The blocks whose removal meets `goal` at a lower loss than the units of `aim` alone would. There may be none."""
    cuts, ledger = aim.cuts, aim.cuts.ledger
    alone = _rises_alone(probe, blocks)
    before, estimate = _loss(probe), sum(step.loss for step in aim.plan.order)
    measured = max(_loss(probe, cuts.edit(aim.plan.order)) - before, 0.0) if estimate else 0.0
    scale = measured / (estimate + TINY)
    # Blocks are coarse, so they may end twice the cost's tolerance below the goal.
    floor = goal * (1 - max(BUDGET_TOLERANCE, 2 * cost.tolerance))

    def rest(chosen: Sequence[Block]) -> float:
        """The loss that units must add to meet the goal once the `chosen` blocks have gone."""
        gone = modules_of(chosen)
        left = ledger.total - ledger.cost_of(gone)
        if left - (left - least(gone)) * aim.realised > goal:
            return math.inf
        due = max(left - goal, 0) / (aim.realised + TINY)
        plan = cuts.towards(left - due, gone)
        # One offer takes only part of a width. Beyond that, the loss is taken to grow with the square of the saving.
        return scale * sum(step.loss for step in plan.order) * max(1.0, due / (left - plan.left + TINY)) ** 2

    chosen: list[Block] = []
    rises, best, misses = [0.0], rest([]), 0
    for block in sorted(alone, key=lambda each: alone[each] / (_saving(ledger, [each]) + TINY)):
        more = [*chosen, block]
        if best < math.inf and ledger.total - _saving(ledger, more) < floor:
            continue
        later = rest(more)
        if best == math.inf or rises[-1] + alone[block] + later < best:
            if obstacle(probe, more):
                continue
            rise = _loss(probe, without(more)) - before
            if best == math.inf or rise + later < best:
                chosen, rises, best = more, [*rises, rise], rise + later
                continue
        if (misses := misses + 1) == _PATIENCE:
            break
    values = [(new - old) * probe.n_rows for old, new in pairwise(rises)]
    return _offer(ledger, chosen, values)


def offer_idle_block(
    probe: Probe, blocks: Sequence[Block], ledger: Ledger, noise: float, bar: float
) -> Offer:
    """The block that adds least loss, if that is under `bar` nats. `noise` is how much summed loss is one nat."""
    alone = _rises_alone(probe, blocks)
    best = sorted(alone, key=alone.__getitem__)[:1]
    nats = (_loss(probe, without(best)) - _loss(probe)) * probe.n_rows / noise
    return _offer(ledger, best, [nats], noise) if best and nats < bar else Offer()


def _offer(ledger: Ledger, blocks: Sequence[Block], values: Sequence[float], noise: float = 1.0) -> Offer:
    model_costs = [round(ledger.total - _saving(ledger, blocks[: at + 1])) for at in range(len(blocks))]
    return Offer(values, lambda count: without(blocks[:count]), noise, model_costs)


def _saving(ledger: Ledger, blocks: Sequence[Block]) -> float:
    return ledger.cost_of(modules_of(blocks))


def _rises_alone(probe: Probe, blocks: Sequence[Block]) -> dict[Block, float]:
    """The mean loss that each block's removal adds, on part of the sample, where that is finite."""
    few = probe.part(_SCREENING_PASSES / len(blocks))
    before = _loss(few)
    rises = {each: _loss(few, without([each])) - before for each in with_progress(blocks, "Trying blocks")}
    return {block: max(rise, 0.0) for block, rise in rises.items() if math.isfinite(rise)}


def _loss(probe: Probe, edit: Edit = ()) -> float:
    # The same random numbers each time, for a step that draws its own noise.
    with own_randomness("blocks", probe.module.device):
        return probe.loss(edit)
