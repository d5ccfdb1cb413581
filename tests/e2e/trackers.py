"""A real MLflow server in a network of its own, and readers of the others' offline files."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.parse
import zipfile

from ecosystems import ONLY_LOOPBACK, QUIET, program_of
from harness import wait_until

PYTHON = program_of("trackers")
URI = "http://127.0.0.1:5000"
FETCH = """
import sys, urllib.request as web
body = sys.argv[2].encode() or None
request = web.Request(sys.argv[1], body, {"Content-Type": "application/json"})
sys.stdout.buffer.write(web.urlopen(request).read())
"""
READ_WANDB = """
import json, struct, sys
from wandb.proto.wandb_internal_pb2 import Record
def pairs(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
found = {"ids": [], "projects": [], "history": [], "config": {}, "summary": {}, "files": []}
for path in sys.argv[1:]:
    data, at, body = open(path, "rb").read(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(data):
        size, part = struct.unpack_from("<HB", data, at + 4)
        body, at = body + data[at + 7 : at + 7 + size], at + 7 + size
        if part in (1, 4):
            record, body = Record.FromString(body), b""
            found["ids"] += [record.run.run_id] * record.HasField("run")
            found["projects"] += [record.run.project] * record.HasField("run")
            found["history"] += [pairs(record.history.item)] * record.HasField("history")
            found["config"].update(pairs(record.config.update))
            found["summary"].update(pairs(record.summary.update))
            found["files"] += [entry.path for entry in record.artifact.manifest.contents]
print(json.dumps(found))
"""


class Mlflow:
    def __init__(self, folder):
        self.folder = folder
        command = [program_of("trackers", "mlflow"), "server", "--host=127.0.0.1", "--workers=1"]
        with (folder / "server.log").open("w") as log:
            self._server = subprocess.Popen(
                [*ONLY_LOOPBACK, *command, "--backend-store-uri=sqlite:///mlflow.db"],
                env={**os.environ, **QUIET, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
                cwd=folder,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # The prefix of a command that can reach it.
        self.prefix = ["nsenter", "--preserve-credentials", "-U", "-n", "-t", str(self._server.pid)]

    def wait_until_ready(self):
        def is_ready():
            log = (self.folder / "server.log").read_text()
            assert self._server.poll() is None, log
            return "Application startup complete" in log

        wait_until(is_ready, "the MLflow server")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)
        self._server.wait()

    def fetch(self, path, body=""):
        return subprocess.check_output(
            [*self.prefix, PYTHON, "-S", "-c", FETCH, f"{URI}/{path}", body]
        )

    def _ask(self, path, **body):
        return json.loads(self.fetch(f"api/2.0/mlflow/{path}", json.dumps(body) if body else ""))

    def runs(self, experiment):
        """Each with its `params`, `tags` and latest `metrics` as dicts."""
        experiments = self._ask("experiments/search", max_results=999)["experiments"]
        ids = [one["experiment_id"] for one in experiments if one["name"] == experiment]
        runs = self._ask("runs/search", experiment_ids=ids).get("runs", []) if ids else []
        for run in runs:
            for part in ("params", "tags", "metrics"):
                run[part] = {one["key"]: one["value"] for one in run["data"].get(part, [])}
        return [{**run.pop("info"), **run} for run in runs]

    def curve(self, run, name):
        query = urllib.parse.urlencode(
            {"run_id": run["run_id"], "metric_key": name, "max_results": 9999}
        )
        return sorted(
            (one["step"], one["value"])
            for one in self._ask(f"metrics/get-history?{query}")["metrics"]
        )

    def artifacts(self, run):
        return self._ask(f"artifacts/list?run_id={run['run_id']}").get("files", [])

    def artifact(self, run, name):
        return self.fetch(f"get-artifact?run_id={run['run_id']}&path={name}")


def read_wandb(folder):
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    return json.loads(subprocess.check_output([PYTHON, "-c", READ_WANDB, *files]))


def read_clearml(folder):
    """The one task that is there, from the archive that a user would import."""
    (session,) = [path for path in folder.glob("clearml/offline/*") if path.is_dir()]
    with zipfile.ZipFile(f"{session}.zip") as archive:
        task = json.loads(archive.read("task.json"))
        events = [
            one for line in archive.read("metrics.jsonl").splitlines() for one in json.loads(line)
        ]
        files = [name for name in archive.namelist() if name.startswith("data/")]
    values = {
        f"{part}/{k}": v["value"]
        for part, all in task["hyperparams"].items()
        for k, v in all.items()
    }
    return {"task": task, "values": values, "events": events, "files": files}
