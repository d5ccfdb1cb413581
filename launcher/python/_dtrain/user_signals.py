"""SLURM sends SIGUSR1 and SIGUSR2 to every process of a job. Each rank is to get them just once."""

from __future__ import annotations

import time

from _dtrain import TYPE_CHECKING

if TYPE_CHECKING:
    from typing import Any

# The interpreter has loaded this already, and `signal` would bring `enum` with it.
_signal: Any = __import__("_signal")
BOTH = {_signal.SIGUSR1, _signal.SIGUSR2}
ECHO_SECONDS = 1


class Withheld:
    """Keeps both from a process that is not a rank yet, and forgets those that came meanwhile.

    They are blocked, since a package that is imported here may look at their handlers.
    """

    def __enter__(self) -> None:
        self._blocked = BOTH - _signal.pthread_sigmask(_signal.SIG_BLOCK, BOTH)

    def __exit__(self, *_: object) -> None:
        while _signal.sigtimedwait(self._blocked, 0):
            pass
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, self._blocked)


class _Once:
    """Calls a handler, unless that is running or was called a moment ago."""

    def __init__(self, handler: Any) -> None:
        self.handler = handler
        self._deaf_until = 0.0

    def __call__(self, *arguments: object) -> None:
        began = time.monotonic()
        if began < self._deaf_until:
            return
        self._deaf_until = float("inf")
        try:
            self.handler(*arguments)
        finally:
            self._deaf_until = began + ECHO_SECONDS


def drop_echoes() -> None:
    """The launcher passes on a signal that the rank has also had from SLURM itself.

    A handler that saves, as Lightning's does, would then call its collectives once on some ranks
    and twice on others. The program sees only its own handlers.
    """
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def own(handler: Any) -> Any:
        return handler.handler if isinstance(handler, _Once) else handler

    def set_once(number: int, handler: Any, /) -> Any:
        is_wrapped = number in BOTH and callable(handler)
        return own(set_handler(number, _Once(handler) if is_wrapped else handler))

    _signal.signal, _signal.getsignal = set_once, lambda number: own(get_handler(number))
