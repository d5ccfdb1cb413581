"""Weights & Biases. The run's id is the job's, and one process at a time writes to it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from typing import TYPE_CHECKING, Any

from _dtrain import harmless
from _dtrain.trackers.script import Job

if TYPE_CHECKING:
    from _dtrain.trackers.metrics import Point

SHARES_RUN = False
# W&B's own step can only grow, and ours starts over with each fold and each late curve.
STEP = "step"
# The SDK would also gather this process's command line, packages, machine and repository.
NOTHING_OF_OURS = {
    "console": "off",
    "disable_code": True,
    "disable_git": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


def _place_of(run: Any) -> dict[str, Any]:
    server = "offline" if run.offline else run.settings.base_url.rpartition("@")[2]
    return {
        "id": run.id,
        "project": run.project or None,
        "entity": run.entity or None,
        "server": server,
    }


def _where(place: dict[str, Any]) -> dict[str, Any]:
    return {name: place[name] for name in ("id", "project", "entity") if place.get(name)}


class Writer:
    def __init__(self, job: str, run: dict[str, Any], place: dict[str, Any]) -> None:
        import wandb

        defaults = {
            "id": os.environ.get("WANDB_RUN_ID", job),
            "project": os.environ.get("WANDB_PROJECT", "dtrain"),
            "name": None if "opened_by" in place else os.environ.get("WANDB_NAME", run["name"]),
        }
        settings = wandb.Settings(init_timeout=15, **NOTHING_OF_OURS)
        self._run = wandb.init(**{**defaults, **_where(place)}, resume="allow", settings=settings)
        self._curves: set[str] = set()
        self.place = _place_of(self._run)
        folder = os.path.dirname(self._run.dir)
        self.address = (
            f"in {folder}, for `wandb sync`" if self._run.offline else f"at {self._run.url}"
        )

    def last_steps(self, noted: dict[str, int]) -> dict[str, int]:
        return noted

    def name_for(self, metric: str) -> str:
        return metric.replace("*", "_")  # It would be a pattern.

    def describe(self, parameters: dict[str, str], summary: dict[str, Any]) -> None:
        self._run.config.update(parameters, allow_val_change=True)
        self._run.summary.update({f"dtrain.{name}": value for name, value in summary.items()})

    def log(self, points: list[Point]) -> None:
        for name in {point.name for point in points} - self._curves:
            self._run.define_metric(name, step_metric=STEP, step_sync=False)
            self._curves.add(name)
        for step, row in itertools.groupby(points, lambda point: point.step):
            self._run.log({STEP: step, **{point.name: point.value for point in row}})

    def upload(self, files: dict[str, str]) -> None:
        import wandb

        artifact = wandb.Artifact(re.sub(r"[^\w.-]", "_", f"model-{self._run.id}"), type="model")
        for name, path in files.items():
            artifact.add_file(path, name)
        self._run.log_artifact(artifact)

    def finish(self, status: str, ended: float) -> None:
        self._run.finish(exit_code=0 if status in ("succeeded", "stopped") else 1)

    def leave(self) -> None:
        self._run.finish()


def install(wandb: Any) -> None:
    job, original = Job(), wandb.init

    @functools.wraps(original)
    def init(*arguments: Any, **options: Any) -> Any:
        mode = options.get("mode") or os.environ.get("WANDB_MODE", "online")
        if mode == "disabled":
            return original(*arguments, **options)
        with contextlib.ExitStack() as lock:
            is_writer = False
            with harmless:
                place = lock.enter_context(job.place.opening())
                is_writer = not job.is_taken(place)
                if not arguments and options.get("id") in (None, place.get("id")):
                    options.update(_where(place))
                if is_writer:
                    job.place.write({**place, "opened_by": job.opener})
                else:
                    lock.close()
                    if mode == "online" and "settings" not in options:
                        guest = wandb.Settings(x_primary=False, x_update_finish_state=False)
                        options.update(mode="shared", settings=guest)
            run = original(*arguments, **options)
            with harmless:
                if is_writer:
                    job.place.write({**_place_of(run), "opened_by": job.opener})
        return run

    wandb.init = init
