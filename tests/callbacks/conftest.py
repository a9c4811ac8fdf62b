import warnings

import pytest
from lightning.fabric.utilities.warnings import PossibleUserWarning


@pytest.fixture(autouse=True)
def no_advice():
    """Lightning advises more workers and a validation loader for every tiny fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.filterwarnings("ignore", "You defined a `validation_step`")
        warnings.filterwarnings("ignore", "The run ended before")
        yield
