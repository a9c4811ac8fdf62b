import shlex
from contextlib import chdir
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from zoo.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Zoo:
    """Runs the command in this process."""

    def __init__(self, capture):
        self._capture = capture

    def run(self, line):
        self._capture.readouterr()
        code = main(shlex.split(line))
        return Result(code, *self._capture.readouterr())

    def __call__(self, line):
        """The output of a command that must succeed without a word on standard error."""
        result = self.run(line)
        assert (result.code, result.err) == (0, "")
        return result.out

    def error(self, line):
        """The one line of a command that must fail."""
        result = self.run(line)
        assert result.code != 0
        (message,) = result.err.splitlines()
        assert len(message) < 500
        return message


@pytest.fixture
def zoo(capsys):
    return Zoo(capsys)


def _loans(n_rows=300, seed=0):
    rng = np.random.default_rng(seed)
    income, region = rng.normal(50_000, 10_000, n_rows).round(2), rng.choice(["north", "south"], n_rows)
    return pd.DataFrame(
        {
            "id": [f"L{number:04d}" for number in range(n_rows)],
            "income": income,
            "region": region,
            "status": np.where(income + 4_000 * (region == "north") > 44_000, "paid", "007"),
        }
    )


@pytest.fixture
def loans():
    """Makes a table whose uneven `status` follows from `income` and `region`."""
    return _loans


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a run on loans.csv, which lies two folders up. Tests must not change it."""
    folder = tmp_path_factory.mktemp("trained")
    _loans().to_csv(folder / "loans.csv", index=False)
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
            patch.setenv(name, "0")  # so that they are put back
        line = "fit --config gal --data.path loans.csv --data.target status --trainer.max_epochs 4"
        assert main(line.split()) == 0
    return folder / "runs" / "version_0"
