"""The rules to beat: Torch-Pruning's Taylor and magnitude rules, ranking by activations, and dropping blocks.

A rule for widths has two variants, and takes the one with the lower loss on the sample. In a transformer they prune
the feed-forward layers alone, or some heads too. In the CNN they take the same share of each width, or rank all
channels together. BatchNorm statistics are measured again on the sample.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch_pruning
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from benchmarks.speed.cases import Case, Part

WIDTH_RULES = "Taylor", "magnitude", "activations"
MOST_SHARE = 0.97  # of a width
NEAR = 0.015  # a search for a latency ends this near to it


class Isolated(nn.Module):
    """The layers of a `Part` alone, since Torch-Pruning's graph does not get through every transformer."""

    def __init__(self, writers: list[nn.Linear], reader: nn.Linear) -> None:
        super().__init__()
        self.writers = nn.ModuleList(each for each in writers if each.out_features == reader.in_features)
        self.reader = reader

    def forward(self, x: Tensor) -> Tensor:
        return self.reader(sum(each(x) for each in self.writers))


class Rivals:
    """Measures the sample's gradients and activations once, for all rules.

    Args:
        shares: Keeps the share of each width that gives a latency, where that does not depend on the seed or rule.
    """

    def __init__(self, case: Case, shares: dict[object, float]) -> None:
        self.case, self.shares = case, shares
        self.net = net = copy.deepcopy(case.net).eval()
        self.activity: dict[str, Any] = defaultdict(float)
        self.influence: dict[int, float] = defaultdict(float)
        self.scores: dict[object, Tensor] = {}
        with ExitStack() as hooks:
            for name, layer in net.named_modules():
                if isinstance(layer, nn.Linear | nn.BatchNorm2d):
                    hooks.enter_context(layer.register_forward_hook(partial(self._note_activity, name)))
            for at, block in enumerate(net.get_submodule(case.stack)):
                hooks.enter_context(block.register_forward_hook(partial(self._note_influence, at)))
            for batch in case.sample:
                case.loss(net, *batch).backward()

    @torch.no_grad()
    def _note_activity(self, name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        """As Minitron ranks: the mean over positions, and then the norm over rows."""
        x = inputs[0].abs() if isinstance(layer, nn.Linear) else output.relu().movedim(1, -1)
        self.activity[name] += x.reshape(len(x), -1, x.shape[-1]).mean(1).square().sum(0)

    @torch.no_grad()
    def _note_influence(self, at: int, block: nn.Module, inputs: Any, output: Any) -> None:
        """As ShortGPT ranks: one minus the cosine between a block's input and its output."""
        output = output[0] if isinstance(output, tuple) else output
        if output.shape == inputs[0].shape:
            cosines = functional.cosine_similarity(inputs[0], output, -1 if self.case.parts else 1)
            self.influence[at] += float(1 - cosines.mean())

    def pruned(self, rule: str, latency: float) -> nn.Module:
        if rule == "blocks":
            return self._recalibrated(self._with_fewer_blocks(latency))
        nets = []
        for variant in (False, True):
            if self.case.parts:
                make, key = partial(self._transformer, rule, (1 - latency) * variant), (variant, latency)
            else:
                make, key = partial(self._cnn, rule, variant), object()
            if key not in self.shares:
                self.shares[key] = self._share_for(make, latency)
            if self.shares[key] <= MOST_SHARE:
                nets.append(self._recalibrated(make(self.shares[key])))
        return min(nets, key=lambda net: self.case.mean_loss(net, self.case.sample[:3]))

    def _share_for(self, make: Callable[[float], nn.Module], latency: float) -> float:
        """By the method of false position. Over `MOST_SHARE` if that latency is out of reach."""
        low, high = ((share, self.case.latency(make(share))) for share in (0.0, MOST_SHARE))
        if high[1] > latency + NEAR:
            return 1.0
        for _ in range(8):
            share, found = min(low, high, key=lambda each: abs(each[1] - latency))
            if abs(found - latency) <= NEAR:
                break
            share = low[0] + (high[0] - low[0]) * (low[1] - latency) / (low[1] - high[1])
            point = share, self.case.latency(make(share))
            low, high = (point, high) if point[1] > latency else (low, point)
        return share

    def _with_fewer_blocks(self, latency: float) -> nn.Module:
        """The number of blocks whose latency is nearest."""
        order = sorted(self.influence, key=self.influence.__getitem__)

        def make(share: float) -> nn.Module:
            net = copy.deepcopy(self.case.net)
            for at in sorted(order[: round(share * len(order))], reverse=True):
                del net.get_submodule(self.case.stack)[at]
            return net

        if ("blocks", latency) not in self.shares:
            self.shares["blocks", latency] = self._share_for(make, latency)
        return make(self.shares["blocks", latency])

    def _recalibrated(self, net: nn.Module) -> nn.Module:
        update_bn(self.case.sample, net)
        return net.eval()

    def _cnn(self, rule: str, together: bool, share: float) -> nn.Module:
        net = copy.deepcopy(self.net)
        for new, old in zip(net.parameters(), self.net.parameters(), strict=True):
            new.grad = old.grad.clone()
        names = {layer: name for name, layer in net.named_modules()}

        def by_activity(group: Any) -> Tensor:
            layers = (item.dep.target.module for item in group)
            found = sum(
                self.activity[names[each]].sqrt() for each in layers if isinstance(each, nn.BatchNorm2d)
            )
            return found / found.mean()

        torch_pruning.pruner.BasePruner(
            net,
            self.case.train[:2][0],
            by_activity if rule == "activations" else _importance(rule),
            pruning_ratio=min(share, 0.75),
            global_pruning=together,
            round_to=self.case.round_to,
            ignored_layers=[net[-1]],
        ).step()
        net.zero_grad()
        return net

    @torch.no_grad()
    def _transformer(self, rule: str, head_share: float, share: float) -> nn.Module:
        net, multiple = copy.deepcopy(self.case.net), self.case.round_to
        for at, block in enumerate(net.get_submodule(self.case.stack)):
            for part in self.case.parts:
                scores = self._scores(rule, f"{self.case.stack}.{at}", part)
                if part.heads:
                    scores = scores.view(part.heads, -1).sum(1)
                    count = part.heads - int(part.heads * head_share + 0.2)
                else:
                    count = multiple * max(1, round(len(scores) * (1 - share) / multiple))
                gone = torch.ones_like(scores, dtype=torch.bool).index_fill(
                    0, scores.topk(count).indices, False
                )
                for name in (*part.writers, part.reader):
                    layer, reads = block.get_submodule(name), name == part.reader
                    channels = gone.repeat_interleave(layer.weight.shape[reads] // len(gone)).nonzero()
                    remove = getattr(torch_pruning, f"prune_linear_{'in' if reads else 'out'}_channels")
                    remove(layer, channels.flatten().tolist())
        return net

    @torch.enable_grad()
    def _scores(self, rule: str, block: str, part: Part) -> Tensor:
        """The importance of each input of the part's reader."""
        if rule == "activations":
            return self.activity[f"{block}.{part.reader}"].sqrt()
        if (key := (rule, block, part.reader)) not in self.scores:
            *writers, reader = (
                self.net.get_submodule(f"{block}.{each}") for each in (*part.writers, part.reader)
            )
            graph = torch_pruning.DependencyGraph()
            graph.build_dependency(Isolated(writers, reader), torch.zeros(1, writers[0].in_features))
            channels = [*range(reader.in_features)]
            group = graph.get_pruning_group(writers[0], torch_pruning.prune_linear_out_channels, channels)
            self.scores[key] = _importance(rule)(group)
        return self.scores[key]


def _importance(rule: str) -> Any:
    return getattr(torch_pruning.importance, f"Group{rule.capitalize()}Importance")()
