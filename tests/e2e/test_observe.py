"""Seeing a run: --detach, status, stop, report, doctor and TensorBoard's files."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
from html.parser import HTMLParser

import psutil
import pytest
from harness import DTRAIN, ROOT, SMOKE, TENSORBOARD, wait_until

ENDLESS = [SMOKE, "train.epochs=100000", "eval.every_epochs=100000"]
HOSTILE = "<img src=x onerror=alert(1)>\"'&"


def test_a_detached_job_is_watched_stopped_and_resumed(start, status, tmp_path):
    job = start(DTRAIN, "launch", "--detach", "--nproc-per-node=2", "--max-restarts=1", *ENDLESS)
    assert job.process.wait() == 0
    job.run_dir = run = tmp_path / job.stdout.strip()

    def stepping(restarts):
        found = status(run)
        return (
            found["restarts"] == restarts
            and all(r["steps_per_second"] for r in found["ranks"])
            and found
        )

    first = wait_until(lambda: stepping(0), "steps")
    assert [(r["rank"], r["state"], r["memory_bytes"] > 2**20) for r in first["ranks"]] == [
        (0, "running", True),
        (1, "running", True),
    ]
    os.kill(first["ranks"][1]["pid"], signal.SIGKILL)
    second = wait_until(lambda: stepping(1), "steps after the restart")
    assert [r["restarts"] for r in second["ranks"]] == [1, 1]

    watcher = start(DTRAIN, "status", "--watch", run)
    watcher.wait_for_output("STEPS/S")
    os.kill(second["ranks"][1]["pid"], signal.SIGSTOP)
    watcher.wait_for(lambda: re.search(r"\n +1 .*paused.*<- straggler", watcher.stdout), "the mark")
    os.kill(second["ranks"][1]["pid"], signal.SIGCONT)

    assert (
        "to go on: dtrain launch --resume runs/smoke-" in start(DTRAIN, "stop", run).finish().stdout
    )
    job.wait_until_nothing_is_left()
    assert ": stopped, attempt 1, 1 restart" in watcher.finish().stdout
    assert "\x1b" not in watcher.stdout
    assert re.search(r"stopped after step \d+, which is saved", (run / "console.log").read_text())
    assert "not running" in start(DTRAIN, "stop", run).finish().stdout


def test_what_keeps_a_detached_job_from_starting_is_shown(start, tmp_path):
    job = start(DTRAIN, "launch", "--detach", "--run-dir=run", "--no-python", "./absent").finish(
        127
    )
    assert ("absent" in job.stderr, job.stdout) == (True, "")
    assert (
        "already holds"
        in start(DTRAIN, "launch", "--detach", "--run-dir=run", SMOKE).finish(2).stderr
    )


def test_a_killed_launcher_is_not_taken_for_running(shell, status):
    job = shell(1, "sleep 1000")
    job.pid_of(0)
    assert [status(job.run_dir)["ranks"][0][key] for key in ("state", "step")] == ["running", None]
    job.signal(signal.SIGKILL)
    job.wait_until_nothing_is_left()
    assert status(job.run_dir)["state"] == "died"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_a_job_still_answers_after_it_has_run_out_of_descriptors(shell, start, status):
    job = shell(1, "echo $MASTER_PORT; sleep 1000")
    port = int(job.wait_for(lambda: job.stdout, "the store's port"))
    launcher = psutil.Process(job.process.pid)
    limits = launcher.rlimit(psutil.RLIMIT_NOFILE)
    launcher.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    early = start(DTRAIN, "status", job.run_dir)
    asker = psutil.Process(early.process.pid)
    early.wait_for(lambda: asker.net_connections("unix"), "its connection")
    # The store says when it cannot accept, and by then the earlier client has met the same.
    with socket.create_connection(("127.0.0.1", port)):
        job.wait_for_output("cannot accept a connection", count=2)
    launcher.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert status(job.run_dir)["ranks"][0]["state"] == "running"
    start(DTRAIN, "stop", job.run_dir).finish()
    job.finish(143)


def test_only_the_owner_reaches_a_job(shell, start, tmp_path):
    job = shell(1, "sleep 1000")
    job.pid_of(0)
    found = job.run_dir.stat()
    # The launcher itself must refuse, whatever a client checks.
    client = f"""import os, socket
os.seteuid(65534)
link = socket.socket(socket.AF_UNIX)
link.connect("\\0dtrain/{found.st_dev}/{found.st_ino}")
try:
    link.send((8).to_bytes(16, "little") + (2).to_bytes(8, "little"))  # a control::Stop
    assert link.recv(1) == b""
except ConnectionError:
    pass"""
    start(ROOT / ".deps/bin/python", "-c", client).finish()
    shutil.copy(DTRAIN, job.run_dir)
    stranger = [
        "setpriv",
        "--reuid=65534",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]
    refused = start(*stranger, job.run_dir / "dtrain", "stop", job.run_dir).finish(1)
    assert "belongs to another user" in refused.stderr
    assert job.events("interrupted") == []


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_a_report_compares_runs_and_keeps_text_as_text(launch, start, tmp_path):
    trained = launch(2, SMOKE, "launch.env.TOKEN=hush").finish()
    script = ["--max-restarts=1", "--no-python", "sh", "-c", 'echo "$0" >&2; exit 3', HOSTILE]
    failed = launch(1, *script, run_dir=tmp_path / HOSTILE).finish(3)
    accuracy = trained.metrics("test")[-1]["accuracy"]
    # Only a run that lasts some seconds, as on a busy machine, has this file and so its curve.
    (trained.run_dir / "throughput.jsonl").unlink(missing_ok=True)
    with (trained.run_dir / "metrics.jsonl").open("a") as file:
        file.write('[]\n{"split": 3, "step": "x", "loss": null}\n{"cut')
    job = start(DTRAIN, "report", trained.run_dir, failed.run_dir).finish()
    page = Page((tmp_path / job.stdout.strip()).read_text())
    assert {"img", "script", "link"}.isdisjoint(page.tags)
    assert {"src", "href", "onerror"}.isdisjoint(page.attributes)
    assert f"exited with status 3: {HOSTILE}" in page.text.partition("Root cause:")[2]
    assert f"{100 * accuracy:.2f}%" in page.text
    assert (page.tags.count("polyline"), page.tags.count("rect")) == (5, 3)
    assert "hush" not in page.text
    assert "holds no run" in start(DTRAIN, "report", "nowhere").finish(2).stderr


def test_the_doctor_runs_an_all_reduce_and_gives_remedies(start):
    well = start(DTRAIN, "doctor").finish()
    assert re.search(r"ok +LibTorch 2\.\d+.*\n.*all-reduce of 1 MiB on 2 ranks", well.stdout)
    assert "\x1b" not in well.stdout
    ill = start(
        "prlimit", "--nofile=200", DTRAIN, "doctor", env={"GLOO_SOCKET_IFNAME": "nope0"}
    ).finish(1)
    assert re.search(r"warning +200 open files.*\n +remedy: raise", ill.stdout)
    assert re.search(r"problem +GLOO_SOCKET_IFNAME names 'nope0'.*\n +remedy: unset", ill.stdout)


def test_the_doctor_visits_each_host(start, tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text(
        '#!/bin/sh\n[ "$1" != down ] || { echo no route >&2; exit 255; }\nexec sh -c "$2"'
    )
    ssh.chmod(0o755)
    doctor = [DTRAIN, "doctor", f"--ssh-command={ssh}", "--master-addr=127.0.0.1"]
    job = start(*doctor, "--hosts=a:2,b:1").finish()
    assert re.findall(r"^\w$", job.stdout, re.MULTILINE) == ["a", "b"]
    assert job.stdout.count("on 3 ranks over shared memory and gloo") == 2
    assert re.search(
        "down.*no route", start(*doctor, "--hosts=a:1,down:1").finish(1).stdout, re.DOTALL
    )


def test_the_doctor_of_a_lone_launcher_uses_python(start, tmp_path):
    job = start(shutil.copy(DTRAIN, tmp_path), "doctor").finish()
    assert re.search(
        r"warning +no dtrain-worker(.|\n)*PyTorch 2(.|\n)*all-reduce on 2 ranks", job.stdout
    )


@pytest.mark.parametrize(("no_color", "is_coloured"), [(None, True), ("1", False)])
def test_colour_is_for_a_terminal_that_wants_it(start, terminal, no_color, is_coloured):
    terminal.finish(start(DTRAIN, "doctor", env={"NO_COLOR": no_color}, **terminal.popen_options()))
    assert ("\x1b[32mok" in terminal.raw()) == is_coloured


@pytest.mark.skipif(not TENSORBOARD.exists(), reason="needs scripts/test-tensorboard")
def test_tensorboard_shows_each_step_once_after_a_fallback(launch):
    job = launch(2, SMOKE, "train.log_every=10", "eval.metrics=f1").finish()
    shutil.rmtree(job.run_dir / "checkpoints" / "step-00000096")
    launch(2, "--resume", job.run_dir / "config.yaml", run_dir=job.run_dir).finish()
    reader = """import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
tags = events.Tags()["scalars"]
print(json.dumps({tag: [[e.step, e.value] for e in events.Scalars(tag)] for tag in tags}))"""
    found = json.loads(
        subprocess.check_output([TENSORBOARD, "-c", reader, job.run_dir / "tensorboard"])
    )
    assert len(list((job.run_dir / "tensorboard").iterdir())) == 2
    for tag in ("train/loss", "train/lr", "train/samples_per_second", "test/accuracy", "test/f1"):
        split, name = tag.split("/")
        assert found[tag] == [
            [line["step"], pytest.approx(line[name])] for line in job.metrics(split)
        ]
