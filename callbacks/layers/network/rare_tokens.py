"""Showing a model the tokens that a sample lacks, so that the units which serve them do not look idle.

A sample of some thousand tokens covers a small part of a vocabulary. As in the Good-Turing estimate, the chance of an
unseen token is estimated by the share of a batch's tokens that no earlier batch has had. In every other batch, that
share of each embedding's lookups is replaced by random entries. A table that the sample covers, such as that of the
positions, is thus left alone.
"""

import torch
from torch import Tensor, nn


class RareTokens:
    def __init__(self) -> None:
        self._seen: dict[nn.Module, Tensor] = {}
        self._batch = 0

    def hook_embeddings(self, root: nn.Module) -> None:
        """Call it within a trial, whose end removes the hooks."""
        for each in root.modules():
            if isinstance(each, nn.Embedding):
                each.register_forward_pre_hook(self._replace)

    def turn_to(self, batch: int) -> None:
        """Call it before each batch, with the batch's number in its pass."""
        self._batch = batch
        if batch == 0:
            self._seen = {}

    def _replace(self, table: nn.Embedding, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        # A subclass may take something else, such as a mask from which it works out positions.
        tokens = arguments[0] if len(arguments) == 1 else None
        if not isinstance(tokens, Tensor) or tokens.is_floating_point():
            return None
        size, entries = len(table.weight), tokens.long()
        if not ((entries >= 0) & (entries < size)).all():
            return None
        # The number of the first batch that has each entry, which stays the same when a layer is run again.
        first = self._seen.setdefault(table, torch.full((size,), torch.inf, device=tokens.device))
        first[entries] = first[entries].clamp(max=self._batch)
        if self._batch % 2 == 0:
            return None
        share = (first[entries] == self._batch).float().mean()
        is_replaced = torch.rand(tokens.shape, device=tokens.device) < share
        return (torch.randint_like(entries, size).to(tokens).where(is_replaced, tokens),)
