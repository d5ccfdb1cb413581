"""Launchers that share no folder. Each has a disk of its own at the same path, and can be lost."""

import contextlib
import itertools
import shutil
import signal
import time

import psutil
from harness import DTRAIN, free_port, read_json_lines

SECRET = {"DTRAIN_SECRET": "open sesame"}


class Fleet:
    """`start` runs a command in `folder`. With `etcd` the nodes elect their coordinator."""

    def __init__(self, start, folder, *arguments, nodes="2", ranks=1, etcd=None, tuning=""):
        self._start = start
        self._folder = folder
        self._numbers = itertools.count()
        self.name = f"job{free_port()}"
        (folder / "runs").mkdir(exist_ok=True)
        endpoint = etcd.endpoint if etcd else f"127.0.0.1:{self.name[3:]}"
        self._flags = [
            f"--nnodes={nodes}",
            f"--nproc-per-node={ranks}",
            f"--rdzv-backend={'etcd' if etcd else 'c10d'}",
            f"--rdzv-endpoint={endpoint}",
            f"--rdzv-id={self.name}",
            f"--rdzv-conf=last_call_timeout=1{tuning}",
            "--run-dir=runs/run",
        ]
        self._arguments = arguments
        self.nodes = []

    def add(self, *flags, disk=None, prefix=(), env=SECRET):
        """Starts a node. Its `run_dir` is where its run directory is seen from outside."""
        disk = disk or self._folder / f"{self.name}-disk{next(self._numbers)}"
        disk.mkdir(exist_ok=True)
        own_disk = ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" runs && exec "$@"', disk]
        command = [*prefix, *own_disk, DTRAIN, "launch", *self._flags, *flags, *self._arguments]
        self.nodes.append(self._start(*command, run_dir=disk / "run", env=env))
        return self.nodes[-1]

    def add_in_turn(self, count):
        """The first becomes the coordinator, and the others join in this order."""
        first = self.add()
        for joined in range(1, count + 1):
            first.wait_for(lambda n=joined: len(first.events("node_joined")) >= n, "a node")
            if joined < count:
                self.add()
        return self.nodes[-count:]

    def lose(self, node, keeps_disk=False):
        """Everything on it ends at once, and its connections close. Returns the time of that."""
        processes = node.processes()
        killed = time.time()
        for number in (signal.SIGSTOP, signal.SIGKILL):
            _signal(processes, number)
        node.clean_up()
        node.wait_until_nothing_is_left()
        self.nodes.remove(node)
        if not keeps_disk:
            shutil.rmtree(node.run_dir.parent)
        return killed


def signal_all(jobs, number):
    _signal([process for job in jobs for process in job.processes()], number)


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def last_attempt(job):
    return max((event["attempt"] for event in job.events("attempt_started")), default=-1)


def await_copy(coordinator, attempt=0):
    """Until that attempt, or a later one, has its state on two nodes."""
    coordinator.wait_for(
        lambda: any(event["attempt"] >= attempt for event in coordinator.events("copy_ready")),
        f"a copy in attempt {attempt}",
    )


def event_names(job):
    return [event["event"] for event in read_json_lines(job.run_dir / "events.jsonl")]
