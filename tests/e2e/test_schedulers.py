"""Launchers that take their place in the job from srun or mpirun."""

import os
import shutil

import pytest
from harness import DTRAIN, SMOKE

SECRET = {"DTRAIN_SECRET": "open sesame"}


def test_srun_tasks_become_nodes(shell):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    job["SLURM_STEP_NODELIST"] = "127.0.0.[1-2]"
    script = "echo $RANK $SLURM_PROCID $SLURM_NTASKS"
    nodes = [shell(2, script, env={**job, "SLURM_PROCID": task}) for task in "01"]
    assert sorted(nodes[1].finish().stdout.splitlines()) == ["2 2 4", "3 3 4"]
    nodes[0].finish()


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI's mpirun")
def test_a_real_mpirun(start):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "2"]
    only_loopback = ["--mca", "oob_tcp_if_include", "lo"]
    job = start(
        *mpirun,
        *only_loopback,
        DTRAIN,
        "launch",
        "--nproc-per-node=2",
        SMOKE,
        "train.epochs=1",
        env=SECRET,
    )
    assert "4 ranks" in job.finish().stdout
    assert job.stdout.count("accuracy") == 1
