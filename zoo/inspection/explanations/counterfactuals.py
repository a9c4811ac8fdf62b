"""The search for a small change that makes a soft tree answer otherwise, for many rows at once.

A changed cell takes one of its column's *options*: a category, or a round value within the training range. A gate's
logit is a sum over the columns, so each option's part of each logit is computed once. The search is greedy:

1. Try a few options of every column. If some flip the answer, bisect towards the row's own value, and take the nearest.
2. If none does, take the one that most raises the probability of reaching a leaf with another answer, and repeat.
3. If that fails, climb: set each column in turn to the option that comes nearest to a flip (coordinate ascent).
4. Undo each change that the flip does not need, and make the others as small as possible.

So a change with fewer columns wins, and then one of fewer standard deviations. Columns change independently.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding

from zoo.datamodules import Column, Encoder
from zoo.datamodules.encoding.columns import NumberColumn
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.trees.routing import leaves_under_edges

Margin = Callable[[Tensor, Tensor], Tensor]
"""From rows' numbers (n,) and outputs (n, tries, outputs) to how far each try is past the flip, (n, tries)."""

_OPTIONS_PER_COLUMN = 512  # about three digits of a number
_FIRST_TRIES = 128  # of numbers in step 1, over all columns; each column gets at least its two ends
_REFINED = 6  # only the most promising flips are bisected, to save time
_SWEEPS = 2  # of the climb, so that a column can react to the later ones
_SINGLE_STEPS = 5  # after these, the columns taken at each step double, or a wide table would take too long
_CLEAR_MARGIN = 1e-4  # above rounding error, so that predicting the changed row gives the same answer
_BLOCK_CELLS = 1 << 20  # bounds the memory


class Options(NamedTuple):
    """All columns' options, with those of one column in order.

    Attributes:
        parts: What each adds to each gate's logit, (options, gates).
        level: A number's scaled value, in which distances are measured.
        ordered: Whether it is a number or a date, and not a category.
        tried_first: Whether it is one of the few that step 1 tries.
    """

    column: Tensor
    value: Tensor
    parts: Tensor
    level: Tensor
    ordered: Tensor
    tried_first: Tensor


class CounterfactualSearch:
    """The search that this file describes. It leaves the `frozen` columns alone.

    It takes one block of rows at a time, whose state `_search` sets up. The methods' `rows` are positions in it.
    """

    _rows: Tensor  # the block's positions among all rows, as `margin` takes them
    _chosen: Tensor  # the option that each cell has taken so far, or -1, (rows, columns)
    _logits: Tensor  # the gates' logits with those options, (rows, gates)
    _parts: Tensor  # what each cell's own value adds to each logit, (rows, columns, gates)
    _nearest: Tensor  # the option that is nearest to each cell's own value, (rows, columns)

    def __init__(self, model: SoftDecisionTree, encoder: Encoder, frozen: Collection[str], margin: Margin):
        self.model, self.encoder, self.margin = model, encoder, margin
        self.owners = encoder.owners
        used = set(self.owners[model.gate_weight.any(0)].tolist())
        self.free = [at for at in sorted(used) if encoder.columns[at].name not in frozen]
        if self.free:
            self.options = _options(model, encoder, self.free)
            self.tries = self.options.tried_first.nonzero()[:, 0]

    def run(self, values: Tensor) -> Tensor:
        """Values (rows, columns) after the change. A row for which none was found stays as it was."""
        changed = values.clone()
        if self.free:
            step = max(1, _BLOCK_CELLS // (len(self.tries) * self.model.n_leaves))
            for rows in torch.arange(len(values)).split(step):
                chosen = self._search(rows, values[rows])
                changed[rows] = torch.where(chosen < 0, values[rows], self.options.value[chosen])
        return changed

    def _search(self, rows: Tensor, values: Tensor) -> Tensor:
        """The option taken in each cell (rows, columns), or -1."""
        x, weight = self.encoder.expand(values).to(self.model.dtype), self.model.gate_weight
        self._rows, self._logits = rows, self.model.gate_logits(x).T.contiguous()
        self._parts = torch.zeros(*values.shape, len(weight), dtype=x.dtype)
        for column in self.free:
            self._parts[:, column] = x[:, self.owners == column] @ weight[:, self.owners == column].T
        self._nearest, self._missing = self._nearest_options(values), values.isnan()
        self._chosen, unchanged = torch.full(values.shape, -1), self._logits.clone()
        wanted = self._wanted_leaves()
        active, found = torch.arange(len(rows)), torch.zeros(len(rows), dtype=torch.bool)
        columns = self.options.column[self.tries]
        for step in range(len(self.free)):
            logits = self._logits_with(active, self.tries.expand(len(active), -1))
            taken = self._chosen[active][:, columns] >= 0
            margins = self._margins(active, logits).masked_fill(taken, -torch.inf)
            flips = (margins > _CLEAR_MARGIN).any(1)
            if flips.any():
                self._take(active[flips], self._cheapest_flip(active[flips], margins[flips]))
                found[active[flips]] = True
                active, logits, taken, margins = (each[~flips] for each in (active, logits, taken, margins))
            if not len(active):
                break
            # Behind sharp gates the margin is flat, but the log-probability of reaching a wanted leaf is not.
            log_paths = self.model.router(logits.flatten(0, 1).T, log=True).unflatten(1, taken.shape)
            progress = (log_paths + wanted[active].T[:, :, None]).logsumexp(0).masked_fill(taken, -torch.inf)
            progress = torch.where(progress.isfinite().any(1, keepdim=True), progress, margins)
            for _ in range(min(2 ** max(0, step - _SINGLE_STEPS), len(self.free))):
                best, at = progress.max(1)
                active, progress, at = (each[best.isfinite()] for each in (active, progress, at))
                self._take(active, self.tries[at])
                progress.masked_fill_(columns == columns[at, None], -torch.inf)
            if not len(active):
                break
        for _ in range(2):  # from where those steps ended, and failing that from the row itself
            if len(stuck := (~found).nonzero()[:, 0]):
                found[stuck] = self._climb(stuck)
                self._chosen[~found], self._logits[~found] = -1, unchanged[~found]
        self._take_back()
        return self._chosen

    def _climb(self, rows: Tensor) -> Tensor:
        """Sets each column in turn to what brings the flip nearest. Says which rows then flip."""
        for column in self.free * _SWEEPS:
            self._undo(rows[self._chosen[rows, column] >= 0], column)
            tries = self.tries[self.options.column[self.tries] == column]
            margins = self._margins(rows, self._logits_with(rows, tries.expand(len(rows), -1)))
            self._take(rows, tries[margins.argmax(1)])
        return self._present_margins(rows)[:, 0] > _CLEAR_MARGIN

    def _wanted_leaves(self) -> Tensor:
        """(rows, leaves): 0 for leaves that answer otherwise and that the free columns can lead to, else -inf."""
        everyone, task = torch.arange(len(self._rows)), self.model.task
        leaves = task.link(self.model.leaf_values).expand(len(everyone), -1, -1)
        highest, lowest = self._logits.clone(), self._logits.clone()
        for column in self.free:
            parts = self.options.parts[self.tries[self.options.column[self.tries] == column]]
            highest += (parts.amax(0) - self._parts[:, column]).relu()
            lowest -= (self._parts[:, column] - parts.amin(0)).relu()
        closed = torch.stack([lowest > 0, highest < 0], 2).flatten(1).to(highest.dtype)
        wanted = self.margin(self._rows, leaves) > 0
        reachable = wanted & (closed @ leaves_under_edges(self.model.topology, closed) == 0)
        return torch.where(reachable.any(1, keepdim=True), reachable, wanted).log()

    def _cheapest_flip(self, rows: Tensor, margins: Tensor) -> Tensor:
        """For each row, the nearest option that flips its answer. `margins` (rows, tries) are those of step 1."""
        distance = self._distance(rows, self.tries.expand(len(rows), -1))
        distance[margins <= _CLEAR_MARGIN] = torch.inf
        # Of the tries that move one column one way, only the nearest is worth refining.
        columns = self.options.column[self.tries]
        ways = 2 * columns + (self.tries > self._nearest[rows][:, columns])
        nearest = distance.new_full((len(rows), 2 * len(self.encoder.columns)), torch.inf)
        distance[distance > nearest.scatter_reduce_(1, ways, distance, "amin").gather(1, ways)] = torch.inf
        before = self._present_margins(rows)
        # Linear interpolation of the margin estimates at what share of the distance the answer flips.
        share = torch.where(self.options.ordered[self.tries], before / (before - margins), 1).clamp(0.01, 1)
        guess = (distance * share).nan_to_num(torch.inf, torch.inf)
        guess, at = guess.topk(min(_REFINED, len(self.tries)), largest=False)
        options = self._retreat(rows, self.tries[at])
        best = self._distance(rows, options).masked_fill(guess.isinf(), torch.inf).argmin(1)
        return options[torch.arange(len(rows)), best]

    def _take_back(self) -> None:
        """Undoes each change in turn if the answer stays flipped, and else makes it as small as it can be."""
        several = (self._chosen >= 0).sum(1) > 1
        for undoing in (True, False):
            for column in (self._chosen[several] >= 0).any(0).nonzero()[:, 0].tolist():
                rows = (several & (self._chosen[:, column] >= 0)).nonzero()[:, 0]
                options = self._undo(rows, column)
                if undoing:
                    margins = self._present_margins(rows)[:, 0]
                    rows, options = rows[margins <= _CLEAR_MARGIN], options[margins <= _CLEAR_MARGIN]
                else:
                    options = self._retreat(rows, options[:, None])[:, 0]
                self._take(rows, options)

    def _retreat(self, rows: Tensor, far: Tensor) -> Tensor:
        """Bisects from options (rows, tries) that flip the answer towards the rows' own values."""
        nearest = self._nearest[rows[:, None], self.options.column[far]]
        near = torch.where(self.options.ordered[far], nearest - (far - nearest).sign(), far)
        while ((far - near).abs() > 1).any():
            middle = far + (near - far).div(2, rounding_mode="trunc")
            flips = self._margins(rows, self._logits_with(rows, middle)) > _CLEAR_MARGIN
            far, near = torch.where(flips, middle, far), torch.where(flips, near, middle)
        return far

    def _take(self, rows: Tensor, options: Tensor) -> None:
        self._logits[rows] += self._shift(rows, options[:, None])[:, 0]
        self._chosen[rows, self.options.column[options]] = options

    def _undo(self, rows: Tensor, column: int) -> Tensor:
        """Puts the rows' own values back in `column`, and returns the options that they had taken."""
        options = self._chosen[rows, column]
        self._logits[rows] -= self._shift(rows, options[:, None])[:, 0]
        self._chosen[rows, column] = -1
        return options

    def _shift(self, rows: Tensor, options: Tensor) -> Tensor:
        """What each option (rows, tries) adds to each logit, (rows, tries, gates)."""
        cells = rows[:, None] * self._parts.shape[1] + self.options.column[options]
        return embedding(options, self.options.parts).sub_(embedding(cells, self._parts.flatten(0, 1)))

    def _logits_with(self, rows: Tensor, options: Tensor) -> Tensor:
        """The logits (rows, tries, gates) if each of the options (rows, tries) were taken."""
        return self._shift(rows, options).add_(self._logits[rows, None])

    def _margins(self, rows: Tensor, logits: Tensor) -> Tensor:
        outputs = self.model.task.mix(self.model.router(logits.flatten(0, 1).T), self.model.leaf_values)
        return self.margin(self._rows[rows], outputs.unflatten(0, logits.shape[:2]))

    def _present_margins(self, rows: Tensor) -> Tensor:
        return self._margins(rows, self._logits[rows, None])

    def _distance(self, rows: Tensor, options: Tensor) -> Tensor:
        """A new category counts as one standard deviation, and so does filling a cell."""
        cells, level = (rows[:, None], self.options.column[options]), self.options.level
        moved = (level[options] - level[self._nearest[cells]]).abs() + self._missing[cells]
        return torch.where(self.options.ordered[options], moved, 1)

    def _nearest_options(self, values: Tensor) -> Tensor:
        nearest = torch.zeros(values.shape, dtype=torch.long)
        for at in self.free:
            if scaling := self.encoder.columns[at].scaling:
                own = (self.options.column == at).nonzero()[:, 0]
                between = self.options.value[own[:-1]] / 2 + self.options.value[own[1:]] / 2
                nearest[:, at] = own[torch.searchsorted(between, values[:, at].nan_to_num(scaling.center))]
        return nearest


def _options(model: SoftDecisionTree, encoder: Encoder, free: list[int]) -> Options:
    values = [_values_to_try(encoder.columns[at]) for at in free]
    table = torch.full((max(map(len, values)), len(encoder.columns)), torch.nan, dtype=torch.float64)
    for at, own in zip(free, values, strict=True):
        table[: len(own), at] = torch.from_numpy(own)
    features, pieces = encoder.expand(table).to(model.dtype), []
    for at, own in zip(free, values, strict=True):
        column, count, owned = encoder.columns[at], len(own), (encoder.owners == at).nonzero()[:, 0]
        level, parts = features[:count, owned[0]], features[:count, owned] @ model.gate_weight[:, owned].T
        first = torch.full((count,), not column.scaling)
        first[torch.linspace(0, count - 1, max(2, _FIRST_TRIES // len(free))).round().long()] = True
        if column.scaling:
            # Both sides of each gate that reads this column alone, so that no narrow band is stepped over.
            weight, alone = model.gate_weight[:, owned[0]], model.gate_weight.count_nonzero(1) <= len(owned)
            crossed = (-model.gate_bias[:, 0] / weight)[alone & (weight != 0)].sort().values
            between = torch.searchsorted(level, (crossed[1:] + crossed[:-1]) / 2)
            first[between.clamp(max=count - 1)] = True
        ordered = torch.full((count,), bool(column.scaling))
        pieces.append((torch.full((count,), at), table[:count, at], parts, level, ordered, first))
    return Options(*map(torch.cat, zip(*pieces, strict=True)))


def _values_to_try(column: Column) -> NDArray[Any]:
    if not (isinstance(column, NumberColumn) and (scaling := column.scaling)):
        return column.levels(_OPTIONS_PER_COLUMN)
    ends = np.array([column.minimum, column.maximum])
    if scaling.squash:
        low, high = np.arcsinh((ends - scaling.center) / scaling.spread)
        spaced = scaling.center + scaling.spread * np.sinh(np.linspace(low, high, _OPTIONS_PER_COLUMN))
    else:
        spaced = np.linspace(column.minimum, column.maximum, _OPTIONS_PER_COLUMN)
    digits = -np.floor(np.log10(np.gradient(spaced).clip(min=1e-300))).astype(int)
    digits = digits.clip(max=0) if column.whole else digits
    rounded = np.array([*map(round, spaced.tolist(), digits.tolist())])
    return np.unique(np.concatenate([ends, rounded.clip(*ends)]))
