import numpy as np
import pytest


@pytest.fixture(autouse=True)
def same_draws_in_any_order(request):
    """Rewinds a test file's generator, so that no test's rows depend on which tests ran before it."""
    if rng := getattr(request.module, "RNG", None):
        rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
