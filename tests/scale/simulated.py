"""A stand-in for a GPU. Its tensors claim the meta device and keep their values on the CPU.

Like CUDA it refuses operands from two devices, `.numpy()` and CPU generators. It notes each operation, and which
of them would make the host wait. It also refuses the operations that CUDA or MPS lacks.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TAKE_A_HOST_NUMBER = {"where", "fill_", "masked_fill", "masked_fill_", *_INDEXING}
_READ_VALUES = {"_local_scalar_dense", "equal", "nonzero", "bincount", "_unique2", "masked_select"}


class OnDevice(torch.Tensor):
    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.on_host = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {}, waits=[])

    def __repr__(self):
        return f"OnDevice({self.on_host})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self):
        return self.on_host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


class Ledger(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.waits = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return _run(operation, args, kwargs or {}, self.waits)


def _run(operation, args, kwargs, waits):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    wrappers = {id(each.on_host): each for each in tensors if isinstance(each, OnDevice)}
    target = kwargs.get("device")
    if not wrappers and target != DEVICE:
        return operation(*args, **kwargs)
    name = operation.overloadpacket.__name__
    on_host = [each for each in tensors if not isinstance(each, OnDevice)]
    if name in ("_to_copy", "copy_"):
        if (on_host or target not in (None, DEVICE)) and not kwargs.get("non_blocking"):
            waits.append(operation)
    else:
        _refuse_mixing(operation, name, args, kwargs, on_host if wrappers else [])
        _refuse_missing_kernels(name, args)
        indices = [each for each in args[1] if each is not None] if name in _INDEXING else []
        if name in _READ_VALUES or any(each.dtype == torch.bool or each.is_cpu for each in indices):
            waits.append(operation)
    if torch.Tag.inplace_view in operation.tags:
        with torch._C._DisableTorchDispatch():
            operation(*args, **kwargs)
    args, kwargs = tree_map_only(OnDevice, lambda each: each.on_host, (args, kwargs))
    result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if target else {}))
    if target not in (None, DEVICE) or (name == "copy_" and id(args[0]) not in wrappers):
        return result
    written = wrappers if operation._schema.is_mutable else {}
    return tree_map_only(
        torch.Tensor, lambda each: written[id(each)] if id(each) in written else OnDevice(each), result
    )


def _refuse_missing_kernels(name, args):
    if name == "frexp":
        raise RuntimeError("MPS has no frexp")
    if name == "bincount" and len(args) > 1 and args[1] is not None:
        raise RuntimeError("CUDA has no weighted bincount under deterministic=True")


def _refuse_mixing(operation, name, args, kwargs, on_host):
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} on the device was given a CPU generator")
    if name.startswith("_fused_"):
        for together in zip(*(each for each in args[:4] if each and isinstance(each, list)), strict=True):
            if len({(each.dtype, each.is_contiguous()) for each in together}) > 1:
                raise RuntimeError(f"{operation} needs weights, gradients and moments of one layout")
    takes_numbers = torch.Tag.pointwise in operation.tags or name in _TAKE_A_HOST_NUMBER
    for tensor in on_host:
        is_index = name in _INDEXING and any(tensor is each for each in args[1])
        is_written = operation._schema.is_mutable and tensor is args[0]
        if is_written or not (is_index or (takes_numbers and tensor.ndim == 0)):
            raise RuntimeError(
                f"{operation} mixes the device with a CPU tensor of shape {tuple(tensor.shape)}"
            )


class _FromPython(TorchFunctionMode):
    """torch drops the values of a list on its way to the meta device, so they go by the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            function, args, kwargs = (
                torch.tensor,
                args[1:],
                {"dtype": args[0].dtype, "device": DEVICE} | kwargs,
            )
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(_as_index(each) if isinstance(each, list | range) else each for each in index)
            values = [
                args[0].new_full((), each) if isinstance(each, int | float) else each for each in args[2:]
            ]
            args = args[0], index, *values
        return function(*args, **kwargs)


def _as_index(positions):
    return torch.tensor(positions, dtype=None if positions else torch.long)


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options():
    # A tensor subclass cannot make views of ordinary tensors in inference mode.
    strategy = SingleDeviceStrategy(DEVICE, _Accelerator())
    return {"strategy": strategy, "accelerator": "auto", "inference_mode": False}


@contextmanager
def simulated_device():
    with (
        patch("torch.optim.optimizer._get_fused_kernels_supported_devices", lambda: ["cpu", "meta"]),
        _FromPython(),
        Ledger() as ledger,
    ):
        yield ledger
