"""Puts what ends a program into words. It keeps no exception, since those hold tensors alive."""

from __future__ import annotations

import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from _dtrain import harmless, rank, slot

MOST_LINKS = 6
MOST_SAMPLES = 4096
MOST_CHARACTERS = 4000
JOINT = "\nDuring handling of the above exception, another exception occurred:\n\n"


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """From the latest exception back to the first, into the first member of a group."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not isinstance(error, (SystemExit, GeneratorExit)):
            yield error
        if type(error).__name__.endswith("ExceptionGroup"):
            error = getattr(error, "exceptions", [None])[0]
        else:
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _format_one(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "/_dtrain/" not in f.filename]
    text = "".join(traceback.format_exception_only(type(error), error))
    if len(text) > MOST_CHARACTERS:
        text = f"{text[: MOST_CHARACTERS // 2]} ...\n{text[-MOST_CHARACTERS // 2 :]}"
    stack = "".join(traceback.format_list(frames[:20] + frames[20:][-40:]))
    return f"Traceback (most recent call last):\n{stack}{text}"


def format_chain(error: BaseException | None) -> str:
    """As Python would print it, without colours. Empty if there is no error."""
    links = list(chain_of(error))[::-1]
    return JOINT.join(map(_format_one, links[:1] + links[1:][1 - MOST_LINKS :]))


def _add_incident(error: BaseException, fields: dict[str, Any]) -> None:
    if isinstance(error, ModuleNotFoundError):
        fields["advice"] = (
            f"the Python that ran is {sys.executable}; install the module there, activate the "
            "right environment, or name its Python in PYTHON_EXEC"
        )
    # The package's NonFiniteError knows better where it began.
    for known in (getattr(one, "dtrain_incident", None) for one in chain_of(error)):
        if known is not None:
            fields.update(known)
            return
    if step := sys.modules["_dtrain.probe.steps"].step_under_way():
        of_step = sys.modules["_dtrain.probe.batches"].seen.of_step()
        fields.update(step=step, samples=[index for one in of_step for index in one][:MOST_SAMPLES])
        # A loader's worker that was killed, or a disk or a network that failed, may work next time.
        is_own = not isinstance(error, OSError) and "DataLoader worker (pid" not in str(error)
        fields["is_repeatable"] = is_own and bool(slot.own()[slot.HAS_CHECKPOINTER])


def describe_hold(threads: list[threading.Thread]) -> str:
    """Empty if they have ended, or are what trains."""
    if not threads or time.monotonic_ns() - slot.own()[slot.LAST_SIGN_OF_LIFE] < 5e9:
        return ""
    stack = traceback.extract_stack(sys._current_frames()[threads[0].ident or 0])
    libraries = (sys.prefix, sys.base_prefix)
    place = [stack[-1], *(one for one in stack if not one.filename.startswith(libraries))][-1]
    return (
        f"the script of rank {rank.launch_variables['RANK']} has ended, but the thread "
        f"'{threads[0].name}' holds its process, at {place.filename}:{place.lineno}. If it is not "
        "meant to finish, stop it or give it daemon=True"
    )


def describe(code: object, error: BaseException | None) -> dict[str, Any]:
    """The fields of an `Ending`, for sys.exit(code) while `error` is being handled."""
    latest = next(chain_of(error), None)
    fields: dict[str, Any] = {
        "status": code & 255 if isinstance(code, int) else 1,
        "exit_message": "" if isinstance(code, int) else str(code)[:MOST_CHARACTERS],
        "incident": {},
    }
    if latest is not None and not isinstance(latest, KeyboardInterrupt):
        message = traceback.format_exception_only(type(latest), latest)[-1].strip()
        fields["error"] = {
            "message": message[:MOST_CHARACTERS],
            "stack": format_chain(error),
            "time": time.time(),
            "permanent": getattr(type(latest), "dtrain_is_permanent", None) is True,
        }
        with harmless:
            _add_incident(latest, fields["incident"])
    with harmless:
        frames = (f for link in chain_of(error) for f, _ in traceback.walk_tb(link.__traceback__))
        fields["collectives"] = sys.modules["_dtrain.probe.groups"].read_collectives(frames)
    return fields
