"""Runs pytest, with the given arguments, in a process whose tensors can claim CUDA and MPS."""

import ctypes
import gc
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


def built_guard():
    """guard.cpp as a shared library, compiled once for each version of it and of torch."""
    source, torch = (
        Path(__file__).with_name("guard.cpp"),
        Path(importlib.util.find_spec("torch").origin).parent,
    )
    version = hashlib.sha256(f"{source.read_text()}{torch}{importlib.metadata.version('torch')}".encode())
    library = source.with_name("__pycache__") / f"guard-{version.hexdigest()[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        linking = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
        options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch / 'include'}", *linking]
        subprocess.run(["c++", source, *options, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


ctypes.CDLL(built_guard())
os.environ["SIMULATED_GPUS"] = "1"
os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
gc.set_threshold(200_000)  # searching the imported libraries for cycles would take a fifth of the time
sys.exit(pytest.main())
