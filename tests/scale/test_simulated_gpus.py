"""test_devices.py on a simulated CUDA device and a simulated Apple GPU, which need a process of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.scale.simulated.machines import obstacle_to_claiming_gpus

OBSTACLE = obstacle_to_claiming_gpus()


@pytest.mark.skipif(OBSTACLE is not None, reason=str(OBSTACLE))
@pytest.mark.long
def test_the_device_tests_pass_on_each_simulated_gpu(tmp_path):
    tests = Path(__file__).with_name("test_devices.py")
    options = [
        "-k",
        "simulated-cuda or simulated-mps",
        "-v",
        "--tb=short",
        "--disable-warnings",
        "-p",
        "no:cacheprovider",
    ]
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
    assert set(re.findall("simulated-(cuda|mps).* PASSED", result.stdout)) == {"cuda", "mps"}
