"""The probe's end of the channel. launcher/agent/probe_messages.h has what it may say."""

from __future__ import annotations

import _socket
import _thread
import os

from _dtrain import TYPE_CHECKING, harmless

if TYPE_CHECKING:
    from typing import Any

VERSION = 3


class Channel:
    def __init__(self, address: str) -> None:
        """`address` is the value of DTRAIN_CHANNEL. Raises OSError if no agent listens."""
        attempt, local_rank, name = address.split(":")
        self.address = address
        self.socket = _socket.socket(_socket.AF_UNIX)
        self.socket.setblocking(False)
        self.socket.connect("\0" + name)
        self._unsent = b""
        self._unread = b""
        self._lock = _thread.RLock()
        self.send_plain("Hello", version=VERSION, attempt=int(attempt), local_rank=int(local_rank))

    def send(self, kind: str, /, **fields: object) -> None:
        import json

        self._write(json.dumps({"type": kind, **fields}, ensure_ascii=False))

    def send_plain(self, kind: str, /, **fields: int | str) -> None:
        """For numbers and words that need no escapes, which spares the program importing json."""
        text = str({"type": kind, **fields}).replace("'", '"')
        self._write(text.replace(": True", ": true"))

    def _write(self, line: str) -> None:
        with self._lock:
            self._unsent += line.encode(errors="replace") + b"\n"
            self.flush()

    def flush(self) -> None:
        """Never blocks. What the agent does not take yet goes with a later call."""
        with self._lock, harmless:
            if self._unsent:
                count = self.socket.send(self._unsent, _socket.MSG_NOSIGNAL)
                self._unsent = self._unsent[count:]

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived, of which there must be a byte. Raises EOFError."""
        import json

        more = self.socket.recv(65536)
        if not more:
            raise EOFError
        *lines, self._unread = (self._unread + more).split(b"\n")
        return [json.loads(line) for line in lines]


# None until the probe has started, and in the processes that the program forks.
current: Channel | None = None


def connect() -> None:
    global current  # noqa: PLW0603
    current = Channel(os.environ["DTRAIN_CHANNEL"])
    current.send_plain("Started")
    os.register_at_fork(after_in_child=_forget)


def _forget() -> None:
    global current
    if current is not None:
        forgotten, current = current, None
        forgotten.socket.close()
