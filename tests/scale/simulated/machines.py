"""Makes torch and Lightning find a simulated device."""

import os
import shutil
import sys
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from tests.scale.simulated.tensors import GENERATOR, FromPython, Ledger

#: Whether this process was started by `python -m tests.scale.simulated`, and so can claim CUDA and MPS.
CAN_CLAIM_GPUS = "SIMULATED_GPUS" in os.environ


def obstacle_to_claiming_gpus():
    """Why that process cannot be started here, or None."""
    if sys.platform != "linux" or torch.backends.cuda.is_built():
        return "only a CPU build of torch on Linux can be made to claim a GPU"
    return None if shutil.which("c++") else "claiming a GPU needs a C++ compiler"


_STAND_INS = {
    "meta": {"torch.optim.optimizer._get_fused_kernels_supported_devices": lambda: ["cpu", "meta"]},
    "cuda": {
        "torch.cuda._initialized": True,
        "torch.cuda.default_generators": (GENERATOR,),
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.random.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.random.current_device": lambda: 0,
        "torch.cuda.set_device": lambda _: None,
        "torch.cuda.empty_cache": lambda: None,
        "torch.cuda.get_device_capability": lambda _=None: (7, 5),
        "torch.cuda.is_bf16_supported": lambda **_: True,
        "torch.cuda.mem_get_info": lambda _: (2**36, 2**36),
        "torch.Tensor.pin_memory": torch.Tensor.clone,
        "torch.accelerator.is_available": lambda: False,  # so that nothing asks for streams
    },
    "mps": {
        "torch._C._has_mps": True,
        "torch.mps._default_mps_generator": GENERATOR,
        "torch.backends.mps.is_available": lambda: True,
        "lightning.fabric.accelerators.mps.MPSAccelerator.is_available": lambda: True,
    },
}


class _MetaAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def trainer_options(kind):
    if kind == "meta":  # Lightning has no accelerator for it
        return {"accelerator": "auto", "strategy": SingleDeviceStrategy("meta", _MetaAccelerator())}
    return {"accelerator": kind, "devices": 1}


@contextmanager
def simulated_device(kind):
    """Within it, tensors can go to "meta", "cuda" or "mps". Gives the `Ledger` of their operations."""
    with ExitStack() as stack:
        for name, stand_in in _STAND_INS[kind].items():
            stack.enter_context(patch(name, stand_in))
        stack.enter_context(patch.dict(os.environ, SIMULATED_DEVICE=kind))  # for guard.cpp
        # Assigning to a parameter's `data` would not make it a simulated tensor.
        stack.enter_context(patch("torch.__future__._swap_module_params_on_conversion", True))
        # A tensor subclass cannot make views of ordinary tensors in inference mode.
        stack.enter_context(patch("torch.inference_mode", lambda mode=True: torch.set_grad_enabled(not mode)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if kind == "mps":
            stack.enter_context(_composites_kept_whole())
        stack.enter_context(FromPython())
        yield stack.enter_context(Ledger(kind))


@contextmanager
def _composites_kept_whole():
    """torch decomposes an operation only on devices that have no kernel for it. These are never called."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for name in ("linear", "max_pool2d"):
                library.impl(name, getattr(torch.ops.aten, name).default.decompose, "MPS")
        yield
