"""The next attempt's process: it repeats the running rank's imports, and waits for its turn.

The agent sends it batches of notes as wire frames, and at last an empty frame. It answers each
batch with its pid and, if it is of no use, the reason.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.machinery
import marshal
import os
import sys

from _dtrain import TYPE_CHECKING, harmless, import_notes, user_signals

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn

    from _dtrain.import_notes import Note


class Unfit(BaseException):
    """Not an Exception, so that it passes through a package's own handlers."""


class OwnCodeGuard:
    """A finder that finds nothing, and stops an import of the program's own modules."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        is_loaded = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if is_loaded and spec is not None and import_notes.is_users_own(name, spec.origin):
            raise Unfit(f"a package imports the program's own module {name}")


def _set_variables(values: dict[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class Standby:
    def __init__(self) -> None:
        self.notes: list[Note] = []
        self._own_variables: dict[str, str | None] = {}

    def follow(self, note: Note) -> None:
        self.notes.append(note)
        if "name" not in note:
            return
        for name in note["variables"]:
            self._own_variables.setdefault(name, os.environ.get(name))
        _set_variables(note["variables"])
        own_path, sys.path[:] = sys.path[:], note["path"]
        guard_at = sys.meta_path.index(importlib.machinery.PathFinder)
        sys.meta_path.insert(guard_at, OwnCodeGuard)
        before = import_notes.Surroundings()
        try:
            importlib.import_module(note["name"])
        except (Exception, SystemExit) as error:
            raise Unfit(f"importing {note['name']} failed with {error!r}") from None
        finally:
            sys.meta_path.remove(OwnCodeGuard)
        if disturbance := before.find_disturbance():
            raise Unfit(f"importing {note['name']} {disturbance}")
        if import_notes.file_of(note["name"]) != note["file"]:
            raise Unfit(f"{note['name']} is no longer {note['file']}")
        # A package may add to the path, at either end.
        added = [entry for entry in sys.path if entry not in note["path"]]
        first = [entry for entry in sys.path[: len(added)] if entry in added]
        sys.path[:] = first + own_path + added[len(first) :]

    def is_up_to_date(self) -> bool:
        importlib.machinery.PathFinder.invalidate_caches()
        for note in self.notes:
            if any(import_notes.stamp_of(file) != stamp for file, stamp in note["files"].items()):
                return False
            if "name" in note and "." not in note["name"]:
                spec = importlib.machinery.PathFinder.find_spec(note["name"], note["path"])
                if spec is not None and spec.has_location and spec.origin != note["file"]:
                    return False
        return True

    def put_variables_back(self) -> None:
        """Those that packages have set stay, as their imports will not run again."""
        _set_variables(self._own_variables)


def _read_exactly(agent: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        data += os.read(agent, count - len(data)) or os._exit(0)
    return data


def _receive(agent: int) -> str:
    return _read_exactly(agent, int.from_bytes(_read_exactly(agent, 16)[:8], "little")).decode()


def _reply(agent: int, text: str) -> None:
    problem = text.encode(errors="replace")[:1000]
    body = os.getpid().to_bytes(8, "little") + len(problem).to_bytes(8, "little") + problem
    with harmless:
        os.write(agent, len(body).to_bytes(16, "little") + body)


def _set_oom_score(score: str) -> str:
    with harmless, open("/proc/self/oom_score_adj", "r+b", buffering=0) as file:
        earlier = file.read().decode()
        file.write(score.encode())
        return earlier
    return ""


def _start_afresh() -> NoReturn:
    with open("/proc/self/environ", "rb") as file:
        variables = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0")[:-1])
    del variables[b"DTRAIN_STANDBY_FD"]
    os.execve(sys.executable, import_notes.command_line(), variables)


def await_turn(agent: int) -> list[Note]:
    """Returns the notes that it has followed. If they do not hold, Python starts over."""
    os.set_inheritable(agent, False)
    own_score = _set_oom_score("1000")  # if memory runs out, the kernel should choose this process
    atexit.register(gc.unfreeze)  # so that files which the program leaves open are flushed
    standby = Standby()
    problem = ""
    with user_signals.Withheld():
        while batch := _receive(agent):
            try:
                for note in batch.split() if not problem else []:
                    standby.follow(marshal.loads(bytes.fromhex(note)))
                # Or each collection before the first step, as Accelerate makes, would take 0.2 s.
                gc.collect()
                gc.freeze()
            except (Unfit, Exception) as error:
                problem = str(error) or repr(error)
            _reply(agent, problem)
    os.close(agent)
    _set_oom_score(own_score)
    if problem or not standby.is_up_to_date():
        _start_afresh()
    standby.put_variables_back()
    return standby.notes
