"""A Python template: imports the slow modules once, then forks ranks for the keeper.

runtime/rank/fork_protocol.h describes the protocol.
"""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import importlib.util
import io
import os
import signal
import socket
import sys
import threading
import warnings
from pathlib import Path
from typing import NamedTuple, NoReturn

from _dtrain.standby import gpu, wire
from _dtrain.standby.process import noting_reads

READY, REFUSED, FORKED = range(3)
PR_SET_PDEATHSIG = 1
RANK_VARIABLES = {
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "MASTER_PORT",
    "SLURM_PROCID",
    "SLURM_LOCALID",
}


class Request(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    cpus: list[int]
    descriptors: list[int]


class Keeper:
    def __init__(self) -> None:
        self._socket = socket.socket(fileno=int(os.environ.pop("DTRAIN_TEMPLATE_FD")))
        self._socket.set_inheritable(False)
        self.pid = os.getppid()

    def reply(self, *fields: int | str) -> None:
        self._socket.sendall(wire.frame(*fields))

    def refuse(self, reason: str) -> NoReturn:
        self.reply(REFUSED, reason)
        os._exit(0)

    def next_request(self) -> Request:
        descriptors: list[int] = []

        def receive(count: int) -> bytes:
            data, more, _, _ = socket.recv_fds(self._socket, count, 8)
            descriptors.extend(more)
            return data

        frame = wire.Frame(receive)
        arguments = [frame.text() for _ in frame.items()]
        variables = dict((frame.text(), frame.text()) for _ in frame.items())
        return Request(arguments, variables, [frame.number() for _ in frame.items()], descriptors)

    def close(self) -> None:
        self._socket.close()


def warm_up(keeper: Keeper, preload: list[str]) -> set[str]:
    """Returns the variables that the imports have read."""
    # The allocator of pyarrow, which Transformers imports, would otherwise start a thread.
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")
    variables_read: set[str] = set()
    # Without torch._dynamo, each rank's first optimizer would import it, which takes a second.
    usual = ["torch", "torch._dynamo"] if importlib.util.find_spec("torch") else []
    for name in usual + preload:
        # A module that reads a variable when imported keeps the template's answer for good.
        asked: set[str] = set()
        try:
            with noting_reads(asked):
                importlib.import_module(name)
        except Exception as error:
            keeper.refuse(f"importing {name} failed with {type(error).__name__}: {error}")
        if asked & RANK_VARIABLES and name not in usual:
            keeper.refuse(f"{name} reads {min(asked & RANK_VARIABLES)} when it is imported")
        variables_read |= asked
    return variables_read


def fork_quietly() -> int:
    with warnings.catch_warnings():
        # It is about threads, which we count ourselves.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def check_forking_is_safe(keeper: Keeper) -> None:
    # Some libraries, such as OpenBLAS, end their threads at a fork and start them again on demand.
    trial = fork_quietly()
    if trial == 0:
        os._exit(0)
    os.waitpid(trial, 0)

    python_names = {str(thread.native_id): thread.name for thread in threading.enumerate()}
    others = [
        python_names.get(task.name) or (task / "comm").read_text(errors="replace").strip()
        for task in Path("/proc/self/task").iterdir()
        if task.name != str(os.getpid())
    ]
    if others:
        keeper.refuse(
            f"after its imports it runs {len(others) + 1} threads, and a fork would lose "
            + ", ".join(map(repr, sorted(set(others))))
        )
    # A driver that has merely been started does not survive a fork either.
    files = {os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd")}
    if "/dev/nvidia-uvm" in files or gpu.has_context():
        keeper.refuse("its imports have already initialised CUDA")


def fork_rank(keeper: Keeper) -> bool:
    """Returns whether this is the new rank."""
    ours, ranks = socket.socketpair()
    with ours, ranks:
        middle = fork_quietly()
        if middle == 0:
            try:
                is_rank = os.fork() == 0
            except OSError:
                is_rank = False
            if not is_rank:
                os._exit(0)
            ours.close()
            os.setsid()
            ranks.sendall(wire.encode(os.getpid()))
            if not ranks.recv(1):
                os._exit(1)
            return True
        ranks.close()
        os.waitpid(middle, 0)
        pid = ours.recv(8) or keeper.refuse("the system would not fork it")
        keeper.reply(FORKED, int.from_bytes(pid, "little"))
        with contextlib.suppress(OSError):
            ours.sendall(b"!")
        return False


def become_rank(keeper: Keeper, request: Request) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != keeper.pid:
        os._exit(1)
    keeper.close()
    for target, source in enumerate(request.descriptors):
        os.dup2(source, target)
    # The old object remembers that it was opened on /dev/null.
    buffer = io.BufferedReader(io.FileIO(0, closefd=False))
    stdin = io.TextIOWrapper(buffer, sys.stdin.encoding, sys.stdin.errors, newline="\n")
    sys.stdin = sys.__stdin__ = stdin  # type: ignore[misc]
    os.environ.update(request.variables)
    if request.cpus:
        os.sched_setaffinity(0, request.cpus)
    # A new process draws its own seeds. Python's `random` already does so after a fork.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def serve(preload: list[str]) -> tuple[list[str], set[str]]:
    """Returns in each rank, with its arguments and the variables that the imports have read."""
    keeper = Keeper()
    gc.disable()  # collecting while thousands of modules load finds nothing, slowly
    variables_read = warm_up(keeper, preload)
    check_forking_is_safe(keeper)
    gc.freeze()  # or each rank's first collection would copy every page
    gc.enable()
    keeper.reply(READY)
    while True:
        request = keeper.next_request()
        is_rank = fork_rank(keeper)
        if is_rank:
            become_rank(keeper, request)
        for descriptor in request.descriptors:
            os.close(descriptor)
        if is_rank:
            return request.arguments, variables_read
