"""Hangs that are found by steps and collectives, and pauses that are none."""

import ctypes
import os
import signal
import subprocess

import psutil
import pytest
from harness import DTRAIN, wait_until

HANG = 124
CHATTY = """
    import os, sys, threading, time, torch, torch.distributed as dist
    def chatter():
        while True:
            print("still here")
            time.sleep(0.1)
    threading.Thread(target=chatter, daemon=True).start()
    dist.init_process_group("gloo")
    rank = dist.get_rank()
"""


def test_the_missed_collective_of_any_group_is_named_in_spite_of_chatter(python):
    source = """
    pair = dist.new_group([1, 2])
    for step in range(412):
        if rank == 1 and step == 411:
            time.sleep(1000)
        if rank > 0:
            dist.all_reduce(torch.ones(77), group=pair)
    dist.barrier()
    """
    job = python(3, CHATTY + source, "--hang-timeout=auto:3", "--start-method=fork").finish(HANG)
    cause = job.summary["root_cause"]
    assert cause["rank"] == 1
    assert "rank 1 never entered " in cause["detail"]
    assert (
        "all_reduce 412 (77 floats) in the group of ranks 1-2 that rank 2 waits" in cause["detail"]
    )


def test_a_rank_that_skips_new_group_is_out_of_step(python):
    source = """
    dist.barrier()
    dist.all_reduce(torch.ones(1)) if rank == 2 else dist.new_group([0, 1, 2])
    """
    flags = ["--hang-timeout=3", "--progress-from=steps", "--start-method=fork"]
    cause = python(3, CHATTY + source, *flags).finish(HANG).summary["root_cause"]
    assert (cause["rank"], cause["kind"]) == (2, "mismatch")
    assert "rank 2 called all_reduce where the others called new_group" in cause["detail"]


def test_auto_waits_for_a_rank_that_computes_and_learns_from_that(python):
    source = """
    dist.barrier()
    end = time.monotonic() + 5
    while rank == 0 and time.monotonic() < end:
        pass
    dist.barrier()
    time.sleep(5)  # outlasting the least timeout is the point of both
    """
    python(2, CHATTY + source, "--hang-timeout=auto:3").finish()


def test_without_a_timeout_a_stall_is_diagnosed_and_left_running(python, start, status, tmp_path):
    source = """
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 4
        def __getitem__(self, index):
            while (rank, index) == (1, 3) and not os.path.exists("go"):
                time.sleep(0.05)
            return index
    for _ in torch.utils.data.DataLoader(Slow(), num_workers=2):
        dist.all_reduce(torch.ones(1))
    while not os.path.exists("end"):
        time.sleep(0.05)
    """
    job = python(3, CHATTY + source, "--start-method=fork")
    job.wait_for_output("the job is left running")
    found = status(job.run_dir)
    for text in (job.stderr, found["stall"]):
        assert "rank 1 never entered all_reduce 4 (1 float) that ranks 0, 2 wait in" in text
        assert "its DataLoader worker 1 (pid " in text
        assert "in __getitem__" in text
    assert [rank["straggler"] for rank in found["ranks"]] == [False, True, False]
    odd, usual = start(DTRAIN, "stacks", job.run_dir).finish().stdout.split("\n\n")[1:]
    assert odd.startswith("rank 1:\n")
    assert "DataLoader worker 1" in odd
    assert "DataLoader worker 0" not in odd
    assert usual.startswith("ranks 0, 2, waiting in all_reduce 4 (1 float):\n")
    (tmp_path / "go").touch()
    job.wait_for_output("making progress again")
    (tmp_path / "end").touch()
    job.finish()


@pytest.mark.parametrize(
    ("source", "status"), [("output", 0), ("heartbeat", HANG), ("steps", HANG)]
)
def test_progress_from_chooses_what_counts(shell, source, status):
    script = "for i in 1 2 3 4 5 6 7 8; do echo tick; read -t 0.5 <> <(:); done; true"
    shell(1, script, "--hang-timeout=2", f"--progress-from={source}").finish(status)


def test_a_job_that_is_suspended_as_a_whole_has_not_hung(python):
    source = "import time\nfor i in range(20): print(i); time.sleep(0.2)"
    job = python(2, source, "--hang-timeout=2")
    job.wait_for_output("1\n")
    everything = job.processes()
    for process in everything:
        process.suspend()
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(3)
    for process in everything:
        process.resume()
    job.finish()


def test_time_in_a_debugger_is_no_hang(python):
    source = """
        import os, time
        breakpoint() if os.environ["RANK"] == "1" else None
        time.sleep(1000)
    """
    job = python(2, source, "--hang-timeout=1.5", stdin=subprocess.PIPE)
    job.wait_for_output("(Pdb) ")
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(4)
    job.process.communicate(b"c\n")
    job.finish(HANG)


def test_time_stopped_in_a_native_debugger_is_no_hang(python):
    attach, detach = 16, 17
    job = python(1, "import time\nwhile True: print('up'); time.sleep(0.1)", "--hang-timeout=1.5")
    job.wait_for_output("up")
    pid = job.pid_of(0)
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(attach, pid, None, None) == 0
    os.waitpid(pid, 0)
    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(4)
    assert ptrace(detach, pid, None, None) == 0
    job.wait_for_output("up", job.stdout.count("up") + 5)
    assert job.stderr == ""


def test_stacks_come_from_behind_a_shell_script_and_from_a_rank_that_holds_the_gil(
    shell, start, tmp_path
):
    (tmp_path / "train.py").write_text(
        "import ctypes, torch.distributed as dist\n"
        "dist.init_process_group('gloo'); print('up', flush=True)\n"
        "while True: ctypes.PyDLL(None).sleep(1000)"
    )
    job = shell(1, "$PYTHON_EXEC train.py; true")
    job.wait_for_output("up")
    (child,) = psutil.Process(job.pid_of(0)).children()
    wait_until(lambda: child.status() == psutil.STATUS_SLEEPING, "its sleep")
    assert 'train.py", line 3' in start(DTRAIN, "stacks", job.run_dir).finish().stdout
    os.kill(job.process.pid, signal.SIGTERM)
    job.finish(128 + signal.SIGTERM)
    assert "is not running" in start(DTRAIN, "stacks", job.run_dir).finish(1).stderr
