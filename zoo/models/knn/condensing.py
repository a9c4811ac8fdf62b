"""Keeping only the rows that a nearest-neighbour classifier needs (Hart 1968; Alpaydın 1997)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from zoo.callbacks import ArchitectureCallback, Decision, Evidence, Offer, Policy, Probe
from zoo.callbacks.protocols import Resizable
from zoo.models.knn.neighbours import Store, Voting, point_ids
from zoo.models.numerics.blocks import LEAST_BATCH

_SPARE_NEIGHBOURS = 16  # known beyond k, to take the places of dropped ones without a new search


def sweep(store: Store, rows: Store, voting: Voting) -> Store:
    """Goes through `rows` in a random order, and adds to `store` each one that the store so far gets wrong."""
    known = len(store)
    for turn in torch.randperm(len(rows)).to(rows.labels.device).split(LEAST_BATCH):
        block = rows[turn]
        store += block[_missed(store, block, voting)]
    # Rows too close for the search to tell apart stay wrong even when stored. They must not be added twice.
    ids = point_ids(store.points)
    return store[:known] + store[known:][~torch.isin(ids[known:], ids[:known])]


def _missed(store: Store, block: Store, voting: Voting) -> Tensor:
    """Which rows of a block to store. Each one that is stored becomes a neighbour of the rows after it."""
    wrong, nearest = np.ones(len(block), bool), np.full(len(block), np.inf)
    if len(store):
        index, distances = voting.nearest(store, block.points, voting.k)
        wrong = ~_right(store, index, distances, block.labels, voting).all(1).cpu().numpy()
        nearest = distances[:, 0].cpu().numpy()
    if wrong.any():
        labels, between = block.labels.cpu().numpy(), torch.cdist(block.points, block.points, voting.norm)
        for row, gaps in enumerate(between.cpu().numpy()):
            if wrong[row]:
                closer = row + 1 + np.flatnonzero(gaps[row + 1 :] < nearest[row + 1 :])
                wrong[closer], nearest[closer] = labels[closer] != labels[row], gaps[closer]
    return torch.from_numpy(wrong).to(block.labels.device)


def unneeded(store: Store, rows: Store, voting: Voting) -> list[int]:
    """Stored rows that can go, one after another, without any of `rows` turning from right to wrong.

    Only a few spare neighbours of each row are known, so another call may find more.
    """
    index, distances = voting.nearest(store, rows.points, voting.k + _SPARE_NEIGHBOURS)
    right = _right(store, index[:, : voting.k], distances[:, : voting.k], rows.labels, voting)
    listed = index.flatten()
    # For each stored row, the rows that have it among their neighbours.
    listers = (listed.argsort() // index.shape[1]).split(listed.bincount(minlength=len(store)).tolist())
    kept = torch.ones(len(store), dtype=torch.bool, device=index.device)
    dropped: list[int] = []
    for candidate, near in enumerate(listers):
        voters = min(voting.k, len(store) - len(dropped) - 1)
        kept[candidate] = False
        alive = kept[index[near]]
        voting_now = alive & (alive.cumsum(1) <= voters)
        if voters and voting_now.sum() == voters * len(near):
            who, how_far = (each[near][voting_now].view(-1, voters) for each in (index, distances))
            if (_right(store, who, how_far, rows.labels[near], voting) >= right[near]).all():
                dropped.append(candidate)
                continue
        kept[candidate] = True
    return dropped


def _right(store: Store, index: Tensor, distances: Tensor, labels: Tensor, voting: Voting) -> Tensor:
    """(rows, 2): whether the nearest neighbour, and whether the vote, gives each row its label."""
    answers = torch.stack([store.labels[index[:, 0]], voting.tally(store, index, distances).argmax(1)], 1)
    return answers == labels[:, None]


@runtime_checkable
class Condensable(Resizable, Protocol):
    def propose_sweep(self) -> Offer:
        """Offer, as one change, to store the rows that a sweep gets wrong. Its value is their number."""


@dataclass
class SweepPolicy(Policy):
    def decide(self, evidence: Evidence) -> Iterator[Decision]:
        if evidence.gains:
            yield Decision("grow", f"a sweep got {evidence.gains[0]:.0f} wrong")
        else:
            yield Decision("finish")


class Condensing(ArchitectureCallback[Condensable]):
    """Sweeps the training set before each epoch, until a sweep stores nothing. `WeightedKNN` adds it by itself."""

    def __init__(self) -> None:
        super().__init__(SweepPolicy(), None, sample_rows=2)

    def find_target(self, module: LightningModule) -> Condensable:
        if not isinstance(module, Condensable):
            raise ValueError(f"Condensing needs a WeightedKNN, not a {type(module).__name__}.")
        return module

    def propose_growth(self, probe: Probe) -> Offer:
        return self.target.propose_sweep()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.finished:
            rank_zero_warn(
                f"Condensing was cut short after {trainer.current_epoch} sweeps, so the store may get training "
                "rows wrong. Allow more epochs."
            )
