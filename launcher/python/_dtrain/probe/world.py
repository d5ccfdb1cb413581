"""Gets a runtime what it needs to find the other ranks, and reports one that is without them."""

from __future__ import annotations

import atexit
import sys

from _dtrain import TYPE_CHECKING, channel, harmless, rank

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType

_doubts: list[Callable[[], object]] = []
_has_reported = False


def framework() -> str:
    """The one that was named or recognised, or else `auto`."""
    return rank.launch_variables.get("DTRAIN_FRAMEWORK", "auto")


def job_size() -> int:
    return int(rank.launch_variables["WORLD_SIZE"])


def variables_for(name: str) -> dict[str, str]:
    """Asks on a connection of its own, since another thread may be reading the probe's."""
    request = channel.Channel(rank.launch_variables["DTRAIN_CHANNEL"])
    try:
        request.send_plain("Uses", framework=name)
        request.socket.setblocking(True)
        while not (answers := request.receive()):
            pass
        return answers[0]
    finally:
        request.socket.close()


def check(runtime: str, size: int, remedy: str, is_unserved: bool = False) -> None:
    global _has_reported  # noqa: PLW0603
    if size != job_size() and channel.current is not None and not _has_reported:
        _has_reported = True
        channel.current.send(
            "WorldMismatch", runtime=runtime, size=size, remedy=remedy, is_unserved=is_unserved
        )


def doubt(look: Callable[[], object]) -> None:
    """For a runtime that comes up unasked, and that the program may merely have loaded.

    `look` is called at the first group, the first step and the end, unless a group has all ranks.
    """
    _doubts.append(look)
    atexit.register(settle_doubts)


def settle_doubts() -> None:
    for look in [] if rank.has_had_whole_group else _doubts:
        with harmless:
            look()


def on_partial_group(size: int) -> None:
    settle_doubts()
    # A program may well split the job, or join several. Groups of one are nearly always a slip.
    if size == 1:
        check("torch.distributed", size, "Give init_process_group no rank and no world_size")


def remedy_for_mpi(is_open_mpi: bool, name: str, alternative: str = "") -> str:
    if is_open_mpi:
        return f"Builds for Open MPI are not served; install one for MPICH{alternative}"
    if framework() not in (name, "horovod"):
        return f"Give --framework {name}"
    return "Do not start MPI in a --preload module, and leave the PMI_ variables as they are"


def watch_mpi4py(mpi: ModuleType) -> None:
    # Importing it starts MPI, unless the program has said otherwise.
    if not mpi.Is_initialized():
        return
    is_open_mpi = mpi.get_vendor()[0] == "Open MPI"
    size, remedy = mpi.COMM_WORLD.Get_size(), remedy_for_mpi(is_open_mpi, "mpi")

    def look() -> None:
        # Horovod gives its own account, and may be using its Gloo controller.
        if "horovod" not in sys.modules:
            # A library may have loaded MPI for a program that has no use for it.
            check("MPI", size, remedy, is_unserved=is_open_mpi and framework() == "mpi")

    look() if framework() == "mpi" else doubt(look)
