import gc
import os
from functools import cache

import pytest
import torch
from hypothesis import settings
from lightning.fabric.utilities import registry

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Each new Trainer would search all installed packages for plug-ins, which takes as long as a small fit.
registry.entry_points = cache(registry.entry_points)


def pytest_collection_finish():
    """Spares the garbage collector from going through all imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, and leaves the environment as it was."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
