"""The models' matrix products, each through the library that does it fastest."""

from typing import Any

import torch
from torch import Tensor

# torch gives float32 products to MKL, which takes twice oneDNN's time on AMD's AVX-512 cores.
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN starts more slowly, and compiles a kernel for each shape.
_LEAST_MULTIPLICATIONS = 1_500_000
_LEAST_SIDE = 4


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`"""
    if not _suits_onednn(left, right):
        return left @ right
    result: Tensor = _ByOneDNN.apply(left, right)  # type: ignore[no-untyped-call]
    return result


def affine(weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """(outputs, rows), from `weight` (outputs, inputs), `bias` (outputs, 1) and `x` (rows, inputs)."""
    columns = x.T
    return (
        product(weight, columns).add_(bias) if _suits_onednn(weight, columns) else bias.addmm(weight, columns)
    )


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product that mixed precision leaves alone."""
    if left.is_meta or not torch.is_autocast_enabled(left.device.type):
        return product(left, right)
    with torch.autocast(left.device.type, enabled=False):
        return product(left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        _HAS_ONEDNN
        and not torch.compiler.is_compiling()
        and left.ndim == right.ndim == 2
        and left.numel() * right.shape[1] >= _LEAST_MULTIPLICATIONS
        and min(*left.shape, right.shape[1]) >= _LEAST_SIDE
        and left.is_cpu
        and left.dtype == right.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and bool(torch.backends.mkldnn.enabled)
    )


class _ByOneDNN(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        context.save_for_backward(left, right)
        return onednn_product(left, right)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (left, right), (for_left, for_right) = context.saved_tensors, context.needs_input_grad
        return product(gradient, right.T) if for_left else None, product(
            left.T, gradient
        ) if for_right else None


def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for float32 matrices, without a gradient, by the operation that torch's compiler uses."""
    # It reads its second operand where it lies, and has fast kernels for these two layouts only.
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")
    return result
