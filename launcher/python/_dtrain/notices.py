"""What the probe tells the user. The supervisor says it once for each subject, for all ranks."""

from __future__ import annotations

import threading

from _dtrain import TYPE_CHECKING, channel, harmless

if TYPE_CHECKING:
    from collections.abc import Callable

parts_off: dict[str, str] = {}  # `dtrain doctor` lists these.
_waiting: dict[str, tuple[threading.Timer, Callable[[], str]]] = {}


def say(subject: str, text: str) -> None:
    if channel.current is not None and text:
        channel.current.send("RankNotice", subject=subject, text=text)


def say_later(subject: str, seconds: float, describe: Callable[[], str]) -> None:
    """For what is only a mistake if it lasts. It is said sooner if the program fails."""
    withdraw(subject)
    timer = threading.Timer(seconds, _say_now, [subject])
    timer.daemon = True
    _waiting[subject] = timer, describe
    timer.start()


def _say_now(subject: str) -> None:
    with harmless:
        say(subject, _waiting.pop(subject)[1]())


def withdraw(subject: str) -> None:
    if (waiting := _waiting.pop(subject, None)) is not None:
        waiting[0].cancel()


def say_all_now() -> None:
    for subject in [*_waiting]:
        _say_now(subject)


def say_what_is_off() -> None:
    """A standby has no channel until its turn."""
    for name, text in parts_off.items():
        say(name, text)


class Part:
    """Switches a part of the probe off if it fails, says so, and lets the program go on."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.is_on = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.is_on = False
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        parts_off[self._name] = f"the part of the probe that {self._name} is off ({why})"
        with harmless:
            say(self._name, parts_off[self._name])
        return True
