"""An ordinary DDP script with a fault built in. Usage: RANK:KIND:STEP,... (one for each attempt)"""

import ctypes
import datetime
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
culprit, kind, when = [*sys.argv[1].split(","), "-1:none:0"][attempt].split(":")
is_culprit = os.environ["RANK"] == culprit


def wait_for_data_that_never_comes():
    time.sleep(1000)


def strike():
    if kind in ("raise", "finally", "recorded", "barrier_in_finally"):
        raise ValueError(f"bad batch in attempt {attempt}")
    if kind == "own_network_error":
        raise ConnectionResetError(104, "Connection reset by peer")
    if kind == "exit":
        print("cannot go on", file=sys.stderr)
        sys.exit(3)
    if kind == "return":
        sys.exit(0)
    if kind == "segv":
        ctypes.string_at(0)
    if kind == "sleep":
        wait_for_data_that_never_comes()
    os.kill(os.getpid(), getattr(signal, kind))


def close_sockets():
    """As destroy_process_group() does once nothing else refers to the group."""
    for connection in psutil.Process().net_connections():
        if connection.status == psutil.CONN_ESTABLISHED:
            socket.fromfd(connection.fd, connection.family, connection.type).shutdown(
                socket.SHUT_RDWR
            )


def outlast_a_victim():
    events = Path(os.environ["DTRAIN_RUN_DIR"], "events.jsonl")
    while f'"worker_exited","attempt":{attempt},' not in events.read_text():
        time.sleep(0.01)


def main():
    timeout = float(os.environ.get("GROUP_TIMEOUT", "100"))
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    dist.barrier()
    dist.set_timeout(datetime.timedelta(seconds=timeout))
    try:
        for step in range(6):
            if is_culprit and step == int(when):
                strike()
            model(torch.ones(2, 8)).sum().backward()
            print("step", step)
    finally:
        if kind == "barrier_in_finally" and not is_culprit:
            dist.barrier()
        if kind in ("finally", "recorded") and is_culprit:
            close_sockets()
            outlast_a_victim()
    dist.barrier()


(record(main) if kind == "recorded" else main)()
