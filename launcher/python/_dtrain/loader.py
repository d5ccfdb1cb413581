"""Lets a DataLoader's workers outlive a stop signal, so that the script can save, and show stacks.

The keeper ends a worker whose rank has gone. It and the agent know one by NAME.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
from typing import Any

from _dtrain import harmless, imports

NAME = "pt_data_worker"
# A loader ends its workers with this signal, in place of SIGTERM.
DISMISSAL = signal.SIGRTMAX - 3
ARCHIVE = os.path.dirname(os.path.dirname(__file__))


def _outlive_stop_signals(libc: ctypes.CDLL) -> None:
    # PyTorch's handler is in C, so it ends even a worker that is stuck.
    handler = ctypes.create_string_buffer(256)
    libc.sigaction(signal.SIGTERM, None, handler)
    libc.sigaction(DISMISSAL, handler, None)
    names = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").upper().split(",")
    # SLURM signals the workers too, and a handler that they inherit would save in the rank's place.
    never_inherited = {"SIGTERM", *(("SIGUSR1", "SIGUSR2") if "SLURM_JOB_ID" in os.environ else ())}
    for number in signal.Signals:
        is_meant = {number.name, number.name[3:]} & {*names, "TERM", "USR1", "USR2"}
        is_deadly = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        if is_meant and (is_deadly or number.name in never_inherited):
            # Unlike ignoring the signal, this does not pass on to a program that the worker runs.
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)


def _prepare_worker(worker_id: object) -> None:
    libc = ctypes.CDLL(None)
    with open("/proc/self/comm", "w") as name:
        name.write(NAME)
    _outlive_stop_signals(libc)
    faulthandler.enable(2, all_threads=False)
    stacks = libc.memfd_create(f"dtrain-loader-{worker_id}".encode(), 1)
    faulthandler.register(signal.SIGURG, stacks, all_threads=False)


class _WorkerLoop:
    """Brings this module into a worker that is spawned, and not forked."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(self, *arguments: object, **options: object) -> None:
        self._original(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        code = f"""(
            __import__("sys").path.append({ARCHIVE!r}),
            __import__("_dtrain.loader").loader.watch_workers(__import__("torch")),
            __import__("sys").path.remove({ARCHIVE!r}),
        )[1]"""
        return eval, (code,)


def watch_workers(torch: Any) -> Any:
    """Returns the function that a worker runs."""
    utilities = torch.utils.data._utils
    set_handlers = utilities.signal_handling._set_worker_signal_handlers

    def set_our_handlers_too() -> None:
        # Python's handler for crashes must come on top of PyTorch's, to which it then passes on.
        faulthandler.disable()
        set_handlers()
        with harmless:
            _prepare_worker(sys._getframe(1).f_locals.get("worker_id"))

    utilities.signal_handling._set_worker_signal_handlers = set_our_handlers_too
    return utilities.worker._worker_loop


def _dismiss_workers_by_our_signal(popen_fork: Any) -> None:
    terminate = popen_fork.Popen.terminate

    def terminate_any(process: Any) -> None:
        with harmless, open(f"/proc/{process.pid}/comm") as name:
            if name.read().strip() == NAME:
                process._send_signal(DISMISSAL)
        terminate(process)

    popen_fork.Popen.terminate = terminate_any


def install(torch: Any) -> None:
    imports.after("multiprocessing.popen_fork", _dismiss_workers_by_our_signal)
    torch.utils.data._utils.worker._worker_loop = _WorkerLoop(watch_workers(torch))
