"""Growing and pruning two Linear layers with an element-wise activation between them.

The *writer* is the layer that makes the hidden units, and the *reader* is the layer that takes them in. Since the
activation is known as a function, new units can be fitted to the residual and valued under a prior on their weights.
The whole-network engine cannot do that.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...edits import Edit, Offer, TensorEdit, own_tensors, reslice
from ...probing.probe import Probe
from ...protocols import GrowthInit, Ranking
from .layout import Layout
from .new_units import best_units, random_units, residual_unit
from .quadratic import LossOfOutputs, Quadratic, differentiate
from .removal import cheapest_units


@dataclass(eq=False)
class LinearPair:
    """The hidden units that `writer` makes and `reader` reads.

    Args:
        layout: What lies between the two.
        decay: The loss, summed over the rows, includes a penalty of decay * w² / 2 on both layers' weights.
        full_rank: The units that it takes to move each output independently. A narrower layer is a bottleneck
            that can fit the training rows and still generalise badly, so the gains of units up to this number are
            shrunk towards their mean: a strong one then brings the weak ones in with it.
        loss_of: The loss as a function of the reader's outputs. It saves running the whole module to get curvatures.
    """

    size_unit = "units"

    writer: nn.Linear
    reader: nn.Linear
    layout: Layout
    decay: float = 0.0
    full_rank: int = 1
    loss_of: LossOfOutputs | None = None

    @property
    def size(self) -> int:
        return len(self.writer.weight)

    def propose_units(self, probe: Probe, *, limit: int, init: GrowthInit, priced: bool) -> Offer:
        biased = self.writer.bias is not None
        if not priced:
            written, read = probe.trace(self.writer, self.reader)
            unit = (
                random_units(written.inputs, self.reader.out_features, 1)
                if init == "random"
                else residual_unit(written.inputs, read.gradient, self.layout.activation, biased)
            )
            return Offer([0.0], lambda _: self._with(written.inputs, *unit))
        if not (loss := self._quadratic(probe)):
            return Offer()
        inputs = loss.sample.inputs
        missing = max(self.full_rank - self.size, 0)
        gains, units = best_units(loss, limit, missing, biased or bool(self.layout.norms_before))
        gains[:missing] = _pooled(gains[:missing])

        def take(count: int) -> Edit:
            if init == "random":
                return self._with(inputs, *random_units(inputs, self.reader.out_features, count))
            return self._with(inputs, units.weight[:count], units.bias[:count])

        return Offer(gains, take, loss.sample.noise)

    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        if ranking == "loss":
            return self._priced_removals(probe)
        hidden = probe.trace(self.reader)[0].inputs
        outgoing_norm = self.reader.weight.detach().abs().sum(0)
        # Without a bias that can absorb its mean, even a constant unit is needed.
        variance = hidden.var(0) if self.reader.bias is not None else hidden.square().mean(0)
        values = variance if ranking == "variance" else variance.sqrt() * outgoing_norm
        order = values.argsort()[:-1].tolist()

        def take(count: int) -> Edit:
            removed, outgoing = order[:count], self.reader.weight.detach()
            offset = outgoing[:, removed] @ hidden.mean(0)[removed].to(outgoing)
            return self._without(removed, outgoing, offset)

        return Offer(values[order].tolist(), take)

    def _priced_removals(self, probe: Probe) -> Offer:
        if self.size == 1 or not (loss := self._quadratic(probe)):
            return Offer()
        # The quadratic model holds near the present weights only, so at most half of the units go at once.
        limit, spare = self.size // 2, max(self.size - self.full_rank, 0)
        ranked = limit if limit <= spare else self.size - 1
        removals = cheapest_units(loss, self.writer.weight.detach(), ranked)
        costs = removals.costs[:spare] + _pooled(removals.costs[spare:])

        def take(count: int) -> Edit:
            return self._without(removals.units[:count], *removals.fold(count, self.size))

        return Offer(costs[:limit], take, loss.sample.noise)

    def _without(self, removed: list[int], outgoing: Tensor, offset: Tensor) -> Edit:
        """Remove units, give the reader the weights `outgoing` (out, old units), and add `offset` to its bias."""
        reader, layout, keep = self.reader, self.layout, sorted({*range(self.size)} - {*removed})
        edit = [reslice(reader, "weight", keep=keep, dim=1, value=outgoing)]
        if reader.bias is not None:
            edit.append(reslice(reader, "bias", value=reader.bias.detach() + offset.to(reader.weight)))
        for module in (self.writer, *layout.norms_before, *layout.norms_after, *layout.slopes):
            edit += [
                reslice(module, name, keep=keep) for name, each in own_tensors(module).items() if each.ndim
            ]
        return edit

    def _with(self, inputs: Tensor, weight: Tensor, bias: Tensor, outgoing: Tensor | None = None) -> Edit:
        """Append units that compute `activation(inputs @ weight.T + bias)`.

        Shapes: `inputs` (rows, in), `weight` (units, in), `bias` (units,), `outgoing` (out, units), zero by default.
        """
        writer, reader, layout = self.writer, self.reader, self.layout
        outgoing = weight.new_zeros(reader.out_features, len(weight)) if outgoing is None else outgoing
        edit = [reslice(writer, "weight", append=weight), reslice(reader, "weight", append=outgoing, dim=1)]
        if writer.bias is not None:
            edit.append(reslice(writer, "bias", append=bias))
        for prelu in layout.slopes:
            edit.append(reslice(prelu, "weight", append=prelu.weight.mean().expand(len(weight))))
        if layout.norms_before or layout.norms_after:
            linear = inputs @ weight.T
            wanted = linear + bias
            given = linear if writer.bias is None else wanted
            for norm in layout.norms_before:
                edit += _extend_norm(norm, given, wanted)
                given = wanted
            for norm in layout.norms_after:
                edit += _extend_norm(norm, layout.activation(wanted), layout.activation(wanted))
        return edit

    def _quadratic(self, probe: Probe) -> Quadratic | None:
        sample = differentiate(probe, self.writer, self.reader, self.loss_of)
        return Quadratic(sample, self.reader, self.layout.activation, self.decay) if sample else None


def _pooled(values: list[float]) -> list[float]:
    """Shrink each estimate halfway to their mean. A negative one counts as zero."""
    worth = [max(value, 0.0) for value in values]
    return [(value + sum(worth) / len(worth)) / 2 for value in worth]


def _extend_norm(norm: nn.BatchNorm1d | nn.SyncBatchNorm, given: Tensor, wanted: Tensor) -> list[TensorEdit]:
    """New channels that turn `given` into `wanted`, which differs by a shift, in train and eval mode alike."""
    variance = given.var(0, correction=0)
    values = {
        "running_mean": given.mean(0),
        "running_var": variance,
        "weight": torch.sqrt(variance + norm.eps),
        "bias": wanted.mean(0),
    }
    return [reslice(norm, name, append=values[name]) for name in own_tensors(norm) if name in values]
