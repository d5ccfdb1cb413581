"""MLflow. The job's run has a tag, by which the script's ranks and the sender all find it."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import time
from typing import TYPE_CHECKING, Any

from _dtrain import harmless
from _dtrain.trackers.script import Job

if TYPE_CHECKING:
    from _dtrain.trackers.metrics import Point

SHARES_RUN = True
TAG = "dtrain.id"
STATUSES = {"succeeded": "FINISHED", "stopped": "KILLED"}


def _find(client: Any, job: str, known_id: str | None, experiments: list[str]) -> Any:
    from mlflow.exceptions import MlflowException

    if known_id:
        try:
            run = client.get_run(known_id)
            if run.info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    oldest = {"max_results": 1, "order_by": ["attributes.start_time"]}
    return next(iter(client.search_runs(experiments, f"tags.`{TAG}` = '{job}'", **oldest)), None)


def _last_steps(run: Any) -> dict[str, int]:
    return {metric.key: metric.step for metric in run.data.to_proto().metrics}


def _without_changed(params: Any, known: dict[str, str]) -> tuple[list[Any], list[Any]]:
    """MLflow refuses another value for a parameter, so that of a later attempt becomes a tag."""
    from mlflow.entities import RunTag

    changed = [one for one in params if known.get(one.key, one.value) != one.value]
    tags = [RunTag(f"changed.{one.key}"[:250], one.value) for one in changed]
    return [one for one in params if one not in changed], tags


class Writer:
    def __init__(self, job: str, run: dict[str, Any], place: dict[str, Any]) -> None:
        import mlflow

        # Left alone, the SDK tries a server that is down for minutes, and says nothing.
        os.environ.update(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10")
        uri = os.environ.get("MLFLOW_TRACKING_URI") or place.get("uri") or mlflow.get_tracking_uri()
        mlflow.set_tracking_uri(uri)
        client = self._client = mlflow.MlflowClient()
        experiments = [one.experiment_id for one in client.search_experiments(max_results=500)]
        self._run = _find(
            client, job, place.get("id") or os.environ.get("MLFLOW_RUN_ID"), experiments
        )
        if self._run is None:
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "Default")
            experiment = (
                os.environ.get("MLFLOW_EXPERIMENT_ID") or mlflow.set_experiment(name).experiment_id
            )
            self._run = client.create_run(
                experiment, int(1000 * run["began"]), {TAG: job}, run["name"]
            )
        self._id = self._run.info.run_id
        self.place = {"id": self._id}
        self.address = f"{self._id}, at {uri}"

    def last_steps(self, noted: dict[str, int]) -> dict[str, int]:
        """The server knows best, also what it took just before it failed."""
        return _last_steps(self._run)

    def name_for(self, metric: str) -> str:
        name = re.sub(r"[^\w ./:-]", "_", metric)[:250]
        is_plain_path = posixpath.normpath(name) == name and not name.startswith(("/", ".."))
        return name if is_plain_path else re.sub(r"[./]", "_", name)

    def describe(self, parameters: dict[str, str], summary: dict[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        named = {self.name_for(name): value[:6000] for name, value in parameters.items()}
        params, tags = _without_changed(
            [Param(*one) for one in named.items()], self._run.data.params
        )
        tags += [RunTag(f"dtrain.{name}", str(value)[-5000:]) for name, value in summary.items()]
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        if summary["status"] == "running":
            self._client.update_run(self._id, status="RUNNING")

    def log(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(one.name, one.value, int(1000 * one.time), one.step) for one in points]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def upload(self, files: dict[str, str]) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] = (
            "3600"  # The server answers once it has stored all.
        )
        for name, path in files.items():
            self._client.log_artifact(self._id, path, posixpath.dirname(name) or None)

    def finish(self, status: str, ended: float) -> None:
        self._client.set_terminated(self._id, STATUSES.get(status, "FAILED"), int(1000 * ended))

    def leave(self) -> None:
        pass


def _forgive_repeats(clients: Any, run: Any) -> None:
    """A script that is started again logs into a run that it takes to be empty."""
    from mlflow.entities import Param

    own_id, known, last_steps = run.info.run_id, run.data.params, _last_steps(run)
    log_batch, log_metric, log_param = clients.log_batch, clients.log_metric, clients.log_param

    def is_repeated(key: str, step: int | None) -> bool:
        return 0 < (step or 0) <= last_steps.get(key, 0)  # A value without a step has step 0.

    def batch(
        self: Any,
        run_id: str,
        metrics: Any = (),
        params: Any = (),
        tags: Any = (),
        *more: Any,
        **named: Any,
    ) -> Any:
        if run_id == own_id:
            metrics = [one for one in metrics if not is_repeated(one.key, one.step)]
            params, changed = _without_changed(params, known)
            tags = [*tags, *changed]
        return log_batch(self, run_id, metrics, params, tags, *more, **named)

    def metric(
        self: Any,
        run_id: str,
        key: str,
        value: Any,
        timestamp: Any = None,
        step: Any = None,
        *more: Any,
        **named: Any,
    ) -> Any:
        if run_id == own_id and is_repeated(key, step):
            return log_batch(self, run_id, synchronous=named.get("synchronous"))
        return log_metric(self, run_id, key, value, timestamp, step, *more, **named)

    def param(self: Any, run_id: str, key: str, value: Any, *more: Any, **named: Any) -> Any:
        if run_id != own_id or known.get(key, str(value)) == str(value):
            return log_param(self, run_id, key, value, *more, **named)
        batch(self, run_id, params=[Param(key, str(value))], synchronous=True)
        return value

    clients.log_batch, clients.log_metric, clients.log_param = batch, metric, param


def install(mlflow: Any) -> None:
    """The first run that the script makes is the job's, by `start_run` or through a client."""
    job, clients = Job(), mlflow.MlflowClient
    original = clients.create_run

    @functools.wraps(original)
    def create_run(
        self: Any,
        experiment_id: str,
        start_time: Any = None,
        tags: Any = None,
        run_name: Any = None,
    ) -> Any:
        if "mlflow.parentRunId" in (tags or {}):
            return original(self, experiment_id, start_time, tags, run_name)
        clients.create_run = original
        tags = {**(tags or {}), TAG: job.id}
        with contextlib.ExitStack() as lock:
            run = None
            with harmless:
                # On another node, rank 0 may be making it just now, and no lock reaches there.
                for _ in range(0 if job.is_on_first_node else 10):
                    if _find(self, job.id, None, [experiment_id]):
                        break
                    time.sleep(1)
                known_id = lock.enter_context(job.place.opening()).get("id")
                run = _find(self, job.id, known_id, [experiment_id])
            if run is None:
                run = original(self, experiment_id, start_time, tags, run_name)
            else:
                new_tags = [
                    mlflow.entities.RunTag(name, str(value)) for name, value in tags.items()
                ]
                self.log_batch(run.info.run_id, tags=new_tags, synchronous=True)
                self.update_run(run.info.run_id, status="RUNNING", name=run_name)
            with harmless:
                _forgive_repeats(clients, run)
                uri = {} if "@" in self.tracking_uri else {"uri": self.tracking_uri}
                job.place.write({"id": run.info.run_id, **uri})
        return run

    clients.create_run = create_run
