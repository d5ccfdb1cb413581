"""Launchers that take their place in the job from srun or mpirun."""

import os
import shutil
import signal

import pytest
from harness import DTRAIN, SMOKE, is_alive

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


@pytest.mark.any_pytorch
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_slurms_signal_to_every_process_reaches_each_rank_once(python, tmp_path, status, method):
    source = """
        import os, pathlib, signal, time

        def save(*_):
            print("saving")
            os.kill(os.getpid(), signal.SIGUSR1)  # as the launcher's copy may come at any time
            time.sleep(0.01)
            print("saved")

        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        assert signal.signal(signal.SIGUSR1, save) == signal.SIG_DFL
        assert signal.getsignal(signal.SIGUSR1) is save
        print("ready")
        while os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(0.01)
    """
    flags = ["--max-restarts=1", f"--start-method={method}"]
    job = python(1, source, *flags, light=True, env={"SLURM_JOB_ID": "7"})
    job.wait_for_output("ready")
    if method == "spawn":
        job.wait_for(lambda: status(job.run_dir)["ranks"][0]["standby_memory_bytes"], "a standby")
    everything = job.processes()
    for process in everything:
        process.send_signal(signal.SIGUSR1)
    job.wait_for_output("saved")
    assert all(map(is_alive, everything))
    job.kill_rank(0)
    assert job.finish().stdout.split()[:3] == ["ready", "saving", "saved"]
    assert job.stdout.count("ready") == 2
