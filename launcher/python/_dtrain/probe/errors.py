"""Tells the agent what ends the program, as soon as that is certain and however it is printed.

A program may replace sys.excepthook, so that is not used. The interpreter keeps an uncaught
exception in sys.last_value, and calls threading._shutdown before it waits for anything.
"""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading

from _dtrain import TYPE_CHECKING, channel, harmless, notices, rank

if TYPE_CHECKING:
    from types import ModuleType

SECONDS_FOR_THREADS = 10


class StandIn:
    """Takes the place of a built-in function, and is shown, pickled and bound as that one is."""

    def __init__(self, module: ModuleType, name: str) -> None:
        self.original = self.__wrapped__ = getattr(module, name)
        self.__module__ = module.__name__
        self.__name__ = self.__qualname__ = name

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> str:
        return self.__name__


class _Exit(StandIn):
    """Before Python 3.12, sys.exit makes a SystemExit object only if some handler asks for one."""

    def __call__(self, *arguments: object) -> None:
        try:
            self.original(*arguments)
        except SystemExit:
            raise


class _ExitAtOnce(StandIn):
    def __call__(self, status: int) -> None:
        _report(status, sys.exc_info()[1])
        self.original(status)


def uncaught() -> BaseException | None:
    """Test runners and consoles set sys.last_value too, for errors that did not reach the top."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is not None and traceback.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)


def _report(code: object, error: BaseException | None) -> None:
    if channel.current is None or rank.has_failed:
        return
    with harmless:
        if code not in (None, 0):
            from _dtrain.probe import ending

            rank.has_failed = True
            notices.say_all_now()
            fields = ending.describe(code, error or uncaught())
            channel.current.send("Ending", **fields)
            # The program's handler may only set a flag, which nothing reads any more. One that has
            # obeyed a scheduler's signal is about to get the launcher's too, and keeps its handler.
            if fields["status"] < 128:
                signals = sys.modules["_signal"]
                signals.signal(signals.SIGTERM, signals.SIG_DFL)


def _report_exit() -> None:
    """This exit handler is the first to be registered, and so the last to run."""
    if rank.has_failed and channel.current is not None:
        with harmless:
            channel.current.send("Exiting")


def _watch_system_exit() -> None:
    """The interpreter has no hook for a SystemExit that ends it, but it does read its `code`."""
    (attributes,) = gc.get_referents(vars(SystemExit))
    field = attributes["code"]

    def read_code(leaving: SystemExit) -> object:
        code = field.__get__(leaving)
        if sys._getframe().f_back is None:
            _report(code, leaving.__context__)
        return code

    attributes["code"] = property(read_code, field.__set__, field.__delete__, field.__doc__)


def _holding_threads() -> list[threading.Thread]:
    main = threading.main_thread()
    return [one for one in threading.enumerate() if not one.daemon and one is not main]


def _watch_threads() -> None:
    from _dtrain.probe import ending

    notices.say_later(
        "thread", SECONDS_FOR_THREADS, lambda: ending.describe_hold(_holding_threads())
    )


def install() -> None:
    _watch_system_exit()
    atexit.register(_report_exit)
    if sys.version_info < (3, 12):
        sys.exit = _Exit(sys, "exit")
    os._exit = _ExitAtOnce(os, "_exit")  # type: ignore[assignment]
    wait_for_threads = threading._shutdown  # type: ignore[attr-defined]

    def shut_down() -> None:
        with harmless:
            if uncaught() is not None and not isinstance(uncaught(), KeyboardInterrupt):
                _report(1, None)
            if not rank.has_failed and _holding_threads():
                _watch_threads()
        wait_for_threads()

    threading._shutdown = shut_down  # type: ignore[attr-defined]
