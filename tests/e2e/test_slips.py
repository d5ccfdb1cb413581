"""Slips in a script or a command get their true cause, and a remedy."""

import os
import shutil
import sys

import pytest
from harness import DTRAIN

HANG = 124
FORK = "--start-method=fork"
GROUP = """
    import os, signal, sys, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""


@pytest.mark.any_pytorch
def test_one_barrier_too_many_is_blamed_on_the_rank_that_called_it(python):
    source = """
    rank == 0 and dist.barrier()
    dist.barrier()
    """
    cause = python(3, GROUP + source, FORK).finish(1).summary["root_cause"]
    assert (cause["rank"], cause["kind"]) == (0, "mismatch")
    assert "but ranks 1-2 had finished without that" in cause["detail"]
    assert "dist.barrier()" in "".join(cause["quote"])


@pytest.mark.any_pytorch
def test_a_deadlock_of_receives_is_not_blamed_on_a_bystander(python):
    source = """
    dist.barrier()
    dist.recv(torch.ones(1), 3 - rank) if rank else dist.barrier()
    """
    cause = python(3, GROUP + source, FORK, "--hang-timeout=2").finish(HANG).summary["root_cause"]
    assert cause["rank"] == 1
    assert "rank 1 waits to receive from rank 2, rank 2 waits to receive from" in cause["detail"]


@pytest.mark.any_pytorch
def test_collectives_that_are_filed_under_nccls_new_name_are_read(python):
    source = """
    import sys, time, torch, torch.distributed as dist
    if torch.__version__ < "2.15":
        sys.exit()
    class Other(torch._C._distributed_c10d.Backend):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        def getBackendName(self):
            return "nccl2"
        def allreduce(self, tensors, options):
            return self.gloo.allreduce(tensors, options)
    dist.Backend.register_backend("other", Other, devices=["cpu"])
    dist.init_process_group("other")
    for step in range(5):
        time.sleep(1000 * (step == 3 and dist.get_rank() == 0))
        dist.all_reduce(torch.ones(77))
    """
    if "DTRAIN_TEST_PYTHON" not in os.environ:
        pytest.skip("scripts/test-all new-pytorch runs it")
    job = python(2, source, "--hang-timeout=5")
    if job.process.wait() == 0:
        pytest.skip("this PyTorch has one name for all")
    assert "rank 0 never entered all_reduce" in job.finish(HANG).summary["root_cause"]["detail"]


def test_replays_of_a_cuda_graph_are_progress(python):
    source = """
    import time, torch
    graph = torch.cuda.CUDAGraph
    torch.optim.SGD([torch.ones(1)]).step()
    for _ in range(30):
        time.sleep(0.1)
        try:
            graph.replay(None)  # There is no GPU to run it.
        except (TypeError, AttributeError):
            pass
    """
    flags = ["--hang-timeout=1.5", "--progress-from=steps"]
    assert python(1, source, *flags).finish().summary["root_cause"] is None


@pytest.mark.any_pytorch
def test_a_thread_that_holds_a_finished_script_is_named(python):
    source = """
    import queue, threading
    def prefetch():
        queue.Queue().get()
    threading.Thread(target=prefetch, name="ahead").start()
    """
    waiting, ended = python(1, source), python(1, source, "--hang-timeout=1")
    detail = ended.finish(HANG).summary["root_cause"]["detail"]
    assert "its script has ended, but a thread" in detail
    assert "line 4 in prefetch" in detail
    waiting.wait_for_output("the thread 'ahead' holds its process, at ")
    assert "script.py:4. " in waiting.stderr


@pytest.mark.any_pytorch
def test_numbers_that_are_not_the_jobs_are_set_beside_the_jobs(python):
    source = """
    import datetime, torch.distributed as dist
    dist.init_process_group("gloo", rank=0, world_size=4, timeout=datetime.timedelta(seconds=1))
    """
    job = python(1, source).finish(1)
    assert (
        "rank 0 of this job's 1 has given init_process_group rank=0 and world_size=4" in job.stderr
    )


def test_a_leftover_spawn_is_named(python):
    source = """
    import torch
    torch.multiprocessing.start_processes(print, (), 2, start_method="fork")
    """
    assert python(2, source).finish().stderr.count("starts 2 more processes with mp.spawn") == 1


def test_a_script_that_wants_local_rank_with_an_underscore_gets_the_remedy(python):
    source = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank")
    parser.parse_args()
    """
    assert "'--local_rank=${local_rank}'" in python(1, source, "--local-rank").finish(2).stderr


def test_a_launch_option_after_the_script_is_pointed_out(start, tmp_path):
    (tmp_path / "train.py").touch()
    late = start(DTRAIN, "launch", "train.py", "--nproc_per_node", "2").finish()
    assert "--nproc-per-node stands after 'train.py'" in late.stderr
    both = start(DTRAIN, "launch", "--nnodes=1", "train.py", "--nnodes=1").finish()
    assert both.stderr == ""


def test_a_missing_module_names_the_python_and_an_activated_one_wins(start, tmp_path):
    (tmp_path / "base" / "bin").mkdir(parents=True)
    (tmp_path / "base" / "bin" / "python").symlink_to(sys.executable)
    dtrain = shutil.copy(DTRAIN, tmp_path / "base" / "bin")
    start(sys.executable, "-m", "venv", "--without-pip", "project").finish()
    (tmp_path / "train.py").write_text("import not_installed")

    def python_of(**variables):
        env = {"PYTHON_EXEC": None, "VIRTUAL_ENV": None, "CONDA_PREFIX": None, **variables}
        said = start(dtrain, "launch", "train.py", env=env).finish(1).stderr
        return said.partition("the Python that ran is ")[2].partition(";")[0]

    assert python_of() == str(tmp_path / "base/bin/python")
    assert python_of(VIRTUAL_ENV=str(tmp_path / "project")) == str(tmp_path / "project/bin/python")
    (tmp_path / "base" / "conda-meta").mkdir()
    assert python_of(VIRTUAL_ENV=str(tmp_path / "project")) == str(tmp_path / "base/bin/python")


@pytest.mark.any_pytorch
def test_a_survivor_that_cannot_run_its_handler_does_not_sit_out_the_timeout(python):
    source = """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    dist.barrier()
    if rank == 2:
        raise ValueError("the cause")
    dist.recv(torch.ones(1), 1 - rank)
    """
    job = python(3, GROUP + source, FORK, "--shutdown-timeout=1000").finish(1)
    assert (job.summary["root_cause"]["rank"], job.summary["root_cause"]["stopped"]) == (2, [0, 1])


def test_a_part_of_the_probe_that_is_off_is_told_once_and_listed_by_doctor(python, start, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        """
from importlib.machinery import SourceFileLoader
own = SourceFileLoader.get_code
def renamed(self, name):
    if name != "torch.distributed.distributed_c10d":
        return own(self, name)
    return compile(self.get_source(name).replace("_update_default_pg", "_other"), self.path, "exec")
SourceFileLoader.get_code = renamed
"""
    )
    env, words = (
        {"PYTHONPATH": str(tmp_path / "site")},
        "follows process groups and their collectives",
    )
    job = python(2, "import torch", env=env).finish()
    assert job.stderr.count(f"{words} is off (AttributeError") == 1
    doctor = start(DTRAIN, "doctor", env=env)
    doctor.process.wait()
    assert words in doctor.stdout
