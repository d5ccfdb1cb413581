"""Starts the parts of the probe, each once the program has loaded what that part watches."""

from __future__ import annotations

import builtins
import faulthandler
import os
import stat
import sys

from _dtrain import TYPE_CHECKING, channel, harmless, imports, notices, rank
from _dtrain.probe import errors

if TYPE_CHECKING:
    from types import ModuleType

    from _dtrain.standby.notes import Note

SIGURG = 23

# The module of another library after which each further part starts, and the part's function.
PARTS = {
    "horovod.common.basics": "runtimes.horovod.install",
    "jax": "runtimes.jax.install",
    "mpi4py.MPI": "probe.world.watch_mpi4py",
    "torch_xla": "runtimes.xla.install",
}


def start() -> None:
    """A standby returns from this only when its turn has come."""
    path = os.environ.pop("DTRAIN_STACKS_FILE", None)
    preload = os.environ.pop("DTRAIN_NOTES_IMPORTS", None)
    standby_socket = os.environ.pop("DTRAIN_STANDBY_FD", None)
    if path is None:
        return
    rank.log_folder = os.path.dirname(path)
    rank.launch_variables.update(os.environ)
    with harmless:
        faulthandler.enable()
    with harmless:
        errors.install()
    with harmless:
        imports.install()
        imports.after("torch", _watch_torch)
        imports.after("pdb", lambda pdb: _prompts().watch_pdb(pdb))
        imports.after("pydevd", lambda _: _prompts().report_remote_debugger())
    builtins.input = _Input()  # type: ignore[assignment]
    if "SLURM_JOB_ID" in os.environ:
        with harmless:
            from _dtrain import user_signals

            user_signals.drop_echoes()

    repeated: list[Note] = []
    if standby_socket is not None:
        from _dtrain.standby import process

        repeated, changes = process.await_turn(int(standby_socket))
        path = os.environ.pop("DTRAIN_STACKS_FILE", path)
        rank.log_folder = os.path.dirname(path)
        rank.launch_variables.update({name: value for name, value in changes.items() if value})
    with harmless:
        rank.stacks_file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        # This handler is in C, so it answers even while some thread holds the interpreter.
        faulthandler.register(SIGURG, rank.stacks_file)
    with harmless:
        channel.connect()
        notices.say_what_is_off()
        if tracker := rank.launch_variables.get("DTRAIN_TRACK", "").partition(":")[0]:
            PARTS[tracker] = f"trackers.{tracker}.install"
        for module in PARTS:
            imports.after(module, _start_part)
        if "DTRAIN_ATTACH" in rank.launch_variables:
            from _dtrain import attach

            attach.install()
        if preload is not None:
            from _dtrain.standby import notes

            imports.observer = notes.Observer(repeated, preload.split(","))


def _watch_torch(torch: ModuleType) -> None:
    # A program may have a module of its own by that name.
    if not hasattr(torch, "Tensor"):
        return
    from _dtrain.probe import batches, groups, loader, rendezvous, steps

    for purpose, install in [
        ("counts steps", steps.install),
        ("counts replays of CUDA graphs", steps.watch_graphs),
        ("follows process groups and their collectives", groups.install),
        ("looks after the workers of DataLoaders", loader.install),
        ("follows the batches of DataLoaders", batches.install),
        ("notices a leftover mp.spawn", rendezvous.watch_spawn),
    ]:
        with notices.Part(purpose):
            install(torch)
    if "DTRAIN_VERIFY" in rank.launch_variables:
        from _dtrain.verify import course

        course.install(torch)


def _start_part(module: ModuleType) -> None:
    part, function = PARTS[module.__name__].rsplit(".", 1)
    with notices.Part(f"serves {module.__name__.partition('.')[0]}"):
        getattr(__import__(f"_dtrain.{part}", fromlist=[function]), function)(module)


def _prompts() -> ModuleType:
    from _dtrain.probe import prompts

    return prompts


def _is_given_lines() -> bool:
    """Whether standard input is a file or a pipe, rather than a terminal or nothing."""
    with harmless:
        return not stat.S_ISCHR(os.fstat(0).st_mode)
    return True


class _Input(errors.StandIn):
    def __init__(self) -> None:
        super().__init__(builtins, "input")

    def __call__(self, *arguments: object) -> object:
        # A program that has replaced sys.stdin does not mean the keyboard.
        if channel.current is None or sys.stdin is not sys.__stdin__ or _is_given_lines():
            return self.original(*arguments)
        with _prompts().Turn("input"):
            return self.original(*arguments)
