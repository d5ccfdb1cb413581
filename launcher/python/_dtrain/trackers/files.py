"""The notes in a run's tracking/ folder. docs/reference/run-directory.md describes them."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from typing import Any

VERSION = 1
LONGEST_LOCK_WAIT = 30


class Note:
    def __init__(self, run_dir: str, name: str) -> None:
        self.path = os.path.join(run_dir, "tracking", name + ".json")

    def read(self) -> dict[str, Any]:
        try:
            with open(self.path, encoding="utf-8") as file:
                fields: dict[str, Any] = json.load(file)
        except FileNotFoundError:
            return {}
        except ValueError:
            raise ValueError(f"{self.path} is damaged; remove it to send the run anew") from None
        if fields.pop("format_version") > VERSION:
            raise ValueError(f"{self.path} is from a later dtrain; upgrade dtrain")
        return fields

    def write(self, fields: dict[str, Any]) -> None:
        partial = f"{self.path}.{os.urandom(4).hex()}"
        with open(partial, "w", encoding="utf-8") as file:
            json.dump({"format_version": VERSION, **fields}, file)
        os.replace(partial, self.path)


class Place(Note):
    """Where the job's one run is in the tracker. The first to open it decides, the script or we."""

    def __init__(self, run_dir: str, tracker: str) -> None:
        super().__init__(run_dir, tracker + "-run")

    @contextlib.contextmanager
    def opening(self) -> Iterator[dict[str, Any]]:
        """Gives the note to one process at a time, unless its holder seems to hang."""
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        with open(self.path.removesuffix("json") + "lock", "w") as lock:
            for _ in range(10 * LONGEST_LOCK_WAIT):
                try:
                    # Unlike flock's, this lock does not pass to the processes that an SDK forks.
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except (BlockingIOError, PermissionError):
                    time.sleep(0.1)
                    continue
                except OSError:
                    pass  # The file system has no locks.
                break
            yield self.read()
