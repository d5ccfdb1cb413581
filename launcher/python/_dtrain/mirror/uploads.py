"""Sends a run's checkpoints to its mirror, and removes from there what is no longer needed."""

from __future__ import annotations

import concurrent.futures
import contextlib
import hashlib
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _dtrain.mirror.carriers import Carriers
from _dtrain.mirror.owner import Owner
from _dtrain.mirror.run import Run
from _dtrain.mirror.store import MANIFEST, TRANSFERS, Fields, Store, best_of

LATEST_KEPT = 2
# A file that only grows, as the metrics do, is sent in such parts, and each only once.
PART_BYTES = 4 << 20


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def _identity_of(checkpoint: Fields) -> str:
    return f"{_digest(checkpoint['manifest'])}{checkpoint['path']}"


def _parts_of(index: Fields) -> list[Fields]:
    groups = (index["files"], *(one["files"] for one in index["checkpoints"]))
    return [part for files in groups for parts in files.values() for part in parts]


def _to_keep(checkpoints: list[Fields]) -> list[Fields]:
    """The latest of each folder, its best, and those that are kept for good."""
    kept = []
    for folder in dict.fromkeys(one["folder"] for one in checkpoints):
        own = sorted(
            (one for one in checkpoints if one["folder"] == folder), key=lambda one: one["step"]
        )
        best = best_of(own)
        kept += [one for one in own if one["is_kept"] or one is best or one in own[-LATEST_KEPT:]]
    return kept


class Superseded(Exception):
    """The job has ended with a later checkpoint, which is to go first."""


class Uploads:
    def __init__(
        self, store: Store, owner: Owner, run: Run, carriers: Carriers, index: Fields
    ) -> None:
        self._carriers = carriers
        self._store, self._owner, self._run, self.index = store, owner, run, index
        self._serial = self._commits = 0
        self._sent = {part["id"]: part for part in _parts_of(index)}
        # Each upload first lists its keys, so only what dtrain has written is ever removed.
        self._lists = {
            key: (store.read(key) or {}).get("keys", []) for key in store.records("uploads")
        }
        self._indexes = store.records("indexes")
        self._stamps: dict[Path, object] = {}
        # What the mirror has no use for, beside later or better ones, must not go again and again.
        self._done: set[tuple[str, bool]] = set()

    def next_due(self) -> Fields | None:
        """The latest that the mirror lacks. Older ones are skipped, unless they are to stay."""
        have = {one["id"]: one for one in self.index["checkpoints"]}
        local = self._run.checkpoints()
        for one in local:
            own = [other for other in local if other["folder"] == one["folder"]]
            there = have.get(_identity_of(one))
            if there is not None and one["is_kept"] <= there["is_kept"]:
                continue
            if (_identity_of(one), one["is_kept"]) in self._done:
                continue
            if one["is_kept"] or one is own[0] or one is best_of(own):
                return one
        return None

    def send(self, checkpoint: Fields | None, is_superseded: Callable[[], bool]) -> None:
        """Without a checkpoint it sends only the other files that have changed."""
        self._serial += 1
        name, due = f"{self._owner.name}-{self._serial:08}", dict[str, Any]()
        checkpoints = self.index["checkpoints"]
        with contextlib.ExitStack() as opened:
            if checkpoint is not None:
                entry = self._plan(checkpoint, name, due, opened)
                checkpoints = [*(one for one in checkpoints if one["path"] != entry["path"]), entry]
            files, stamps = self._plan_companions(name, due)
            index = {**self.index, "checkpoints": _to_keep(checkpoints), "files": files}
            if index == self.index:
                return self._note_done(checkpoint)
            keys = self._lists[f"uploads/{name}.json"] = [part["key"] for part, _ in due.values()]
            self._store.write(f"uploads/{name}.json", {"keys": keys})
            for is_last in (False, True):
                chosen = [
                    one for one in due.values() if one[0]["key"].endswith(MANIFEST) == is_last
                ]
                self._transfer(chosen, is_superseded)
        self._commit(index)
        self._stamps = stamps
        return self._note_done(checkpoint)

    def _note_done(self, checkpoint: Fields | None) -> None:
        if checkpoint is not None:
            self._done.add((_identity_of(checkpoint), checkpoint["is_kept"]))

    def _part(self, due: Fields, identity: str, key: str, source: Any, **form: int) -> Fields:
        if identity not in self._sent:
            due.setdefault(identity, ({"id": identity, "key": f"files/{key}", **form}, source))
        part: Fields = self._sent.get(identity) or due[identity][0]
        return part

    def _plan(self, checkpoint: Fields, name: str, due: Fields, opened: Any) -> Fields:
        text = checkpoint["manifest"]
        identity, files = _identity_of(checkpoint), {}
        for path, listed in checkpoint["listed"].items():
            # An open file outlives its pruning.
            descriptor = opened.enter_context(self._run.place_of(path).open("rb")).fileno()
            form = {"bytes": listed["bytes"], "crc32": int(listed["crc32"], 16)}
            own = f"{Path(path).name} {listed['crc32']} {'' if '.frozen-' in path else identity}"
            source = f"/proc/{os.getpid()}/fd/{descriptor}"
            files[path] = [self._part(due, own, f"{name}/{path}", source, **form)]
        path, form = (
            f"{checkpoint['path']}/{MANIFEST}",
            {"bytes": len(text), "crc32": zlib.crc32(text)},
        )
        files[path] = [self._part(due, identity, f"{name}/{path}", text, **form)]
        entry = {
            key: value for key, value in checkpoint.items() if key not in ("manifest", "listed")
        }
        return {**entry, "id": identity, "files": files}

    def _plan_companions(self, name: str, due: Fields) -> tuple[Fields, dict[Path, object]]:
        files, stamps = dict(self.index["files"]), dict[Path, object]()
        for file in self._run.companions():
            path, status = self._run.name_of(file), file.stat()
            stamps[file] = status.st_mtime_ns, status.st_size
            if self._stamps.get(file) == stamps[file]:
                continue
            files[path] = []
            with file.open("rb") as opened:
                while block := opened.read(PART_BYTES):
                    form = {"bytes": len(block), "crc32": zlib.crc32(block)}
                    key = f"{name}/{path}.{len(files[path])}"
                    files[path].append(self._part(due, _digest(block), key, block, **form))
        return files, stamps

    def _transfer(self, due: list[tuple[Fields, Any]], is_superseded: Callable[[], bool]) -> None:
        asked = {self._carriers.ask(part): (part, source) for part, source in due}
        own: list[tuple[Fields, Any]] = []
        running: dict[concurrent.futures.Future[Any], Fields] = {}
        try:
            while asked or own or running:
                while own and len(running) < TRANSFERS:
                    part, source = own.pop()
                    running[self._store.start_upload(source, part["key"])] = part
                done, _ = concurrent.futures.wait(
                    [*asked, *running], 0.2, concurrent.futures.FIRST_COMPLETED
                )
                for transfer in done:
                    has_arrived = transfer.result() or transfer in running
                    part, source = asked.pop(transfer, None) or (running.pop(transfer), None)
                    if has_arrived:
                        self._sent[part["id"]] = part
                    else:
                        own.append((part, source))
                if is_superseded():
                    raise Superseded
        finally:
            for transfer in [*asked, *running]:
                transfer.cancel()

    def _commit(self, index: Fields) -> None:
        key = f"indexes/{self._owner.name}-{self._commits + 1:08}.json"
        self._owner.confirm()
        self._store.write(key, index)
        self._commits += 1
        self._indexes.append(key)
        # A later owner that has come after this look reads this index, or a later one.
        self._owner.confirm()
        self.index = index

    def sweep(self) -> None:
        if not self._commits:
            return
        self._sent = {part["id"]: part for part in _parts_of(self.index)}
        live = {part["key"] for part in self._sent.values()}
        while len(self._indexes) > 1:
            self._store.remove(self._indexes[0])
            del self._indexes[0]
        for record, keys in [*self._lists.items()]:
            for key in [one for one in keys if one not in live]:
                if key.startswith(f"files/{Path(record).stem}/") and "/../" not in key:
                    self._store.remove(key)
                keys.remove(key)
            if not keys:
                self._store.remove(record)
                del self._lists[record]
