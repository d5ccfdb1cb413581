"""Sends a run to a tracker, in a process of its own. launcher/track/sender.cpp is the other end.

That process knows the run and its secrets, limits every wait, and starts another of these after a
failure. So this one does each thing once, in order, and ends at the first error.
"""

from __future__ import annotations

import importlib
import json
import os
import socket
import sys
import time
from typing import Any, Protocol

from _dtrain.trackers.files import LONGEST_LOCK_WAIT, Note, Place
from _dtrain.trackers.metrics import Metrics, Point, beyond

POINTS_AT_ONCE = 1000
SECONDS_TO_IMPORT = 120
SLOWEST_BYTES_PER_SECOND = 1 << 20
NO_WEIGHTS = (
    "no weights were sent, since the run directory on this machine has no model.safetensors, "
    "model.pt or checkpoint"
)


class Writer(Protocol):
    """The job's run in one tracker."""

    place: dict[str, Any]  # What the next to open the run must know.
    address: str  # For the user.

    def last_steps(self, noted: dict[str, int]) -> dict[str, int]: ...
    def name_for(self, metric: str) -> str: ...
    def describe(self, parameters: dict[str, str], summary: dict[str, Any]) -> None: ...
    def log(self, points: list[Point]) -> None: ...
    def upload(self, files: dict[str, str]) -> None: ...
    def finish(self, status: str, ended: float) -> None: ...
    def leave(self) -> None: ...


class Parent:
    def __init__(self) -> None:
        os.set_inheritable(3, False)
        self._lines = socket.socket(fileno=3).makefile("rw", encoding="utf-8")

    def ask(self, kind: str, **fields: object) -> Any:
        print(json.dumps({"type": kind, **fields}), file=self._lines, flush=True)
        return json.loads(self._lines.readline() or os._exit(0))


class Sending:
    def __init__(self, parent: Parent, tracker: str, run_dir: str) -> None:
        self._parent, self._tracker, self._run_dir = parent, tracker, run_dir
        self._adapter = importlib.import_module(f"_dtrain.trackers.{tracker}")
        self._place = Place(run_dir, tracker)
        self._note = Note(run_dir, tracker + "-sent")
        self._sent = self._note.read()
        self._metrics = Metrics(run_dir)
        self._run: dict[str, Any] = parent.ask("Describe")
        self._names: dict[str, str] = {}

    def _is_running(self) -> bool:
        return bool(self._run["summary"]["status"] == "running")

    def _look_again(self) -> None:
        time.sleep(0.5)
        self._run = self._parent.ask("Describe")

    def _is_held_by_script(self, place: dict[str, Any]) -> bool:
        return "opened_by" in place and not self._adapter.SHARES_RUN

    def _must_wait(self, place: dict[str, Any]) -> bool:
        """Where a run takes one writer at a time, ours waits for the job's end."""
        return self._is_running() and self._is_held_by_script(place)

    def _open(self) -> Writer | None:
        # A script that uses the tracker opens it before its first step, and should choose where.
        while (
            self._is_running()
            and self._run["is_script"]
            and not any(Metrics(self._run_dir).batches())
        ):
            self._look_again()
        with open(os.path.join(self._run_dir, "run.id"), encoding="utf-8") as file:
            job = file.read().strip()
        self._parent.ask("Wait", busy=LONGEST_LOCK_WAIT)
        with self._place.opening() as place:
            if self._must_wait(place):
                return None
            self._parent.ask("Wait")
            writer: Writer = self._adapter.Writer(job, self._run, place)
            self._place.write({**place, **writer.place})
        if self._sent.get("place") != writer.place:
            self._sent = {"place": writer.place, "steps": {}, "files": {}}
            # Our curves come after the script's, and must not run into those of the same names.
            self._sent["prefix"] = "dtrain/" if self._is_held_by_script(place) else ""
        self._sent["steps"] = writer.last_steps(self._sent["steps"])
        return writer

    def _renamed(self, writer: Writer, point: Point) -> Point:
        if point.name not in self._names:
            name = self._names[point.name] = writer.name_for(point.name)
            if name != point.name:
                self._parent.ask("Tell", text=f"{self._tracker} has '{point.name}' as '{name}'")
        return point._replace(name=self._sent["prefix"] + self._names[point.name])

    def _send_metrics(self, writer: Writer) -> None:
        for batch in self._metrics.batches():
            points = beyond(
                dict(self._sent["steps"]), [self._renamed(writer, one) for one in batch]
            )
            for first in range(0, len(points), POINTS_AT_ONCE):
                writer.log(beyond(self._sent["steps"], points[first : first + POINTS_AT_ONCE]))
                self._note.write(self._sent)
                self._parent.ask("Wait")
            self._parent.ask("Wait")

    def _finish(self, writer: Writer) -> None:
        status = self._run["summary"]["status"]
        # The answer is None unless the user has asked for weights.
        files = (
            self._parent.ask("ListFiles", sent=self._sent["files"])
            if status == "succeeded"
            else None
        )
        if files == [] and not self._sent["files"]:
            self._parent.ask("Tell", text=NO_WEIGHTS)
        files = files or []
        size = sum(os.path.getsize(file["path"]) for file in files)
        self._parent.ask("Wait", busy=20 + size / SLOWEST_BYTES_PER_SECOND)
        if files:
            writer.upload({file["name"]: file["path"] for file in files})
        writer.finish(status, self._run["ended"])
        self._sent["files"].update({file["name"]: file["stamp"] for file in files})
        self._note.write(self._sent)

    def send(self) -> bool:
        """Returns False if it has left the run to the script."""
        writer = self._open()
        if writer is None:
            return False
        self._parent.ask("Tell", text=f"{self._tracker} has the run {writer.address}")
        described = None
        while not self._must_wait(self._place.read()):
            if described != self._run:
                writer.describe(self._run["parameters"], self._run["summary"])
                described = self._run
            self._send_metrics(writer)
            if not self._is_running():
                self._finish(writer)
                return True
            self._look_again()
        writer.leave()
        return False


def main() -> None:
    tracker, run_dir = sys.argv[1:]
    parent = Parent()
    try:
        parent.ask("Wait", busy=SECONDS_TO_IMPORT)
        try:
            importlib.import_module(tracker)
        except ImportError as error:
            advice = f"install {tracker} there, or name another Python in DTRAIN_TRACK_PYTHON"
            parent.ask("Finished", problem=f"{sys.executable} cannot import it ({error}); {advice}")
        parent.ask("Finished", is_left_to_script=not Sending(parent, tracker, run_dir).send())
    except Exception as error:
        parent.ask("Finished", problem=" ".join(f"{type(error).__name__}: {error}".split())[:400])
