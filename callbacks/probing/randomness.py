"""Random numbers that the run itself never sees."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch.utilities.seed import isolate_rng


@contextmanager
def own_randomness(key: object, device: torch.device) -> Iterator[None]:
    """Seed torch from `key`, and afterwards put back the global generators of torch, numpy and Python."""
    with isolate_rng(include_cuda=False), seeded(zlib.crc32(str(key).encode()), device):
        yield


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators for the CPU and for `device`, and put them back afterwards."""
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
