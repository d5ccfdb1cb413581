"""ClearML. The job is one task, which each process that comes later continues."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import TYPE_CHECKING, Any

from _dtrain import harmless
from _dtrain.trackers.script import Job

if TYPE_CHECKING:
    from _dtrain.trackers.metrics import Point

SHARES_RUN = False


def _continuing(tasks: Any, place: dict[str, Any]) -> dict[str, Any]:
    """By default ClearML would overwrite the last task of that name, which is another job's."""
    if "id" not in place or place["id"].startswith("offline-") != bool(tasks.is_offline()):
        return {"reuse_last_task_id": False}
    return {"reuse_last_task_id": place["id"], "continue_last_task": 0}  # 0 adds nothing to steps.


class Writer:
    def __init__(self, job: str, run: dict[str, Any], place: dict[str, Any]) -> None:
        from clearml import Task

        # This process is one of its own already. Through a further one, each flush would take 6 s.
        Task._report_subprocess_enabled = False
        # The SDK would also gather this process's arguments, output, machine and repository.
        self._task = Task.init(
            os.environ.get("CLEARML_PROJECT", "dtrain"),
            run["name"],
            auto_connect_arg_parser=False,
            auto_connect_frameworks={"detect_repository": False},
            auto_connect_streams=False,
            auto_resource_monitoring=False,
            **_continuing(Task, place),
        )
        self.place = {"id": self._task.id}
        self.address = (
            f"in {self._task.get_offline_mode_folder()}, for Task.import_offline_session"
            if Task.is_offline()
            else f"at {self._task.get_output_log_web_page()}"
        )

    def last_steps(self, noted: dict[str, int]) -> dict[str, int]:
        return noted

    def name_for(self, metric: str) -> str:
        return metric

    def describe(self, parameters: dict[str, str], summary: dict[str, Any]) -> None:
        self._task.update_parameters(
            {f"config/{name}": value for name, value in parameters.items()},
            {f"dtrain/{name}": value for name, value in summary.items()},
        )

    def log(self, points: list[Point]) -> None:
        for point in points:
            # A figure's splits and folds are the series of one plot.
            series, _, title = point.name.rpartition("/")
            self._task.get_logger().report_scalar(title, series or title, point.value, point.step)
        self._task.flush(wait_for_uploads=True)

    def upload(self, files: dict[str, str]) -> None:
        for name, path in files.items():
            self._task.upload_artifact(name, path, wait_on_upload=True)

    def finish(self, status: str, ended: float) -> None:
        self._task.close()
        if status == "stopped":
            self._task.mark_stopped(force=True)
        elif status != "succeeded":
            self._task.mark_failed(force=True)

    def leave(self) -> None:
        """Closing the task would complete it, and ClearML ends a script whose task has ended."""


def install(clearml: Any) -> None:
    """ClearML has its own way with the other ranks, and would end them all with the first."""
    job, tasks = Job(), clearml.Task
    original = vars(tasks)["init"]

    @functools.wraps(original.__func__)
    def init(cls: Any, *arguments: Any, **options: Any) -> Any:
        tasks.init = original
        with contextlib.ExitStack() as lock:
            with harmless:
                place = lock.enter_context(job.place.opening())
                job.place.write({**place, "opened_by": job.opener})
                names_task = any(
                    isinstance(options.get(name), str)
                    for name in ("reuse_last_task_id", "continue_last_task")
                )
                if (
                    len(arguments) <= 4
                    and not names_task
                    and ("id" in place or not options.get("continue_last_task"))
                ):
                    options.update(_continuing(tasks, place))
            task = cls.init(*arguments, **options)
            with harmless:
                job.place.write({"id": task.id, "opened_by": job.opener})
        return task

    if job.rank == 0:
        tasks.init = classmethod(init)
