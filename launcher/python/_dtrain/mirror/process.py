"""Moves a mirror's files, and talks to launcher/mirror/ in lines of JSON on its standard input.

`serve URL RUN MODE` keeps a job's mirror, `carry URL RUN` helps with that on another node, and
`fetch URL FOLDER WANTED` reads from a mirror.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import sys
import threading
import time
from pathlib import Path

from _dtrain.mirror import store as stores
from _dtrain.mirror.carriers import Carriers, carry, tell
from _dtrain.mirror.owner import SECONDS_BETWEEN_BEATS, Owner
from _dtrain.mirror.run import RESULTS, Run
from _dtrain.mirror.store import DamagedError, Fields, MirrorError, Store
from _dtrain.mirror.uploads import Superseded, Uploads

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_TO_TRY_AT_THE_END = 20
LONGEST_BACKOFF = 30


def _describe(error: BaseException) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, MirrorError) else f"{type(error).__name__}: {text}"


def _fail(error: BaseException) -> None:
    tell("Failed", text=_describe(error))
    os._exit(1)


class Mirror:
    def __init__(self, url: str, folder: str, mode: str) -> None:
        """`mode` is `begin`, `resume`, or `go_on` for a job whose ranks have their state."""
        self._url, self._run, self._store = url, Run(folder), Store(url)
        self._check(self._store.read_index(), mode)
        self._owner = Owner(self._store)
        threading.Thread(target=self._keep_beating, daemon=True).start()
        found = self._store.read_index()
        self._check(found, mode)
        name = self._run.read_state().get("run") or secrets.token_hex(8)
        empty: Fields = {
            "format_version": stores.FORMAT_VERSION,
            "run": name,
            "checkpoints": [],
            "files": {},
        }
        index = found or empty
        self.restored = self._restore(index) if mode == "resume" else {}
        self._carriers = Carriers()
        self._uploads = Uploads(self._store, self._owner, self._run, self._carriers, index)
        self._run.write_state(url, index)
        self._has_ended = threading.Event()
        self._saved: dict[str, int] = {}

    def _check(self, index: Fields | None, mode: str) -> None:
        if index is None or not index["checkpoints"] or mode == "go_on":
            return
        if mode == "begin":
            raise MirrorError("it holds a run; add --resume to go on with that, or name another")
        if self._run.checkpoints() and not self._run.is_that_of(index):
            raise MirrorError(
                f"it holds another run than '{self._run.root}' does; name an empty --run-dir to "
                "go on with the mirror's, or another mirror to go on with this one"
            )

    def _restore(self, index: Fields) -> dict[str, int]:
        """Returns the step that it has fetched for each folder."""
        self._run.write_state(self._url, index)
        local, restored = self._run.checkpoints(), {}
        due = []
        for folder in dict.fromkeys(one["folder"] for one in index["checkpoints"]):
            own = [one for one in index["checkpoints"] if one["folder"] == folder]
            have = max((one["step"] for one in local if one["folder"] == folder), default=-1)
            own.sort(key=lambda one: -one["step"])
            due += [own] if own[0]["step"] > have else []
        if due:
            # These come first, so that no checkpoint is ever here without its metrics.
            self._store.download(index["files"], self._place_of_companion)
        for own in due:
            latest = self._download_first_whole(own, index)
            restored[os.path.relpath(self._run.place_of(latest["folder"]), self._run.root)] = (
                latest["step"]
            )
            best = stores.best_of(one for one in own if one["step"] <= latest["step"])
            if best is not None and best is not latest:
                with contextlib.suppress(DamagedError):
                    self._run.download(self._store, best)
        return restored

    def _place_of_companion(self, name: str) -> Path:
        place = self._run.place_of(name)
        if place.name != "metrics.jsonl" or not place.exists():
            return place
        with place.open("rb") as file:
            is_ours = b'{"time":'.startswith(file.read(8))
        return place if is_ours else place.with_name("metrics.dtrain.jsonl")

    def _download_first_whole(self, own: list[Fields], index: Fields) -> Fields:
        for checkpoint in own:
            try:
                self._run.download(self._store, checkpoint)
            except DamagedError as error:
                tell(
                    "Note",
                    text=f"warning: step {checkpoint['step']} in the mirror is damaged: {error}",
                )
                index["checkpoints"].remove(checkpoint)
                continue
            tell("Note", text=f"fetched step {checkpoint['step']} from the mirror")
            return checkpoint
        raise MirrorError("none of its checkpoints is whole")

    def _keep_beating(self) -> None:
        while True:
            time.sleep(SECONDS_BETWEEN_BEATS)
            try:
                self._owner.beat()
            except MirrorError as error:
                _fail(error)
            except Exception:  # The uploads say what is wrong.
                continue

    def _listen(self) -> None:
        for message in map(json.loads, sys.stdin):
            if "key" in message:
                self._carriers.on_answer(message)
            else:
                self._saved = message["saved"]
                self._has_ended.set()
        os._exit(1)

    def _is_superseded(self, checkpoint: Fields) -> bool:
        return self._has_ended.is_set() and self._uploads.next_due() != checkpoint

    def _send_what_is_due(self, is_last: bool) -> None:
        while checkpoint := self._uploads.next_due():
            try:
                self._uploads.send(checkpoint, functools.partial(self._is_superseded, checkpoint))
            except Superseded:
                continue
            except FileNotFoundError:
                if checkpoint in self._run.checkpoints():
                    raise
                continue
            self._run.write_state(self._url, self._uploads.index)
            if self._has_ended.is_set():
                tell("Arrived", step=checkpoint["step"])
            else:
                self._uploads.sweep()
        if is_last and self._uploads.index["checkpoints"]:
            self._uploads.send(None, bool)
            self._uploads.sweep()

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        backoff, is_failing, give_up_at = SECONDS_BETWEEN_LOOKS, False, None
        while True:
            is_last = self._has_ended.wait(backoff)
            try:
                self._send_what_is_due(is_last)
            except MirrorError:
                raise
            except Exception as error:
                if not is_failing:
                    tell("Trouble", text=_describe(error))
                is_failing, backoff = True, min(2 * backoff, LONGEST_BACKOFF)
                self._run.write_state(self._url, self._uploads.index, is_failing=True)
                if is_last:
                    give_up_at = give_up_at or time.monotonic() + SECONDS_TO_TRY_AT_THE_END
                    if time.monotonic() > give_up_at and self._uploads.next_due():
                        raise
                    if time.monotonic() > give_up_at:
                        break
                    time.sleep(1)
                continue
            backoff, is_failing = SECONDS_BETWEEN_LOOKS, False
            if is_last:
                break
        self._conclude()

    def _conclude(self) -> None:
        have = self._uploads.index["checkpoints"]
        for folder, step in self._saved.items():
            name = self._run.name_of(self._run.root / folder)
            if not any(one["folder"] == name and one["step"] >= step for one in have):
                raise MirrorError(
                    f"step {step} was saved on another machine, whose disk this one cannot see"
                )
        if not have:
            tell(
                "Note", text="the mirror has nothing of this job, since dtrain saved no checkpoint"
            )
        with contextlib.suppress(Exception):
            self._owner.beat(is_released=True)


def _fetch(url: str, folder: str, wanted: str) -> None:
    """Makes `folder` look like the run, with only the wanted checkpoint, or none for `list`."""
    store, run = Store(url), Run(folder)
    index = store.read_index()
    if index is None:
        raise MirrorError("it holds no run")
    run.write_state(url, index)
    if wanted == "list":
        return tell("Fetched", path="")
    checkpoint = stores.fetch_checkpoint(store, stores.choose(index, wanted), run.root)
    files = index["files"].items()
    small = {
        name: one for name, one in files if name.startswith("run/") and not name.endswith(RESULTS)
    }
    store.download(small, run.place_of)
    return tell("Fetched", path=str(checkpoint))


def main() -> None:
    command, url, folder, *choice = sys.argv[1:]
    try:
        if command == "fetch":
            _fetch(url, folder, *choice)
        elif command == "carry":
            carry(url, folder)
        else:
            mirror = Mirror(url, folder, *choice)
            tell("Ready", restored=mirror.restored)
            os.nice(10)
            mirror.serve()
            tell("Done")
    except Exception as error:
        _fail(error)
    # A transfer that was given up may still hold a thread.
    os._exit(0)
