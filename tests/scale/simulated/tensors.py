"""Tensors that claim a device and keep their values on the CPU.

As on a GPU, they refuse operands from the host, `.numpy()` and CPU generators, and draw random numbers from a
generator of their own. A `Ledger` notes each operation, and which of them would make the host wait.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scale.simulated.kernels import (
    HOST_KERNELS,
    makes_host_wait,
    refuse_missing_kernel,
    refuse_mixing,
    traits_of,
)

GENERATOR = torch.Generator()
_CPU = torch.device("cpu")
_DEVICES = {"meta": torch.device("meta"), "cuda": torch.device("cuda", 0), "mps": torch.device("mps", 0)}
_TAKE_PYTHON_VALUES = {
    *(torch.tensor, torch.as_tensor, torch.unravel_index),
    *(torch.Tensor.new_tensor, torch.Tensor.__getitem__, torch.Tensor.__setitem__),
}


class OnDevice(torch.Tensor):
    """Claims to be on the device of its `kind`, and keeps its values in `on_host`."""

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


def _on_device(values, kind):
    dtype = values.dtype
    if dtype is torch.float64 and kind == "mps":
        raise TypeError("MPS has no float64")
    tensor = torch.Tensor._make_wrapper_subclass(
        OnDevice, values.shape, values.stride(), values.storage_offset(), dtype=dtype, device=_DEVICES[kind]
    )
    tensor.on_host, tensor.kind = values, kind
    return tensor


class Ledger(TorchDispatchMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.operations, self.waits = kind, [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it would slow every operation

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return _run(operation, args, kwargs or {}, self.waits, self.kind)


def _run(operation, args, kwargs, waits, simulated_kind=None):
    """Checks an operation as the device would, runs it on the CPU, and puts the results where they belong."""
    there, on_host = [], []
    host_args = _unwrapped(args, there, on_host)
    host_kwargs = (
        dict(zip(kwargs, _unwrapped(kwargs.values(), there, on_host), strict=True)) if kwargs else {}
    )
    kind = there[0].kind if there else "cpu"
    if kwargs.get("device"):
        kind, host_kwargs["device"] = kwargs["device"].type, _CPU
    if not there and kind != simulated_kind:
        return operation(*args, **kwargs)

    name, writes, changes_view, draws, needs_check = traits_of(operation)
    if name in ("_to_copy", "copy_"):
        if (on_host or kind == "cpu") and not kwargs.get("non_blocking"):
            waits.append(operation)
    elif there and on_host:
        refuse_mixing(operation, name, args, on_host)
    if needs_check:
        refuse_missing_kernel(kind, operation, name, args)
        if makes_host_wait(name, args):
            waits.append(operation)
    if changes_view:
        with torch._C._DisableTorchDispatch():
            operation(*args, **kwargs)

    kernel = HOST_KERNELS.get(name, operation._op)
    if draws and kind != "cpu":
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{operation} on the device was given a CPU generator")
        kernel = _own_generator()(kernel)
    result = kernel(*host_args, **host_kwargs)
    if kind == "cpu" or (name == "copy_" and type(args[0]) is not OnDevice):
        return result
    return _wrapped(result, kind, there if writes else ())


def _unwrapped(values, there, on_host):
    """`values` as the CPU takes them. Each tensor is noted in `there` or `on_host`.

    This and `_wrapped` are several times faster than torch's `tree_map`, which would take most of a test's time.
    """
    found = []
    for value in values:
        if type(value) is OnDevice:
            there.append(value)
            value = value.on_host
        elif type(value) is list:
            value = _unwrapped(value, there, on_host)
        elif isinstance(value, torch.Tensor):
            on_host.append(value)
        found.append(value)
    return found


def _wrapped(result, kind, written):
    if type(result) in (list, tuple):
        return type(result)([_wrapped(each, kind, written) for each in result])
    for tensor in written:
        if tensor.on_host is result:
            return tensor
    return _on_device(result, kind) if isinstance(result, torch.Tensor) else result


@contextmanager
def _own_generator():
    """Not every operation takes a generator, so the CPU's draws in the state of the device's."""
    state = torch.get_rng_state()
    torch.set_rng_state(GENERATOR.get_state())
    try:
        yield
    finally:
        GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(state)


class FromPython(TorchFunctionMode):
    """torch puts Python's numbers and lists on a device without dispatching, so here they go by the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function not in _TAKE_PYTHON_VALUES:
            return function(*args, **kwargs)
        if function is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            like = {"dtype": args[0].dtype, "device": args[0].device}
            function, args, kwargs = torch.tensor, args[1:], like | kwargs
        if function in (torch.tensor, torch.as_tensor) and kwargs.get("device") is not None:
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function is torch.unravel_index and isinstance(args[0], OnDevice):  # it calls torch.tensor unseen
            return tuple(each.to(args[0].device) for each in function(args[0].cpu(), *args[1:], **kwargs))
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
