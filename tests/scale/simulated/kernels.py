"""What a GPU refuses, and which of its operations make the host wait."""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch
import yaml

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_A_HOST_NUMBER = {"where", "fill_", "masked_fill", "masked_fill_", *_INDEXING}
_READ_VALUES = {
    *("_local_scalar_dense", "equal", "nonzero", "bincount", "_unique2", "unique_dim", "masked_select"),
    "_linalg_check_errors",
}
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"}
# As torch.use_deterministic_algorithms lists them. It names cumsum too, which has had a deterministic kernel since 2.6.
_NEVER_DETERMINISTIC = {"histc", "put_", "nll_loss2d_forward", "median.dim", "nanmedian.dim"}
# The oldest torch that the project allows lacks this one too.
_LATE_ON_MPS = {"linalg_qr"}


class Traits(NamedTuple):
    """What an operation's signature and tags say. Asking torch for them at each call would double a test's time."""

    name: str
    writes: bool
    changes_view: bool
    draws: bool
    needs_check: bool


@cache
def traits_of(operation):
    name, overload = operation.overloadpacket.__name__, operation.__name__.removesuffix(".default")
    needs_check = (
        name in _INDEXING | _READ_VALUES | _PRODUCTS
        or name.startswith("_fused_")
        or overload in _NEVER_DETERMINISTIC | _missing_on_mps()
    )
    tags = torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded
    return Traits(name, operation._schema.is_mutable, *(tag in operation.tags for tag in tags), needs_check)


def makes_host_wait(name, args):
    """A mask's size must be read back, and an index on the host must be sent over."""
    indices = [each for each in args[1] if each is not None] if name in _INDEXING else []
    return name in _READ_VALUES or any(each.dtype == torch.bool or each.is_cpu for each in indices)


def refuse_mixing(operation, name, args, on_host):
    """Raises if any of the CPU tensors `on_host` may not meet device tensors in this operation."""
    for tensor in on_host:
        takes_numbers = torch.Tag.pointwise in operation.tags or name in _TAKE_A_HOST_NUMBER
        is_index = name in _INDEXING and any(tensor is each for each in args[1])
        is_written = operation._schema.is_mutable and tensor is args[0]
        if is_written or not (is_index or (takes_numbers and tensor.ndim == 0)):
            raise RuntimeError(
                f"{operation} mixes the device with a CPU tensor of shape {tuple(tensor.shape)}"
            )


def refuse_missing_kernel(kind, operation, name, args):
    """Every device refuses what CUDA does, so that most cases need to run only on MPS, which refuses more."""
    overload = operation.__name__.removesuffix(".default")
    if kind != "cuda" and overload in _missing_on_mps():
        raise NotImplementedError(f"MPS has no {operation}")
    if name in _PRODUCTS and not args[0].is_floating_point():
        raise NotImplementedError(f"CUDA has no {operation} of integers")
    is_weighted_count = name == "bincount" and len(args) > 1 and args[1] is not None
    if overload in _NEVER_DETERMINISTIC or is_weighted_count:
        raise RuntimeError(f"CUDA refuses this {operation} under Trainer(deterministic=True)")
    if name.startswith("_fused_"):
        for together in zip(*(each for each in args[:4] if each and isinstance(each, list)), strict=True):
            if len({(each.dtype, each.is_contiguous()) for each in together}) > 1:
                raise RuntimeError(f"{operation} needs weights, gradients and moments of one layout")


@cache
def _missing_on_mps():
    """The overloads that MPS cannot run, by torch's own table of kernels."""
    text = (files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    table = {each["func"].partition("(")[0]: each for each in yaml.load(text, yaml.CSafeLoader)}
    backends = {}
    for overload, entry in table.items():
        delegate = table.get(entry.get("structured_delegate"), {})
        backends[overload] = " ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())])
    # An overload that serves all devices may only call another, as `frexp` calls the one that takes `out`.
    incomplete = {
        overload.partition(".")[0]
        for overload, keys in backends.items()
        if re.search(r"\bCPU\b", keys) and not re.search(r"\b(MPS\b|Composite)", keys)
    }
    return _LATE_ON_MPS | {
        overload
        for overload, keys in backends.items()
        if overload.partition(".")[0] in incomplete and not re.search(r"\bMPS\b", keys)
    }


def _linear_backward(x, gradient, weight, wanted):
    rows = gradient.reshape(-1, len(weight))
    gradients = gradient @ weight, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)
    return tuple(each if is_wanted else None for each, is_wanted in zip(gradients, wanted, strict=True))


def _max_pool2d_backward(gradient, x, *window):
    _, indices = torch.ops.aten.max_pool2d_with_indices(x, *window)
    size, stride, padding, dilation, ceil = (*window, *(None, [], [0], [1], False)[len(window) :])
    return torch.ops.aten.max_pool2d_with_indices_backward(
        gradient, x, size, stride, padding, dilation, ceil, indices
    )


def _widening(softmax):
    return lambda x, dim, to_float: softmax(x.float() if to_float else x, dim, False)


def _narrowing(backward):
    return lambda gradient, output, dim, dtype: backward(gradient, output, dim, output.dtype).to(dtype)


#: Stand-ins for what the CPU lacks. MPS runs `linear` and `max_pool2d` whole, and CUDA's softmax can take half
#: precision to float32.
HOST_KERNELS = {
    "linear_backward": _linear_backward,
    "max_pool2d_backward": _max_pool2d_backward,
    "_softmax": _widening(torch._softmax),
    "_log_softmax": _widening(torch._log_softmax),
    "_softmax_backward_data": _narrowing(torch._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(torch._log_softmax_backward_data),
}
