"""The next attempt's process: it repeats the running rank's imports, and waits for its turn.

launcher/agent/standbys.cpp has the messages. A spare has no rank to take notes from, and gets `=`
and a module's name in place of each.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import importlib
import importlib.machinery
import marshal
import os
import sys

from _dtrain import TYPE_CHECKING, harmless, user_signals
from _dtrain.standby import notes, wire

if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import NoReturn

    from _dtrain.standby.notes import Note

NOTES = 0


class Unfit(Exception):
    """The standby is of no use, for this reason."""


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextlib.contextmanager
def noting_reads(names: set[str]) -> Iterator[None]:
    """Collects the names of the variables that are read through os.environ."""
    kind = type(os.environ)
    read = kind.__getitem__

    def read_and_note(self: os._Environ[str], name: str) -> str:
        names.add(os.fsdecode(name))
        return read(self, name)

    kind.__getitem__ = read_and_note  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = read  # type: ignore[method-assign]


class Standby:
    def __init__(self) -> None:
        self.notes: list[Note] = []
        self._own_variables: dict[str, str | None] = {}
        self.variables_read: set[str] = set()

    def follow_name(self, name: str) -> None:
        note: Note = {"name": name, "path": sys.path[:], "variables": {}, "files": {}}
        self.follow(note)
        note["files"][note["file"]] = notes.stamp_of(note["file"])

    def follow(self, note: Note) -> None:
        self.notes.append(note)
        if "name" not in note:
            return
        for name in note["variables"]:
            self._own_variables.setdefault(name, os.environ.get(name))
        _set_variables(note["variables"])
        own_path, sys.path[:] = sys.path[:], note["path"]
        before = notes.Surroundings()
        try:
            with noting_reads(self.variables_read):
                importlib.import_module(note["name"])
        except (Exception, SystemExit) as error:
            raise Unfit(f"importing {note['name']} failed with {error!r}") from None
        if before.has_opened_gpu():
            raise Unfit(f"importing {note['name']} opens a GPU context")
        file = notes.file_of(note["name"])
        if note.setdefault("file", file) != file:
            raise Unfit(f"{note['name']} is no longer {note['file']}")
        # A package may add to the path, at either end.
        added = [entry for entry in sys.path if entry not in note["path"]]
        first = [entry for entry in sys.path[: len(added)] if entry in added]
        sys.path[:] = first + own_path + added[len(first) :]

    def is_up_to_date(self) -> bool:
        importlib.machinery.PathFinder.invalidate_caches()
        for note in self.notes:
            if any(notes.stamp_of(file) != stamp for file, stamp in note["files"].items()):
                return False
            if "name" in note and "." not in note["name"]:
                spec = importlib.machinery.PathFinder.find_spec(note["name"], note["path"])
                if spec is not None and spec.has_location and spec.origin != note["file"]:
                    return False
        return True

    def put_variables_back(self) -> None:
        """Those that packages have set stay, as their imports will not run again."""
        _set_variables(self._own_variables)


def _set_oom_score(score: str) -> str:
    with harmless, open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        earlier = file.read().decode()
        file.write(score.encode())
        return earlier
    return ""


def _start_afresh(changes: dict[str, str | None]) -> NoReturn:
    with open("/proc/self/environ", "rb") as file:
        first = dict(one.partition("=")[::2] for one in os.fsdecode(file.read()).split("\0")[:-1])
    variables = {**first, **changes, "DTRAIN_STANDBY_FD": None}
    kept = {name: value for name, value in variables.items() if value is not None}
    os.execve(sys.executable, notes.command_line(), kept)


def _take_input(turn: wire.Frame, launchers_input: int) -> None:
    if turn.number():
        source = launchers_input if turn.number() else os.open(os.devnull, os.O_RDONLY)
        os.dup2(source, 0)
        # The old object has made up its mind on whether it can seek.
        sys.stdin = open(  # noqa: SIM115
            0, encoding=sys.stdin.encoding, errors=sys.stdin.errors, closefd=False
        )
        sys.__stdin__ = sys.stdin  # type: ignore[misc]
    os.close(launchers_input)


def await_turn(agent: int) -> tuple[list[Note], dict[str, str | None]]:
    """Returns the notes that it has followed, and the variables that have changed meanwhile.

    If the notes do not hold, or an import has read such a variable, Python starts over.
    """
    os.set_inheritable(agent + 1, False)
    os.set_inheritable(agent, False)
    own_score = _set_oom_score("1000")  # if memory runs out, the kernel should choose this process
    atexit.register(gc.unfreeze)  # so that files which the program leaves open are flushed
    standby = Standby()
    problem = ""
    with user_signals.Withheld():
        while (order := wire.Frame(lambda count: os.read(agent, count))).number() == NOTES:
            try:
                for note in [order.text() for _ in order.items() if not problem]:
                    if note.startswith("="):
                        standby.follow_name(note[1:])
                    else:
                        standby.follow(marshal.loads(bytes.fromhex(note)))
                # Or each collection before the first step, as Accelerate makes, would take 0.2 s.
                gc.collect()
                gc.freeze()
            except Exception as error:
                problem = str(error) or repr(error)
            with harmless:
                os.write(agent, wire.frame(os.getpid(), problem))
    os.close(agent)
    _set_oom_score(own_score)
    _take_input(order, agent + 1)
    changes = dict((order.text(), order.text() if order.number() else None) for _ in order.items())
    if problem or standby.variables_read & changes.keys() or not standby.is_up_to_date():
        _start_afresh(changes)
    standby.put_variables_back()
    _set_variables(changes)
    return standby.notes, changes
