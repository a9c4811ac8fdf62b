"""Tensors that claim a device and keep their values on the CPU.

As on a GPU, they refuse operands from the host, `.numpy()` and CPU generators, and draw random numbers from a
generator of their own. A `Ledger` notes each operation, and which of them would make the host wait.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.scale.simulated.kernels import HOST_KERNELS, makes_host_wait, refuse_missing_kernel, refuse_mixing

GENERATOR = torch.Generator()
_CPU = torch.device("cpu")


class OnDevice(torch.Tensor):
    def __new__(cls, values, device):
        if device.type == "mps" and values.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=device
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
    def __init__(self, kind):
        super().__init__()
        self.kind, self.operations, self.waits = kind, [], []

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard against it would slow every operation

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation)
        return _run(operation, args, kwargs or {}, self.waits, self.kind)


def _run(operation, args, kwargs, waits, kind=None):
    there, on_host = {}, []

    def unwrapped(tensor):
        if type(tensor) is not OnDevice:
            on_host.append(tensor)
            return tensor
        there[id(tensor.on_host)] = tensor
        return tensor.on_host

    host_args = _map_tensors(unwrapped, args)
    host_kwargs = {key: _map_tensors(unwrapped, value) for key, value in kwargs.items()}
    source = next(iter(there.values())).device if there else _CPU
    target = kwargs.get("device") or source
    if not there and target.type != kind:
        return operation(*args, **kwargs)
    name = operation.overloadpacket.__name__
    if name in ("_to_copy", "copy_"):
        if (on_host or target == _CPU) and not kwargs.get("non_blocking"):
            waits.append(operation)
    else:
        refuse_mixing(operation, name, args, kwargs, on_host if there else [])
        refuse_missing_kernel(target.type, operation, name, args)
        if makes_host_wait(name, args):
            waits.append(operation)
    tags = operation.tags
    if torch.Tag.inplace_view in tags:
        with torch._C._DisableTorchDispatch():
            operation(*args, **kwargs)
    if "device" in kwargs:
        host_kwargs["device"] = _CPU
    kernel = HOST_KERNELS.get(name, operation)
    if torch.Tag.nondeterministic_seeded in tags and target != _CPU:
        kernel = _own_generator()(kernel)
    result = kernel(*host_args, **host_kwargs)
    if target == _CPU or (name == "copy_" and type(args[0]) is not OnDevice):
        return result
    written = there if operation._schema.is_mutable else {}
    device = target if target.type == "meta" else torch.device(target.type, 0)
    return _map_tensors(
        lambda each: written[id(each)] if id(each) in written else OnDevice(each, device), result
    )


def _map_tensors(function, value):
    """Several times faster than torch's `tree_map`, which would take most of a test's time."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, each) for each in value])
    return value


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
