import gc
import os
import random
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import settings
from lightning.fabric.utilities import registry

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # searching the imported libraries for cycles would take much of the time
# Each new Trainer would search all installed packages for plug-ins, which takes as long as a small fit.
registry.entry_points = cache(registry.entry_points)

# An estimator without a random_state asks the system for a seed, and a test would then pass or fail by chance.
ENTROPY, default_rng = random.Random(0), np.random.default_rng
np.random.default_rng = lambda seed=None: default_rng(ENTROPY.getrandbits(32) if seed is None else seed)


def seed_all():
    """GROWZOO_TEST_SEED tries the tests on other draws."""
    for seed in ENTROPY.seed, random.seed, np.random.seed, torch.manual_seed:
        seed(int(os.environ.get("GROWZOO_TEST_SEED", 0)))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture is the same whichever test first asks for it."""
    if fixturedef.scope != "function":
        seed_all()
    return (yield)


def pytest_collection_modifyitems(items):
    """A long test at the end would keep one worker busy while the other has nothing left to do."""
    items.sort(key=lambda item: item.get_closest_marker("long") is None)


def pytest_collection_finish():
    """Spares the garbage collector from going through all imported libraries again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, and leaves the environment as it was."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    seed_all()
    yield
    os.environ.clear()
    os.environ.update(environment)
