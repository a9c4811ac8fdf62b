"""test_devices.py on a simulated CUDA device and a simulated Apple GPU, which need a process of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scale.simulated.machines import obstacle_to_claiming_gpus

OBSTACLE = obstacle_to_claiming_gpus()


@pytest.mark.skipif(OBSTACLE is not None, reason=str(OBSTACLE))
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_the_device_tests_pass_on_a_simulated_gpu(kind, tmp_path):
    tests, name = Path(__file__).with_name("test_devices.py"), f"simulated-{kind}"
    options = ["-k", name, "-v", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    command = [
        sys.executable,
        "-m",
        "tests.scale.simulated",
        tests,
        *options,
        "--basetemp",
        tmp_path / "runs",
    ]
    result = subprocess.run(command, cwd=tests.parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(f"{name}.* PASSED", result.stdout)
