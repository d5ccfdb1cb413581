"""Exchanges bytes among ranks that are all on one machine, through Unix sockets to rank 0.

Gloo hands each exchange to two further threads, which takes milliseconds on busy cores.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Callable

_SIZE = struct.Struct("Q")
_CREDENTIALS = struct.Struct("iII")


def _framed(message: bytes) -> bytes:
    return _SIZE.pack(len(message)) + message


class _Link:
    def __init__(self, connected: socket.socket, peer: int, patience: float) -> None:
        connected.settimeout(patience)
        self.peer = peer
        self._socket, self._incoming = connected, connected.makefile("rb")

    def _lost(self) -> ConnectionError:
        # The launcher knows these words from Gloo, and so blames the other rank.
        return ConnectionError(f"Connection closed by peer [rank {self.peer}]")

    def send(self, frames: bytes) -> None:
        try:
            self._socket.sendall(frames, socket.MSG_NOSIGNAL)
        except ConnectionError:
            raise self._lost() from None

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(ConnectionError):
            if len(content := self._incoming.read(size)) == size:
                return content
        raise self._lost()

    def receive(self) -> bytes:
        return self._read(*_SIZE.unpack(self._read(_SIZE.size)))

    def close(self) -> None:
        # Closing the reader would take a lock that a thread may have held at a fork.
        os.close(self._socket.detach())


def _is_own_user(connected: socket.socket) -> bool:
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


class Star:
    def __init__(self, rank: int, size: int, links: list[_Link]) -> None:
        self._rank, self._size, self._links = rank, size, links

    def all_gather(self, message: bytes) -> list[bytes]:
        if self._rank > 0:
            self._links[0].send(_framed(message))
            return [self._links[0].receive() for _ in range(self._size)]
        messages = [message, *(link.receive() for link in self._links)]
        frames = b"".join(map(_framed, messages))
        for link in self._links:
            link.send(frames)
        return messages

    def close(self) -> None:
        while self._links:
            self._links.pop().close()


def connect(
    rank: int, size: int, all_gather: Callable[[bytes], list[bytes]], patience: float
) -> Star | None:
    """Returns None on every rank if any cannot reach rank 0 this way. A collective."""
    own = socket.socket(socket.AF_UNIX)
    own.settimeout(patience)
    name = b"\0dtrain/ranks/" + os.urandom(16).hex().encode()
    if rank == 0:
        own.bind(name)
        own.listen(size)
    name = all_gather(name)[0]
    is_connected = rank == 0 or (own.connect_ex(name) == 0 and _is_own_user(own))
    if not all(all_gather(b"yes" if is_connected else b"")):
        own.close()
        return None
    if rank > 0:
        link = _Link(own, 0, patience)
        link.send(_framed(b"%d" % rank))
        return Star(rank, size, [link])
    links: list[_Link] = []
    with own:
        while len(links) < size - 1:
            accepted, _ = own.accept()
            if _is_own_user(accepted):
                links.append(_Link(accepted, -1, patience))
                links[-1].peer = int(links[-1].receive())
    return Star(rank, size, sorted(links, key=lambda link: link.peer))
