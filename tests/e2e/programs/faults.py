"""What the programs for other runtimes share: a fault in rank 1's first attempt, and output."""

import json
import os
import signal
import time


def strike(rank):
    if rank != 1 or os.environ.get("TORCHELASTIC_RESTART_COUNT") != "0":
        return
    fault = os.environ.get("FAULT")
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "raise":
        raise ValueError("a bad batch")
    if fault == "leave":
        raise SystemExit
    if fault == "hang":
        time.sleep(1000)


def report(**result):
    os.write(1, json.dumps(result).encode() + b"\n")
