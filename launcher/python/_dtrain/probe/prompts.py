"""Gets the keyboard for a rank that prompts. The agent counts the wait for an answer as no hang."""

from __future__ import annotations

import _socket
import os
import sys
from typing import Any

from _dtrain import channel, harmless

_remote_debuggers: list[channel.Channel] = []


def _ask(kind: str) -> channel.Channel:
    """The request lasts as long as its own connection, so it ends with a process that dies."""
    assert channel.current is not None
    request = channel.Channel(channel.current.address)
    request.send_plain("Prompt", kind=kind)
    return request


class Turn:
    """Waits until no other rank of the node is prompting, and lends this one standard input."""

    _is_taken = False

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._request: channel.Channel | None = None
        self._originals: dict[int, int] = {}

    def __enter__(self) -> None:
        if Turn._is_taken or channel.current is None:
            return
        with harmless:
            self._request = _ask(self._kind)
            self._request.socket.setblocking(True)
            try:
                self._await_keyboard(self._request.socket)
            except BaseException:
                self.__exit__()
                raise
            Turn._is_taken = True

    def _await_keyboard(self, agent: _socket.socket) -> None:
        said = b""
        while b'"keyboard"' not in said:
            more, extras, _, _ = agent.recvmsg(4096, _socket.CMSG_SPACE(4))
            if not more:
                raise EOFError
            said += more
            for _, _, number in extras:
                self._borrow(int.from_bytes(number, sys.byteorder))

    def _borrow(self, keyboard: int) -> None:
        # torch.distributed.breakpoint has opened standard input anew by now.
        for descriptor in {0, sys.stdin.fileno()}:
            if os.path.samestat(os.fstat(descriptor), os.stat(os.devnull)):
                self._originals[descriptor] = os.dup(descriptor)
                os.dup2(keyboard, descriptor)
        os.close(keyboard)

    def __exit__(self, *_: object) -> None:
        for descriptor, original in self._originals.items():
            os.dup2(original, descriptor)
            os.close(original)
        self._originals.clear()
        if self._request is not None:
            self._request.socket.close()
            self._request = None
            Turn._is_taken = False


def watch_pdb(pdb: Any) -> None:
    interact = pdb.Pdb.interaction

    def interaction(*arguments: object, **options: object) -> object:
        with Turn("debugger"):
            return interact(*arguments, **options)

    pdb.Pdb.interaction = interaction


def report_remote_debugger() -> None:
    """That of VS Code and PyCharm may stop the program at any time, and needs no keyboard."""
    _remote_debuggers.append(_ask("remote"))
