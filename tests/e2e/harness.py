"""Starts real jobs, watches them, and knows every process that they made."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from signal import SIGKILL

import psutil

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("DTRAIN_TEST_BIN", ROOT / "build" / "bin"))
DTRAIN = BIN / "dtrain"
WORKER = BIN / "dtrain-worker"
SLOW_DISK = {"LD_PRELOAD": str(BIN / "slow-disk.so")}
PRIVATE_DISK = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none runs && exec "$@"', "-"]
TORCHRUN = Path(sys.base_prefix, "bin", "torchrun")
PROGRAMS = Path(__file__).with_name("programs")
SMOKE = ROOT / "configs" / "smoke.yaml"
TENSORBOARD = ROOT / ".cache" / "tensorboard" / "bin" / "python"
FASHION = ROOT / "data" / "fashion-mnist"

# Only ever reached when something is broken.
PATIENCE = 120


def wait_until(condition, what, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def read_json_lines(path):
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text[: text.rfind("\n") + 1].splitlines()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Job:
    """A command with its output in files. A mark in its environment identifies its descendants."""

    def __init__(self, command, folder, run_dir=None, env=None, **popen):
        self.run_dir = run_dir
        self._mark = uuid.uuid4().hex
        self._out = folder / f".{self._mark}.out"
        self._err = folder / f".{self._mark}.err"
        temporary = folder / "tmp"
        temporary.mkdir(exist_ok=True)
        unwanted = ("PET_", "OMP_", "MKL_", "PYTHON", "SLURM_", "OMPI_", "GLOO_")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)}
        environment.update(
            PYTHON_EXEC=os.environ.get("DTRAIN_TEST_PYTHON", sys.executable),
            DTRAIN_TEST_JOB=self._mark,
            TMPDIR=str(temporary),
            XDG_CONFIG_HOME=str(folder / ".config"),
            HF_HUB_OFFLINE="1",
            TERM="xterm",
            PWD=str(folder),
        )
        environment.update(env or {})
        with self._out.open("wb") as out, self._err.open("wb") as err:
            options = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": folder}
            self.process = subprocess.Popen(
                [word if isinstance(word, bytes) else str(word) for word in command],
                env={k: v for k, v in environment.items() if v is not None},
                **{**options, **popen},
            )

    @property
    def stdout_bytes(self):
        return self._out.read_bytes()

    @property
    def stdout(self):
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    def events(self, name):
        return [e for e in read_json_lines(self.run_dir / "events.jsonl") if e["event"] == name]

    def metrics(self, split):
        return [m for m in read_json_lines(self.run_dir / "metrics.jsonl") if m["split"] == split]

    def pid_of(self, rank, attempt=0):
        def find():
            started = self.events("worker_started")
            return [e["pid"] for e in started if (e["rank"], e["attempt"]) == (rank, attempt)]

        return self.wait_for(find, f"rank {rank} of attempt {attempt}")[0]

    def wait_for(self, condition, what):
        def met_or_dead():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"ended before {what}:\n{self.stderr}"
            return result

        return wait_until(met_or_dead, what)

    def wait_for_output(self, text, count=1):
        self.wait_for(
            lambda: (self.stdout + self.stderr).count(text) >= count, f"{count} x {text!r}"
        )

    def wait_until_training(self, attempt):
        log = self.run_dir / "logs" / f"attempt_{attempt}" / "0" / "stdout.log"
        self.wait_for(
            lambda: log.exists() and "samples/s" in log.read_text(), f"a step of attempt {attempt}"
        )

    def signal(self, number):
        self.process.send_signal(number)

    def kill_rank(self, rank, attempt=0, number=SIGKILL):
        os.kill(self.pid_of(rank, attempt), number)

    def wait_until_nothing_is_left(self):
        wait_until(lambda: not self.processes(), "all of the job's processes to end")

    def finish(self, status=0, timeout=PATIENCE):
        """Waits for the end, and checks the status and that nothing outlived it."""
        found = self.process.wait(timeout)
        assert found == status, f"status {found}, not {status}:\n{self.stderr}"
        # srun does not wait for a helper of its own, even when it runs only `true`.
        left = [one for one in self.processes() if one.info["name"] != "srun"]
        assert not left, f"these outlived it: {left}"
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter(["name"]):
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("DTRAIN_TEST_JOB") == self._mark and is_alive(process):
                    found.append(process)
        return found

    def clean_up(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.kill()
        self.process.wait()
