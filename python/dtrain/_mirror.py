"""A run's mirror in an object store, through fsspec; see docs/reference/run-directory.md.

The launcher's side process has this file too, so it imports nothing of the package.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import json
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
TRANSFERS = 4
_RECORD = re.compile(r"\d{8}-[0-9a-f]{8}(-\d{8})?\.json")

Fields = dict[str, Any]


class MirrorError(Exception):
    """Trying again would not help. The message says what would."""


class DamagedError(MirrorError):
    pass


def checksum_of(file: str | Path) -> int:
    checksum = 0
    with open(file, "rb") as opened:
        while block := opened.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


class Store:
    """Keys are relative to the URL. A failure to read is always an exception, and never nothing."""

    def __init__(self, url: str) -> None:
        try:
            import fsspec

            options = {"auto_mkdir": True} if url.startswith("file:") else {}
            self._fs, root = fsspec.core.url_to_fs(url, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            raise MirrorError(f"{error}; it needs fsspec, and s3fs, gcsfs or adlfs") from None
        self._root = root.rstrip("/")
        self._threads = concurrent.futures.ThreadPoolExecutor(TRANSFERS)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def start(self, method: str, *arguments: Any) -> concurrent.futures.Future[Any]:
        """A transfer to or from a remote store can be cancelled while it runs."""
        if not self._fs.async_impl:
            return self._threads.submit(getattr(self._fs, method), *arguments)
        call = getattr(self._fs, f"_{method}")(*arguments)
        return asyncio.run_coroutine_threadsafe(call, self._fs.loop)

    def start_upload(self, source: str | bytes, key: str) -> concurrent.futures.Future[Any]:
        if isinstance(source, bytes):
            return self.start("pipe_file", self._path(key), source)
        return self.start("put_file", source, self._path(key))

    def write(self, key: str, fields: Fields) -> None:
        self._fs.pipe_file(self._path(key), json.dumps(fields).encode())

    def read(self, key: str) -> Fields | None:
        """None if it is gone, or was cut off as it was written, as a file may be."""
        try:
            return dict(json.loads(self._fs.cat_file(self._path(key))))
        except (FileNotFoundError, json.JSONDecodeError):
            return None

    def remove(self, key: str) -> None:
        try:
            self._fs.rm_file(self._path(key))
        except FileNotFoundError:
            return
        # A file system would keep the empty folders.
        for parent in [*PurePosixPath(key).parents][:-2] if "file" in self._fs.protocol else ():
            try:
                self._fs.rmdir(self._path(str(parent)))
            except OSError:
                return

    def records(self, folder: str) -> list[str]:
        """The keys of our own records there, the oldest first."""
        try:
            found = self._fs.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        names = (one.rpartition("/")[2] for one in found)
        return sorted(f"{folder}/{name}" for name in names if _RECORD.fullmatch(name))

    def read_index(self) -> Fields | None:
        """The latest whole one. None only if nothing has ever been committed."""
        keys = self.records("indexes")
        for key in reversed(keys):
            index = self.read(key)
            if index is not None and index.get("format_version") != FORMAT_VERSION:
                raise MirrorError("it is from a later dtrain; upgrade dtrain")
            if index is not None:
                return index
        if keys != self.records("indexes"):
            return self.read_index()
        if len(keys) > 1 or any(not key.endswith("-00000001.json") for key in keys):
            raise MirrorError(f"its {keys[-1]} is damaged")
        return None

    def download(self, files: Fields, place_of: Callable[[str], Path]) -> None:
        """Each file is whole or absent afterwards, and a manifest comes last."""

        def fetch(path: str) -> None:
            target = place_of(path)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_name(f"{target.name}.{secrets.token_hex(4)}.unfinished")
            further = draft.with_suffix(".part")
            try:
                draft.touch()
                for number, part in enumerate(files[path]):
                    self._fetch_part(part, further if number else draft)
                    if number:
                        with draft.open("ab") as whole, further.open("rb") as more:
                            shutil.copyfileobj(more, whole)
                os.replace(draft, target)
            finally:
                draft.unlink(missing_ok=True)
                further.unlink(missing_ok=True)

        with concurrent.futures.ThreadPoolExecutor(TRANSFERS) as threads:
            for is_last in (False, True):
                [*threads.map(fetch, [one for one in files if one.endswith(MANIFEST) == is_last])]

    def _fetch_part(self, part: Fields, target: Path) -> None:
        try:
            self._fs.get_file(self._path(part["key"]), str(target))
        except FileNotFoundError:
            raise DamagedError(f"{part['key']} is missing") from None
        if (target.stat().st_size, checksum_of(target)) != (part["bytes"], part["crc32"]):
            raise DamagedError(f"{part['key']} has been altered")


def place_below(roots: dict[str, Path], path: str) -> Path:
    """A path in an index begins with `run` or `work`, and must not lead out of that folder."""
    root, *rest = PurePosixPath(path).parts
    if root not in roots or ".." in rest:
        raise MirrorError(f"its index has the path {path!r}")
    return roots[root].joinpath(*rest)


def best_of(checkpoints: Iterable[Fields]) -> Fields | None:
    """As runtime/checkpoint/folder.cpp chooses it, among those of one folder."""
    scored = sorted((one for one in checkpoints if one["score"]), key=lambda one: -one["step"])
    alike = [one for one in scored if one["score"]["name"] == scored[0]["score"]["name"]]
    sign = -1 if alike and alike[0]["score"]["lower_is_better"] else 1
    return max(alike, key=lambda one: sign * one["score"]["value"], default=None)


def choose(index: Fields | None, wanted: str) -> Fields:
    """`wanted` is a step, `best`, or empty for what was saved last."""
    found = sorted(index["checkpoints"] if index else [], key=lambda one: one["time"])
    if not found:
        raise MirrorError("it holds no checkpoint")
    own = [one for one in found if one["folder"] == found[-1]["folder"]]
    if wanted == "best":
        chosen = best_of(own)
    elif not wanted:
        chosen = max(own, key=lambda one: one["step"])
    else:
        chosen = [None, *(one for one in found if wanted == str(one["step"]))][-1]
    if chosen is None:
        steps = ", ".join(str(one["step"]) for one in found)
        raise MirrorError(f"it has no checkpoint '{wanted}', only those of the steps {steps}")
    return chosen


def fetch_checkpoint(store: Store, checkpoint: Fields, folder: Path) -> Path:
    roots = {"run": folder, "work": folder / "outside"}
    store.download(checkpoint["files"], lambda path: place_below(roots, path))
    return place_below(roots, checkpoint["path"])
