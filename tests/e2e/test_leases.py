"""Stalls are not deaths. Each test sleeps once, since a gap beyond the timeout is its fault."""

import contextlib
import signal
import time

import psutil
import pytest
from fleet import SECRET, signal_all
from harness import BIN, free_port, wait_until

TIMEOUT = 2
TICKING = "until [ -e done ]; do echo tick; sleep 0.05; done"


@pytest.fixture
def two_nodes(shell):
    def launch_nodes(*flags, env=None):
        place = ["--nnodes=2", f"--master-port={free_port()}", f"--heartbeat-timeout={TIMEOUT}"]
        variables = {**SECRET, **(env or {})}
        nodes = [
            shell(1, TICKING, *place, f"--node-rank={n}", *flags, env=variables) for n in (0, 1)
        ]
        for node in nodes:
            node.wait_for_output("tick")
        return nodes

    return launch_nodes


def finish_in_first_attempt(nodes, folder):
    for node in nodes:
        node.wait_for_output("tick", node.stdout.count("tick") + 3)
    (folder / "done").touch()
    for node in nodes:
        assert node.finish().summary["restarts"] == 0
    assert len(nodes[0].events("attempt_started")) == 1


@pytest.mark.parametrize("restarts", [0, 1])
@pytest.mark.parametrize("rank", [0, 1], ids=["coordinator", "member"])
def test_a_log_write_that_stalls_is_no_loss(two_nodes, tmp_path, rank, restarts):
    disk = {"LD_PRELOAD": str(BIN / "stalling-disk.so"), "STALLED_FILE": f"/{rank}/stdout.log"}
    nodes = two_nodes(f"--max-restarts={restarts}", env=disk)
    (tmp_path / "stall").touch()
    wait_until((tmp_path / "stalled").exists, "the write")
    time.sleep(2.5 * TIMEOUT)
    (tmp_path / "stall").unlink()
    finish_in_first_attempt(nodes, tmp_path)


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_job_that_is_suspended_as_a_whole_goes_on(two_nodes, tmp_path, restarts):
    nodes = two_nodes(f"--max-restarts={restarts}")
    signal_all(nodes, signal.SIGSTOP)
    time.sleep(2.5 * TIMEOUT)
    signal_all(nodes, signal.SIGCONT)
    finish_in_first_attempt(nodes, tmp_path)


def test_after_a_gap_ranks_stand_still_until_the_coordinator_confirms(two_nodes, tmp_path):
    coordinator, member = nodes = two_nodes()
    rank = psutil.Process(member.pid_of(1))
    signal_all(nodes, signal.SIGSTOP)
    time.sleep(1.5 * TIMEOUT)
    # The rank goes first and only once, or this could undo the keeper's stop.
    for process in [rank, *(other for other in member.processes() if other != rank)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    wait_until(lambda: rank.status() == psutil.STATUS_STOPPED, "the keeper to stop its rank")
    signal_all([coordinator], signal.SIGCONT)
    finish_in_first_attempt(nodes, tmp_path)
