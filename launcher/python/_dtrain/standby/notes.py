"""Notes, for the standby, which installed packages the program imports and in what surroundings.

A standby imports them all before the program's first line. So the notes end at the first import
whose effect depends on what the program did before it, or reaches beyond the process.
"""

from __future__ import annotations

import _thread
import marshal
import os
import site
import sys

from _dtrain import TYPE_CHECKING, channel, harmless, imports
from _dtrain.standby import gpu

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Note = dict[str, Any]

GENERATORS: dict[str, Callable[[Any], object]] = {
    "random": lambda random: random.getstate(),
    "numpy.random": lambda random: (random.get_state()[1].tobytes(), *random.get_state()[2:]),
    "torch": lambda torch: torch.default_generator.get_state().tolist(),
}
PACKAGES = tuple(
    os.path.join(folder, "")
    for folder in (
        os.path.dirname(os.__file__),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)


def file_of(name: str) -> str | None:
    """None for a module that is built in, or is only a namespace. It loads no lazy module."""
    with harmless:
        spec = object.__getattribute__(sys.modules[name], "__spec__")
        return spec.origin if spec.has_location else None
    return None


def stamp_of(path: str) -> tuple[int, int] | None:
    with harmless:
        status = os.stat(path)
        return status.st_mtime_ns, status.st_size
    return None


def command_line() -> list[str]:
    with open("/proc/self/cmdline", "rb") as words:
        return os.fsdecode(words.read()).split("\0")[:-1]


def _own_package() -> str:
    words = command_line()[: -len(sys.argv) + 1 or None]
    return words[-1].partition(".")[0] if words[-2:-1] == ["-m"] else ""


OWN_PACKAGE = _own_package()


def is_users_own(name: str, file: str | None) -> bool:
    """A package that is run with -m is the program, even if it is installed."""
    if file is None or name.startswith("_dtrain"):
        return False
    is_installed = file.startswith(PACKAGES) or "/site-packages/" in file
    return not is_installed or name.partition(".")[0] == OWN_PACKAGE


def _count_sockets() -> int:
    count = 0
    for number in os.listdir("/proc/self/fd"):
        with harmless:
            count += os.readlink(f"/proc/self/fd/{number}").startswith("socket:")
    return count


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name, _ in before.items() ^ after.items()}


class Surroundings:
    """What an import must leave as it found it, if it is to be made ahead of its time."""

    def __init__(self) -> None:
        self.variables = dict(os.environ)
        self.path = [entry for entry in sys.path if isinstance(entry, str)]
        self._sockets = _count_sockets()
        self._had_context = gpu.has_context()
        self._generators = self._read_generators()

    @staticmethod
    def _read_generators() -> dict[str, object]:
        states = {}
        for name, read in GENERATORS.items():
            with harmless:
                states[name] = read(sys.modules[name])
        return states

    def find_disturbance(self) -> str:
        if not self._generators.items() <= self._read_generators().items():
            return "seeds or draws from a random generator"
        if not self._had_context and gpu.has_context():
            return "opens a GPU context"
        return "opens a socket" if _count_sockets() > self._sockets else ""


class Observer:
    def __init__(self, repeated: list[Note]) -> None:
        """`repeated` are the notes that this process followed as a standby."""
        self._thread = _thread.get_ident()
        self._loading: list[tuple[str, Surroundings | None]] = []
        # The installed packages that are loading, each with its outermost module that is.
        self.open_packages: dict[str, str] = {}
        self._variables = dict(os.environ)
        self._set_by_program: set[str] = set()
        self._main_file: str | None = None
        self._files: dict[str, tuple[int, int] | None] = {}
        self._runs_own_code = False
        self._is_noting = False
        self._has_met_obstacle = False
        self._tells_names = True
        for note in repeated or [{"files": self._files}]:
            self._send(note)

    def begin(self, name: str) -> None:
        if _thread.get_ident() == self._thread and not self._is_noting:
            self._is_noting = True
            before = None
            with harmless:
                if not self._is_inside_a_package() and not name.startswith("_dtrain"):
                    before = Surroundings()
                    self._tell("importing")
            self._loading.append((name, before))
            self._is_noting = False

    def end(self, name: str) -> None:
        if _thread.get_ident() == self._thread and not self._is_noting:
            self._is_noting = True
            if self.open_packages.get(name.partition(".")[0]) == name:
                del self.open_packages[name.partition(".")[0]]
            with harmless:
                self._note(name, self._loading.pop()[1])
            self._is_noting = False

    def _is_inside_a_package(self) -> bool:
        for name, _ in self._loading[-1:]:
            file = file_of(name)
            if file is not None and not is_users_own(name, file):
                self.open_packages.setdefault(name.partition(".")[0], name)
        return bool(self.open_packages)

    def _note(self, name: str, before: Surroundings | None) -> None:
        file = file_of(name)
        if file is not None and is_users_own(name, file):
            self._files[file] = stamp_of(file)
            self._runs_own_code = self._runs_own_code or before is None
        if before is None:
            return
        main = getattr(sys.modules["__main__"], "__file__", None)
        if self._main_file is None and main is not None:
            self._main_file = os.path.abspath(main)
            self._files[self._main_file] = stamp_of(main)
        if file is None or is_users_own(name, file) or self._has_met_obstacle:
            self._runs_own_code = False
            return self._send({"files": self._files})
        set_by_program = changes(self._variables, before.variables)
        self._set_by_program.update(set_by_program)
        self._variables = dict(os.environ)
        obstacle = "imports the program's own code" if self._runs_own_code else ""
        if self._set_by_program & changes(before.variables, self._variables).keys():
            obstacle = "changes a variable that the program has set"
        if obstacle := obstacle or before.find_disturbance():
            imports.observer = None
            self._has_met_obstacle = True
            assert channel.current is not None
            return channel.current.send("imported", obstacle=f"importing {name} {obstacle}")
        self._files[file] = stamp_of(file)
        note = {"name": name, "file": file, "path": before.path, "variables": set_by_program}
        return self._send({**note, "files": self._files})

    def _send(self, note: Note) -> None:
        # A spare on another node is told only names, so those end where more would be needed.
        if note.get("variables") or not note.get("name", "").isascii():
            self._tells_names = False
        name = {"module": note["name"]} if self._tells_names and "name" in note else {}
        self._tell("imported", note=marshal.dumps(note).hex(), **name)
        if note["files"] is self._files:
            self._files = {}

    @staticmethod
    def _tell(kind: str, **fields: str) -> None:
        if channel.current is not None:
            channel.current.send_plain(kind, **fields)
