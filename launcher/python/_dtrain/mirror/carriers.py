"""Has each node upload its own ranks' files. The owner uploads whatever a node does not."""

from __future__ import annotations

import concurrent.futures
import json
import os
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

from _dtrain.mirror.run import Run
from _dtrain.mirror.store import TRANSFERS, Fields, Store, checksum_of

_telling = threading.Lock()


def tell(kind: str, **fields: Any) -> None:
    with _telling:
        os.write(0, json.dumps({"type": kind, **fields}).encode() + b"\n")


class Carriers:
    """The owner's side. The launcher knows which node has which rank, and notices its loss."""

    def __init__(self) -> None:
        self._asked: dict[str, concurrent.futures.Future[bool]] = {}

    def ask(self, part: Fields) -> concurrent.futures.Future[bool]:
        """The result says whether the part has arrived."""
        answer: concurrent.futures.Future[bool] = concurrent.futures.Future()
        named = re.fullmatch(r"rank-(\d+)\..*", PurePosixPath(part["key"]).name)
        if named is None:
            answer.set_result(False)
            return answer

        def order(file: str) -> None:
            tell("Carry", rank=int(named[1]), order={"key": part["key"], "file": file})

        answer.add_done_callback(lambda _: order("") if answer.cancelled() else None)
        self._asked[part["key"]] = answer
        order(json.dumps(part))
        return answer

    def on_answer(self, message: Fields) -> None:
        answer = self._asked.pop(message["key"], None)
        if answer is not None and answer.set_running_or_notify_cancel():
            answer.set_result(message["has_arrived"])


def _upload(store: Store, run: Run, part: Fields, is_wanted: Callable[[], bool]) -> bool:
    _, upload, name = part["key"].split("/", 2)
    # A file:// URL may lead to another folder on each machine.
    if not is_wanted() or store.read(f"uploads/{upload}.json") is None:
        return False
    shared = run.place_of(name)
    kept = run.root / ".dtrain-outbox" / shared.parent.name / shared.name
    # An open file outlives its pruning.
    with (kept if kept.exists() else shared).open("rb") as file:
        source = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        if (source.stat().st_size, checksum_of(source)) != (part["bytes"], part["crc32"]):
            return False
        transfer = store.start_upload(str(source), part["key"])
        while not concurrent.futures.wait([transfer], 0.2).done:
            if not is_wanted() and transfer.cancel():
                return False
        return transfer.exception() is None


def carry(url: str, folder: str) -> None:
    """A node's side. It ends with its launcher."""
    store, run, wanted = Store(url), Run(folder), set[str]()
    threads = concurrent.futures.ThreadPoolExecutor(TRANSFERS)
    os.nice(10)

    def serve(key: str, file: str) -> None:
        try:
            has_arrived = _upload(store, run, json.loads(file), lambda: key in wanted)
        except Exception:  # The owner tries it next, and says what is wrong with the store.
            has_arrived = False
        wanted.discard(key)
        tell("FileCarried", key=key, has_arrived=has_arrived)

    for order in map(json.loads, sys.stdin):
        if order["file"]:
            wanted.add(order["key"])
            threads.submit(serve, **order)
        else:
            wanted.discard(order["key"])
