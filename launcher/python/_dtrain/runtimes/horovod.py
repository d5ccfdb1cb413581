"""Stands by at hvd.init(), however the program gets there, as through ignite's `idist`."""

from __future__ import annotations

import functools
import os
import socket
from typing import Any

from _dtrain import harmless
from _dtrain.probe import world


def _is_for_open_mpi(basics: Any) -> bool:
    return hasattr(basics.MPI_LIB_CTYPES, "ompi_mpi_comm_world")


def _prepare(basics: Any, has_communicator: bool) -> None:
    if world.framework() != "horovod":
        os.environ.update(world.variables_for("horovod"))
    if _is_for_open_mpi(basics) and basics.gloo_built() and not has_communicator:
        controller = os.environ.setdefault("HOROVOD_CONTROLLER", "gloo")
        os.environ.setdefault("HOROVOD_CPU_OPERATIONS", controller)


def _require_controller(basics: Any) -> None:
    """Horovod crashes on a controller that its build lacks, and on Gloo without an address."""
    built = [name for name in ("mpi", "gloo") if getattr(basics, f"{name}_built")()]
    controller = os.environ.get("HOROVOD_CONTROLLER", built[0]).lower()
    if controller not in built:
        raise ValueError(
            f"HOROVOD_CONTROLLER is {controller!r}, but this build of Horovod has only "
            f"{' and '.join(built)}; unset it"
        )
    if controller != "gloo":
        return
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except socket.gaierror:
        raise OSError(
            f"Horovod's Gloo controller needs this host's name, {socket.gethostname()}, to resolve "
            "to an address that the other hosts can reach; add it to /etc/hosts"
        ) from None


def _check(basics: Any) -> None:
    is_open_mpi = _is_for_open_mpi(basics) and basics.mpi_enabled()
    other_way = ", or one with Gloo and leave HOROVOD_CONTROLLER unset"
    remedy = world.remedy_for_mpi(is_open_mpi, "horovod", other_way)
    world.check("Horovod", basics.size(), remedy, is_unserved=is_open_mpi)


def install(module: Any) -> None:
    original = module.HorovodBasics.init

    @functools.wraps(original)
    def init(self: Any, comm: Any = None, *arguments: object, **options: object) -> None:
        with harmless:
            _prepare(self, hasattr(comm, "Get_size"))
        _require_controller(self)
        original(self, comm, *arguments, **options)
        with harmless:
            # A program that names some of the ranks wants a smaller world, but not one of its own.
            if not comm or self.size() == 1:
                _check(self)

    module.HorovodBasics.init = init
