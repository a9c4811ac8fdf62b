"""The edits that add and remove the units between two Linear layers."""

import torch
from torch import Tensor, nn

from ..edits import Edit, TensorEdit, own_tensors, reslice
from .layout import Layout
from .safety import keep_channels


def insert_units(
    writer: nn.Linear,
    reader: nn.Linear,
    layout: Layout,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor,
    outgoing: Tensor | None = None,
) -> Edit:
    """Append units that compute `activation(inputs @ weight.T + bias)`.

    Shapes: `inputs` (rows, in), `weight` (units, in), `bias` (units,), `outgoing` (out, units), zero by default.
    """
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


def keep_units(
    writer: nn.Linear, reader: nn.Linear, layout: Layout, keep: list[int], outgoing: Tensor, offset: Tensor
) -> Edit:
    """Keep the units `keep`, give the reader the weights `outgoing` (out, old units), and add `offset` to its bias."""
    edit = [reslice(reader, "weight", keep=keep, dim=1, value=outgoing)]
    if reader.bias is not None:
        edit.append(reslice(reader, "bias", value=reader.bias.detach() + offset))
    return [*edit, *keep_channels([writer, *layout.norms_before, *layout.norms_after, *layout.slopes], keep)]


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
