"""Two one-process nodes under torchrun, on loopback. Each has a folder of its own, as a machine would."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch

from tests.helpers import assert_same_weights
from zoo.checkpoints import Checkpoint

REPOSITORY = Path(__file__).parents[2]

# One launch runs all commands, which spares the seconds that each start takes.
SCRIPT = """
import os
from zoo.cli import main

for preset in ("gal", "gal_ensemble"):
    fit = f"fit --config {preset} --config ddp --data VehicleDataModule --trainer.accelerator cpu"
    options = "--trainer.max_epochs 4 --trainer.callbacks+=tests.cli.plugins.Witness"
    options += " --data.batch_size 128" if preset == "gal" else " --model.n_members 3"
    assert main(f"{fit} {options}".split()) == 0
    assert main(f"{fit} {options} --ckpt_path ../node0/early.ckpt".split()) == 0
    os.rename("witness.pt", f"{preset}.pt")
"""

# Both nodes, and their workers, are forked from one process, so that the large libraries are imported once. Lightning
# is not among those, since it reads the rank when it is imported.
LAUNCHER = """
import multiprocessing, os, sys
import pandas, torch._dynamo, torchmetrics
from torch.distributed.run import main as torchrun

def run_node(rank):
    os.chdir(f"node{rank}")
    os.dup2(os.open(f"../node{rank}.out", os.O_WRONLY | os.O_CREAT), 1)
    options = f"--nnodes 2 --nproc_per_node 1 --node_rank {rank} --master_addr 127.0.0.1 --master_port {sys.argv[1]}"
    torchrun([*options.split(), "--start-method", "fork", "--run-path", "../both.py"])

nodes = [multiprocessing.get_context("fork").Process(target=run_node, args=[rank]) for rank in (0, 1)]
for node in nodes:
    node.start()
for node in nodes:
    node.join()
assert [node.exitcode for node in nodes] == [0, 0]
"""


def test_two_nodes_grow_one_model_in_one_folder_and_resume_it():
    Path("both.py").write_text(SCRIPT)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(REPOSITORY)}
    environment["GLOO_SOCKET_IFNAME"] = next(
        name for _, name in socket.if_nameindex() if name.startswith("lo")
    )
    for rank in (0, 1):
        Path(f"node{rank}").mkdir()
    launcher = subprocess.Popen([sys.executable, "-c", LAUNCHER, str(port)], env=environment, process_group=0)
    try:
        assert launcher.wait(timeout=300) == 0
    finally:
        if launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGTERM)

    first, second = (Path(f"node{rank}.out").read_text() for rank in (0, 1))
    assert second == "" and not Path("node1/runs").exists()
    assert first.count("Test accuracy") == 4 and "on 169 rows" in first
    for preset, run in (("gal", 0), ("gal_ensemble", 2)):
        whole, resumed = (Checkpoint(f"node0/runs/version_{number}/best.ckpt") for number in (run, run + 1))
        assert any(change.action == "grow" and change.epoch > 1 for change in whole.history)
        assert whole.history == resumed.history
        assert_same_weights(whole.model, resumed.model)
        for rank in (0, 1):
            seen = torch.load(f"node{rank}/{preset}.pt")
            assert (seen["folder"], seen["world_size"]) == (f"runs/version_{run + 1}", 2)
            torch.testing.assert_close(seen["weights"], whole.model.state_dict(), rtol=0, atol=0)
