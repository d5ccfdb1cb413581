"""A script that fails in some popular style. Usage: RANK:KIND:PRINTING:CLEAN_UP,... by attempt."""

import atexit
import ctypes
import datetime
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger
from torch.distributed.elastic.multiprocessing.errors import record

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
culprit, kind, printing, clean_up = [*sys.argv[1].split(","), "-1:::"][attempt].split(":")
is_culprit = os.environ["RANK"] == culprit


class Broken(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        if kind == "loader_dies":
            os.kill(os.getpid(), signal.SIGKILL)
        raise OSError("the real bug")


def strike():
    if kind == "value":
        raise ValueError("the real bug")
    if kind == "network":
        raise ConnectionResetError(104, "Connection reset by peer")
    if kind == "chained":
        try:
            {}["the real bug"]
        except KeyError as error:
            raise RuntimeError("the step failed") from error
    if kind in ("in_loader", "loader_dies"):
        list(torch.utils.data.DataLoader(Broken(), num_workers=1))
    if kind == "exit":
        sys.exit("val.csv is missing")
    if kind == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    if kind == "segv":
        ctypes.string_at(0)
    if kind == "abort":
        ctypes.CDLL("libstdc++.so.6")._ZSt21__throw_runtime_errorPKc(b"the real bug")
    if kind == "absent":
        time.sleep(1000)
    if kind == "other_op":
        dist.broadcast(torch.ones(10), 0)
    if kind == "other_size":
        dist.all_reduce(torch.ones(1000))


def await_standbys():
    events = Path(os.environ["DTRAIN_RUN_DIR"], "events.jsonl")
    while events.read_text().count(f'"standby_ready","attempt":{attempt},') < 3:
        time.sleep(0.02)


def train():
    dist.init_process_group("gloo")
    if os.environ.get("AWAIT_STANDBYS") and culprit != "-1":
        await_standbys()
    dist.barrier()
    try:
        raise MemoryError("batch 512 does not fit")
    except MemoryError:
        logging.exception("going on with a smaller batch")
    dist.barrier()
    if kind in ("absent", "other_op") or clean_up == "barrier":
        dist.set_timeout(datetime.timedelta(seconds=3))
    try:
        for step in range(4):
            if is_culprit and step == 2:
                strike()
            dist.all_reduce(torch.ones(10))
    finally:
        if clean_up == "barrier" and is_culprit and kind in ("value", "network", "chained"):
            dist.barrier()
        if clean_up == "destroy":
            dist.destroy_process_group()
            time.sleep(0.5 if is_culprit else 0)


def fail_after_the_main_thread():
    threading.main_thread().join()
    raise BrokenPipeError("the tracker's pipe has closed")


def log_and_return_status(main):
    try:
        main()
    except Exception:
        logging.exception("training failed")
        if printing == "os_exit":
            os._exit(1)
        if printing == "raise_exit":
            raise SystemExit(1) from None
        if printing == "stdout":
            sys.exit(1)
        return 1


logging.basicConfig(stream=sys.stdout if printing in ("stdout", "deferred") else sys.stderr)
if is_culprit and clean_up == "thread":
    threading.Thread(target=time.sleep, args=(1000,)).start()
if is_culprit and clean_up == "atexit":
    atexit.register(time.sleep, 1000)
if printing == "thread":
    threading.Thread(target=fail_after_the_main_thread).start()
if printing == "hook":
    sys.excepthook = lambda *_: print("something went wrong")

main = record(train) if os.environ.get("RECORD") else train
if printing == "loguru":
    logger.catch(onerror=lambda _: sys.exit(1))(main)()
elif printing in ("stdout", "os_exit", "raise_exit", "deferred"):
    sys.exit(log_and_return_status(main))
else:
    main()
