"""Lets a DataLoader's workers outlive a stop signal, so that the script can save, and show stacks.

The keeper ends a worker whose rank has gone. It and the agent know one by NAME.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
import threading
from typing import Any

from _dtrain import harmless, imports

NAME = "pt_data_worker"
# A loader ends its workers with this signal, in place of SIGTERM.
DISMISSAL = signal.SIGRTMAX - 3
ARCHIVE = __file__.rpartition("/_dtrain/")[0]
# A forked worker goes on in the thread that forked it, and so finds here the signals that are held.
_forking = threading.local()


def _stop_signals() -> list[signal.Signals]:
    handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "").upper().split(",")
    names = {*handled, "TERM", "USR1", "USR2"}
    return [number for number in signal.Signals if {number.name, number.name[3:]} & names]


def _outlive_stop_signals(libc: ctypes.CDLL) -> None:
    # PyTorch's handler is in C, so it ends even a worker that is stuck.
    handler = ctypes.create_string_buffer(256)
    libc.sigaction(signal.SIGTERM, None, handler)
    libc.sigaction(DISMISSAL, handler, None)
    # SLURM signals the workers too, and a handler that they inherit would save in the rank's place.
    never_inherited = {"SIGTERM", *(("SIGUSR1", "SIGUSR2") if "SLURM_JOB_ID" in os.environ else ())}
    for number in _stop_signals():
        is_deadly = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        if is_deadly or number.name in never_inherited:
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
            __import__("_dtrain.probe.loader").probe.loader.watch_workers(__import__("torch")),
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
        signal.pthread_sigmask(signal.SIG_UNBLOCK, getattr(_forking, "held", ()))

    utilities.signal_handling._set_worker_signal_handlers = set_our_handlers_too
    return utilities.worker._worker_loop


def _is_worker_loop(target: object) -> bool:
    module, name = (getattr(target, part, None) for part in ("__module__", "__name__"))
    is_torchdatas = (module, name) == ("torchdata.stateful_dataloader.worker", "_worker_loop")
    return is_torchdatas or isinstance(target, _WorkerLoop)


def _guard_worker_processes(popen_fork: Any) -> None:
    launch, terminate = popen_fork.Popen._launch, popen_fork.Popen.terminate

    def launch_any(popen: Any, process: Any) -> None:
        popen.is_loader_worker = _is_worker_loop(getattr(process, "_target", None))
        # Until a worker has its handlers, these signals would end it.
        wanted = {*_stop_signals(), DISMISSAL} if popen.is_loader_worker else set()
        held = _forking.held = wanted - signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        try:
            launch(popen, process)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, held)

    def terminate_any(popen: Any) -> None:
        with harmless, open(f"/proc/{popen.pid}/comm") as name:
            if getattr(popen, "is_loader_worker", False) or name.read().strip() == NAME:
                popen._send_signal(DISMISSAL)
        terminate(popen)

    popen_fork.Popen._launch, popen_fork.Popen.terminate = launch_any, terminate_any


def install(torch: Any) -> None:
    imports.after("multiprocessing.popen_fork", _guard_worker_processes)
    torch.utils.data._utils.worker._worker_loop = _WorkerLoop(watch_workers(torch))
