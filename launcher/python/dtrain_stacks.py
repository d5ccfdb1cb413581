"""Lets the launcher see this rank's stacks: on a crash, and when it asks with SIGURG."""

import contextlib
import faulthandler
import os
import signal


def install() -> None:
    # With sys.stderr missing or replaced there is nowhere to write, and the program must still run.
    with contextlib.suppress(Exception):
        faulthandler.enable()
    path = os.environ.pop("DTRAIN_STACKS_FILE", None)
    if path is None:
        return
    with contextlib.suppress(OSError):
        # The handler is in C, so it answers even while a collective holds the main thread.
        faulthandler.register(
            signal.SIGURG, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        )
