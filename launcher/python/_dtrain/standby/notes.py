"""Notes, for the standby, which libraries the program imports and with which variables.

A standby imports them all before the program's first line, while the job is running. So the notes
end at the first installed package that is not known to be indifferent to that.
"""

from __future__ import annotations

import _thread
import marshal
import os
import site
import sys

from _dtrain import TYPE_CHECKING, channel, harmless, imports
from _dtrain.standby import gpu, libraries

if TYPE_CHECKING:
    from typing import Any

    Note = dict[str, Any]

STANDARD = os.path.join(os.path.dirname(os.__file__), "")
PACKAGES = tuple(
    os.path.join(folder, "") for folder in (*site.getsitepackages(), site.getusersitepackages())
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


def _is_installed(file: str) -> bool:
    return file.startswith(PACKAGES) or "/site-packages/" in file


def _is_wanted_by_a_library() -> bool:
    """Whether the import under way comes from a function of a listed library."""
    frame: Any = sys._getframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("_dtrain", "importlib", "_frozen_importlib"):
            return package in libraries.LISTED
        frame = frame.f_back
    return False


def _not_listed(name: str) -> str:
    return (
        f"{name} is not known to be safe to import early. Import it after the large libraries, or "
        "name it with --start-method spawn --preload"
    )


def changes(before: dict[str, str], after: dict[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name, _ in before.items() ^ after.items()}


def _state_of_random() -> object:
    with harmless:
        return sys.modules["random"].getstate()
    return None


class Surroundings:
    def __init__(self) -> None:
        self.random = _state_of_random()
        self.variables = dict(os.environ)
        self.path = [entry for entry in sys.path if isinstance(entry, str)]
        self._had_context = gpu.has_context()

    def has_opened_gpu(self) -> bool:
        return not self._had_context and gpu.has_context()


class Observer:
    def __init__(self, repeated: list[Note], preload: list[str]) -> None:
        """`repeated` are the notes that this process followed as a standby."""
        self._preload = [f"{name.strip()}." for name in preload if name]
        self._thread = _thread.get_ident()
        self._loading: list[tuple[str, Surroundings | None]] = []
        # The installed packages that are loading, each with its outermost module that is.
        self.open_packages: dict[str, str] = {}
        self._variables = dict(os.environ)
        self._set_by_program: set[str] = set()
        self._unseeded = {None, _state_of_random()}  # As the imports alone have left it.
        self._main_file: str | None = None
        self._files: dict[str, tuple[int, int] | None] = {}
        self._runs_own_code = False
        self._is_noting = False
        self._has_met_obstacle = False
        self._tells_names = True
        for note in repeated or [{"files": self._files}]:
            self._send(note)

    def _is_preloaded(self, name: str) -> bool:
        name += "."
        return any(name.startswith(one) or one.startswith(name) for one in self._preload)

    def _is_users_own(self, name: str, file: str) -> bool:
        """A package that is run with -m is the program, even if it is installed."""
        if name.startswith("_dtrain") or self._is_preloaded(name):
            return False
        is_library = file.startswith(STANDARD) or _is_installed(file)
        return not is_library or name.partition(".")[0] == OWN_PACKAGE

    def begin(self, name: str) -> None:
        if _thread.get_ident() == self._thread and not self._is_noting:
            self._is_noting = True
            before = None
            with harmless:
                if not self._is_inside_a_package() and not name.startswith("_dtrain"):
                    before = Surroundings()
                    self._tell()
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
            if file is not None and not self._is_users_own(name, file):
                self.open_packages.setdefault(name.partition(".")[0], name)
        return bool(self.open_packages)

    def _note(self, name: str, before: Surroundings | None) -> None:
        file = file_of(name)
        is_own = file is not None and self._is_users_own(name, file)
        if file is not None and is_own:
            self._files[file] = stamp_of(file)
            self._runs_own_code = self._runs_own_code or before is None
        if before is None:
            return
        main = getattr(sys.modules["__main__"], "__file__", None)
        if self._main_file is None and main is not None:
            self._main_file = os.path.abspath(main)
            self._files[self._main_file] = stamp_of(main)
        is_other = file is not None and not is_own and not self._may_be_early(name, file)
        # What a library imports only when it needs it is left for that moment.
        is_left = file is None or is_own or (is_other and _is_wanted_by_a_library())
        if file is None or is_left or self._has_met_obstacle:
            self._runs_own_code = False
            return self._send({"files": self._files})
        set_by_program = changes(self._variables, before.variables)
        self._set_by_program.update(set_by_program)
        self._variables = dict(os.environ)
        if obstacle := _not_listed(name) if is_other else self._find_obstacle(name, before):
            imports.observer = None
            self._has_met_obstacle = True
            assert channel.current is not None
            return channel.current.send("Import", has_ended=True, obstacle=obstacle)
        self._files[file] = stamp_of(file)
        note = {"name": name, "file": file, "path": before.path, "variables": set_by_program}
        return self._send({**note, "files": self._files})

    def _may_be_early(self, name: str, file: str) -> bool:
        is_listed = name.partition(".")[0] in libraries.LISTED
        return is_listed or not _is_installed(file) or self._is_preloaded(name)

    def _find_obstacle(self, name: str, before: Surroundings) -> str:
        if self._runs_own_code:
            return f"importing {name} imports the program's own code"
        if self._set_by_program & changes(before.variables, self._variables).keys():
            return f"importing {name} changes a variable that the program has set"
        # Several libraries import `rich` if it is installed, and that draws a number.
        if before.random in self._unseeded:
            self._unseeded.add(_state_of_random())
        elif before.random != _state_of_random():
            return f"importing {name} draws from `random`, which the program has seeded"
        return f"importing {name} opens a GPU context" if before.has_opened_gpu() else ""

    def _send(self, note: Note) -> None:
        # A spare on another node is told only names, so those end where more would be needed.
        if note.get("variables") or not note.get("name", "").isascii():
            self._tells_names = False
        name = {"module": note["name"]} if self._tells_names and "name" in note else {}
        self._tell(has_ended=True, note=marshal.dumps(note).hex(), **name)
        if note["files"] is self._files:
            self._files = {}

    @staticmethod
    def _tell(**fields: bool | str) -> None:
        if channel.current is not None:
            channel.current.send_plain("Import", **fields)
