"""What a run has on this machine's disk that a resume on an empty one needs."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from _dtrain.mirror.store import MANIFEST, Fields, MirrorError, Store, checksum_of, place_below

RESULTS = ("model.json", "model.safetensors", "config.json", "model.torchscript")


class Run:
    def __init__(self, folder: str) -> None:
        self.root = Path(os.path.normpath(folder))
        self._roots = {"run": self.root, "work": Path.cwd()}
        self._described: dict[Path, tuple[object, Fields]] = {}

    def name_of(self, path: Path) -> str:
        path = Path(os.path.normpath(path))
        for name, root in self._roots.items():
            if path.is_relative_to(root):
                return str(name / path.relative_to(root))
        raise MirrorError(
            f"the checkpoints in '{path}' are outside the run and the working directory; leave "
            "folder= out, or name a folder in one of those"
        )

    def place_of(self, name: str) -> Path:
        return place_below(self._roots, name)

    def _trainings(self) -> list[tuple[Path, Path]]:
        """The folder of each one's checkpoints, and that of its metrics."""
        found = [(one / "checkpoints", one) for one in (self.root, *self.root.glob("fold-*"))]
        with contextlib.suppress(FileNotFoundError):
            for line in (self.root / "trainings.jsonl").read_text().split("\n")[:-1]:
                fields = json.loads(line)
                found.append((self.root / fields["folder"], self.root / fields["metrics"]))
        return [*dict.fromkeys(found)]

    def checkpoints(self) -> list[Fields]:
        """The latest first. One that is pruned meanwhile is left out."""
        folders = {one / part for one, _ in self._trainings() for part in ("", "after-loop")}
        before, self._described = self._described, {}
        for folder in folders:
            name = self.name_of(folder)
            for path in folder.glob("step-*"):
                with contextlib.suppress(
                    FileNotFoundError, NotADirectoryError, ValueError, KeyError
                ):
                    status = (path / MANIFEST).stat()
                    stamp = status.st_mtime_ns, status.st_ino, (path / "kept").exists()
                    if (path / "damaged").exists():
                        continue
                    known = before.get(path, (None, {}))
                    is_same = known[0] == stamp
                    self._described[path] = (
                        known if is_same else (stamp, self._describe(name, path))
                    )
        return sorted((one for _, one in self._described.values()), key=lambda one: -one["step"])

    def _describe(self, folder: str, path: Path) -> Fields:
        text = (path / MANIFEST).read_bytes()
        manifest = json.loads(text)
        if "step_seconds" not in manifest:
            raise ValueError("it is not dtrain's")
        return {
            "folder": folder,
            "path": self.name_of(path),
            "step": manifest["step"],
            "time": (path / MANIFEST).stat().st_mtime,
            "score": manifest["score"],
            "is_kept": (path / "kept").exists(),
            "bytes": sum(one["bytes"] for one in manifest["files"].values()),
            "manifest": text,
            "listed": {self.name_of(path / name): one for name, one in manifest["files"].items()},
        }

    def companions(self) -> Iterator[Path]:
        """The recorded command is not among them, since it may hold credentials."""
        found = [self.root / name for name in ("trainings.jsonl", "fork.json", "folds.json")]
        for checkpoints, metrics in self._trainings():
            beside = metrics / "metrics.dtrain.jsonl"
            found += [checkpoints / ".dtrain-owner.json"]
            found += [beside if beside.exists() else metrics / "metrics.jsonl"]
            found += [metrics / name for name in RESULTS if (metrics / RESULTS[0]).exists()]
        return (one for one in dict.fromkeys(found) if one.is_file())

    def download(self, store: Store, checkpoint: Fields) -> None:
        """Its folders are marked as the runtime marks them, so that a later save sweeps them."""
        folders = {self.place_of(name).parent for name in checkpoint["files"]}
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"unfinished-{secrets.token_hex(8)}").touch()
        store.download(checkpoint["files"], self.place_of)
        own = self.place_of(checkpoint["path"])
        (own / "damaged").unlink(missing_ok=True)
        if checkpoint["is_kept"]:
            (own / "kept").touch()

    def read_state(self) -> Fields:
        try:
            return dict(json.loads((self.root / "mirror.json").read_text()))
        except (FileNotFoundError, ValueError):
            return {}

    def is_that_of(self, index: Fields) -> bool:
        """A fork has its first checkpoint before it has met its mirror."""
        if state := self.read_state():
            return bool(state.get("run") == index["run"])
        fork, parts = self.root / "fork.json", index["files"].get("run/fork.json")
        return bool(parts and fork.exists() and parts[0]["crc32"] == checksum_of(fork))

    def write_state(self, url: str, index: Fields, is_failing: bool = False) -> None:
        """For `dtrain status` and `dtrain checkpoints`."""
        fields = ("folder", "step", "time", "bytes", "score", "is_kept")
        listed = [{name: one[name] for name in fields} for one in index["checkpoints"]]
        state = {"format_version": 1, "url": url, "run": index["run"], "checkpoints": listed}
        state["is_failing"] = is_failing
        with contextlib.suppress(OSError):
            (self.root / "mirror.json.unfinished").write_text(json.dumps(state))
            (self.root / "mirror.json.unfinished").replace(self.root / "mirror.json")
