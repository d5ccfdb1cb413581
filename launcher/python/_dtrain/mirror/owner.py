"""Which job may write a mirror.

Each owner has a name that sorts after all earlier ones, and begins every key that it writes with
that. Readers go by the last name, so nothing that an earlier owner still writes can do harm.
"""

from __future__ import annotations

import secrets
import socket
import time
from pathlib import Path

from _dtrain.mirror.store import Fields, MirrorError, Store

SECONDS_BETWEEN_BEATS = 4
SECONDS_TO_SHOW_LIFE = 20
SECONDS_SURELY_GONE = 120


def _process(pid: str) -> str:
    """A name that no other process of any machine has, or nothing if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    except OSError:
        return ""
    return "" if state == "Z" else fields[18]


def _machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


def _is_gone(record: Fields) -> bool:
    if record["is_released"] or time.time() - record["time"] > SECONDS_SURELY_GONE:
        return True
    return bool(record["machine"] == _machine() and _process(record["pid"]) != record["began"])


class Owner:
    def __init__(self, store: Store) -> None:
        """Takes the mirror over, unless its owner shows a sign of life."""
        self._store = store
        earlier = store.records("owners")
        if earlier:
            self._await_end_of(earlier[-1])
        generation = int(earlier[-1].partition("/")[2][:8]) + 1 if earlier else 1
        self.name = f"{generation:08}-{secrets.token_hex(4)}"
        self.beat()
        for key in earlier:
            store.remove(key)

    def _await_end_of(self, key: str) -> None:
        first, deadline = self._store.read(key), time.monotonic() + SECONDS_TO_SHOW_LIFE
        record = first
        while not (record and _is_gone(record)) and time.monotonic() < deadline:
            if record and first and record != first:
                raise MirrorError(
                    f"a job on {record['host']} is writing to it; stop that one, or give this one "
                    "a mirror of its own"
                )
            time.sleep(0.5)
            first, record = first or record, self._store.read(key)

    def beat(self, is_released: bool = False) -> None:
        pid = Path("/proc/self").readlink().name
        record = {"host": socket.gethostname(), "machine": _machine(), "pid": pid}
        record["began"] = _process(pid)
        self._store.write(
            f"owners/{self.name}.json", {**record, "time": time.time(), "is_released": is_released}
        )
        self.confirm()

    def confirm(self) -> None:
        last = ["", *self._store.records("owners")][-1]
        if last > f"owners/{self.name}.json":
            raise MirrorError("another job has taken it over, so this one may not write to it")
        if last != f"owners/{self.name}.json":
            raise OSError("its listing lacks what was just written")
