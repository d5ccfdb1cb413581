"""`dtrain logs`."""

import json
import os
import shutil
import subprocess

import pytest
from harness import DTRAIN, ROOT

SPEAK = """echo out$RANK.$TORCHELASTIC_RESTART_COUNT; printf err$RANK >&2
    touch spoke$RANK; until [ -e spoke0 -a -e spoke1 ]; do sleep 0.01; done
    [ $TORCHELASTIC_RESTART_COUNT = 1 ]"""


@pytest.fixture
def logs(start):
    return lambda *arguments, **options: start(DTRAIN, "logs", *arguments, **options)


@pytest.mark.parametrize("flags", [[], ["--log-dir=elsewhere"]])
def test_ranks_attempts_and_streams_are_chosen(shell, logs, tmp_path, flags):
    run = shell(2, SPEAK, "--max-restarts=1", *flags).finish().run_dir.rename(tmp_path / "moved")

    def printed(*arguments):
        job = logs(run, *arguments, cwd=tmp_path / "tmp").finish()
        assert job.stderr == ""
        return job.stdout.splitlines()

    everything = ["[rank 0] out0.1", "[rank 0] err0", "[rank 1] out1.1", "[rank 1] err1"]
    assert printed() == printed("--rank=1,0") == printed("-r0", "-r1", "-f") == everything
    assert printed("--rank", 1, "--attempt", 0) == ["out1.0", "err1"]
    assert printed("--stream=stderr") == everything[1::2]
    for argument, complaint in [
        ("--rank=2", "has no rank 2; it has ranks 0 to 1"),
        ("--attempt=2", "has no attempt 2; it has attempts 0 to 1"),
        ("--rank=0,x", "--rank takes a whole number"),
        ("--tail=-1", "--tail takes a whole number"),
        ("--stream=out", "stdout, stderr or both"),
    ]:
        assert complaint in logs(run, argument).finish(2).stderr


def test_following_goes_through_restarts_and_ends_with_the_job(shell, logs, tmp_path):
    script = """attempt=$TORCHELASTIC_RESTART_COUNT
        await() { until [ -e $1$attempt ]; do sleep 0.01; done; }
        echo old; echo begun $attempt; touch begun$RANK; await speak
        printf half >&2; sleep 0.1; echo " and half" >&2; await end; [ $attempt = 1 ]"""
    job = shell(2, script, "--max-restarts=1")
    job.wait_for_output("begun 0", 2)
    follower = logs("-f", "-n1", job.run_dir)
    for attempt in range(2):
        follower.wait_for_output(f"begun {attempt}", 2)
        (tmp_path / f"speak{attempt}").touch()
        follower.wait_for_output("and half", 2 * attempt + 2)
        (tmp_path / f"end{attempt}").touch()
    job.finish()
    lines = follower.finish().stdout.splitlines()
    for label in ("[rank 0] ", "[rank 1] "):
        assert [line.removeprefix(label) for line in lines if line.startswith(label)] == [
            *("begun 0", "half and half"),
            *("old", "begun 1", "half and half"),
        ]
    assert follower.stderr == "dtrain: attempt 1 begins, with 2 ranks\n"


def test_a_temporary_folder_is_followed_through_its_rotation_and_removal(start, logs, tmp_path):
    script = (
        'echo up; until [ -e go ]; do sleep 0.01; done; seq -f "%0999.0f" 40000; read -r _ || :'
    )
    command = [DTRAIN, "launch", "--no-python", "sh", "-c", script]
    job = start(*command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    (log,) = job.wait_for(lambda: list(tmp_path.glob("tmp/*/logs/*/0/stdout.log")), "the log")
    run = log.parents[3]
    follower = logs("-f", run)
    follower.wait_for_output("up")
    (tmp_path / "go").touch()
    follower.wait_for_output("40000\n")
    assert log.with_suffix(".log.1").exists()
    assert logs(run).finish().stdout == follower.stdout
    for count in (0, 1, 20_000):
        tail = logs(run, "-n", count).finish().stdout.split()
        assert list(map(int, tail)) == list(range(40_001 - count, 40_001))
    job.process.stdin.close()
    job.finish()
    assert list(map(int, follower.finish().stdout.split()[1:])) == list(range(1, 40_001))


@pytest.mark.parametrize("script", ["seq 100000; sleep 1000", "sleep 1000"])
def test_a_closed_pipe_ends_it_quietly(shell, logs, script):
    job = shell(1, script)
    job.pid_of(0)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert logs("-f", job.run_dir, stdout=pipe).finish().stderr == ""


def test_logs_that_are_not_here_are_accounted_for(shell, logs, tmp_path):
    silent = logs(shell(1, "true").finish().run_dir).finish()
    assert silent.stdout + silent.stderr == ""
    discarded = shell(1, "echo a", "--log-dir=/dev/null").finish().run_dir
    assert "keeps no logs" in logs(discarded).finish(1).stderr

    run = shell(2, "echo out$RANK").finish().run_dir
    (tmp_path / "guest/logs/attempt_0").mkdir(parents=True)
    (tmp_path / "guest/run.id").touch()
    (run / "logs/attempt_0/1").rename(tmp_path / "guest/logs/attempt_0/1")
    events = [json.loads(line) for line in (run / "events.jsonl").read_text().splitlines()]
    moved = [{**event, "host": "far"} if event.get("rank") == 1 else event for event in events]
    (run / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in moved))
    job = logs(run).finish(1)
    assert job.stdout == "[rank 0] out0\n"
    assert f"no logs of rank 1; any that there are lie on host 'far', under {run}" in job.stderr
    assert logs("guest").finish().stdout == "[rank 1] out1\n"


def test_a_run_of_an_earlier_release_has_its_logs_found(logs, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "old")
    (run / "logs/attempt_0/1").mkdir(parents=True)
    (run / "logs/attempt_0/1/stderr.log").write_bytes(b"\xff\x00\n")
    assert logs(run, "--rank=1").finish().stdout_bytes == b"\xff\x00\n"
