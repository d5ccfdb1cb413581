"""What is being written when a rank has failed, or a job has succeeded, gets time to finish."""

import socket
import threading

import psutil
import pytest
from harness import is_alive

# Each writes until the test lets it finish, so no test depends on how long that takes.
WRITERS = """
    import atexit, os, socket, subprocess, sys, threading, time
    def until_told():
        while not os.path.exists("enough"):
            yield time.sleep(0.4)
    def save():
        with open("last.pt", "wb", buffering=0) as file:
            time.sleep(0.4), file.write(b"begun")
            for _ in until_told():
                pass  # The disk takes its time.
        open("whole", "w")
    def append():
        for _ in until_told():
            with open("log", "a") as file:
                file.write("line\\n")
        open("whole", "w")
    def upload():
        server = socket.create_connection(("127.0.0.1", int(os.environ["PORT"])))
        for _ in until_told():
            server.sendall(bytes(4000))
        open("whole", "w")
"""


@pytest.fixture
def server():
    """Its variables, for a server that takes whatever one client sends."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: listener.accept()[0].makefile().read(), daemon=True).start()
        yield {"PORT": str(listener.getsockname()[1])}
        socket.create_connection(listener.getsockname()).close()


def let_finish(job, folder, status):
    job.wait_for_output("is still writing")
    job.wait_for((job.run_dir / "summary.json").exists, "the verdict")
    assert job.summary["exit_code"] == status
    (folder / "enough").touch()
    job.finish(status)
    assert (folder / "whole").exists()


@pytest.mark.parametrize(
    "lingering",
    ["threading.Thread(target=save).start()", "atexit.register(append)", "atexit.register(upload)"],
)
def test_a_failed_rank_finishes_its_save_after_the_verdict(python, tmp_path, server, lingering):
    job = python(1, f"{WRITERS}\n    {lingering}; {{}}[7]", "--shutdown-timeout=1000", env=server)
    job.wait_for_output("root cause")
    let_finish(job, tmp_path, 1)
    assert job.stderr.count("root cause") == len(job.events("attempt_failed")) == 1


def test_a_peers_exit_does_not_cut_a_save_off_and_the_restart_waits(python, tmp_path):
    source = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
        sys.exit(not os.path.exists("whole"))
    if os.environ["RANK"] == "0":
        atexit.register(save)
        raise MemoryError
    while not os.path.exists("last.pt"):
        time.sleep(0.01)
    os._exit(3)
    """
    job = python(2, WRITERS + source, "--shutdown-timeout=1000", "--max-restarts=1")
    job.wait_for_output("MemoryError; the next attempt waits")
    assert [event["rank"] for event in job.events("attempt_failed")] == [0]
    (tmp_path / "enough").touch()
    assert job.finish().summary["restarts"] == 1


@pytest.mark.parametrize("writer", ["append", "upload"])
def test_a_writer_that_a_job_leaves_outlasts_what_is_idle(python, tmp_path, server, writer):
    source = f"""
    if os.fork() == 0:
        os.setsid(), {writer}(), os._exit(0)
    print(subprocess.Popen(["sleep", "1000"]).pid)
    time.sleep(1)
    """
    job = python(1, WRITERS + source, "--shutdown-timeout=1000", env=server)
    sleeper = psutil.Process(int(job.wait_for(lambda: job.stdout, "the sleeper")))
    job.wait_for(lambda: not is_alive(sleeper), "the sleeper's end")
    let_finish(job, tmp_path, 0)
    ended = [(one["name"], one["was_writing"]) for one in job.summary["ended_processes"]]
    assert ended == [("sleep", False)]


@pytest.mark.parametrize("nap", ["sleep 2", "$PYTHON_EXEC -c 'import time; time.sleep(2)'"])
def test_a_short_pause_before_the_first_write_is_not_idleness(shell, tmp_path, nap):
    job = shell(1, f"({nap}; echo done > uploaded) &").finish()
    assert (tmp_path / "uploaded").exists()
    assert "ended_processes" not in job.summary


def test_a_writer_has_only_the_shutdown_timeout(shell):
    job = shell(1, "while :; do echo line >> log; sleep 0.1; done &", "--shutdown-timeout=2")
    ended = job.finish().summary["ended_processes"]
    assert ("bash", True) in [(one["name"], one["was_writing"]) for one in ended]
