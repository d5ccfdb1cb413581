"""Who gets the blame."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
from harness import PROGRAMS, SMOKE

FAULTY = PROGRAMS / "faulty_ddp.py"

# The fault, and the kind and a part of the detail that the verdict must have.
FAULTS = {
    "raise": ("exception", "ValueError: bad batch"),
    "finally": ("exception", "ValueError: bad batch"),
    "barrier_in_finally": ("exception", "ValueError: bad batch"),
    "recorded": ("exception", "ValueError: bad batch"),
    "own_network_error": ("exception", "ConnectionResetError"),
    "exit": ("exit", "status 3: cannot go on"),
    "return": ("left_early", "status 0"),
    "segv": ("signal", "SIGSEGV"),
    "SIGKILL": ("signal", "SIGKILL"),
    "SIGABRT": ("signal", "SIGABRT"),
    "SIGTERM": ("signal", "SIGTERM"),
}


@pytest.mark.slow
def test_100_seeded_faults_are_all_blamed_on_the_right_rank(launch):
    rng = random.Random(2024)
    faults = [(rng.randrange(3), rng.choice(list(FAULTS)), rng.randrange(5)) for _ in range(100)]
    plan = ",".join(":".join(map(str, fault)) for fault in faults)
    flags = ["--start-method=fork", "--max-restarts=100", "--max-backoff=0"]
    job = launch(3, *flags, FAULTY, plan, prefix=["prlimit", "--core=0"]).finish(timeout=280)
    verdicts = job.events("attempt_failed")
    assert [(v["rank"], v["kind"]) for v in verdicts] == [(r, FAULTS[k][0]) for r, k, _ in faults]
    assert all(FAULTS[kind][1] in v["detail"] for v, (_, kind, _) in zip(verdicts, faults))


def test_the_report_is_short_and_complete(launch):
    job = launch(3, FAULTY, "2:finally:3").finish(1)
    report = job.stderr[job.stderr.index("dtrain: the job failed") :]
    assert len(report.splitlines()) <= 20
    cause = job.summary["root_cause"]
    assert f"rank 2 on {cause['host']} (pid {job.pid_of(2)}) exited with status 1" in report
    assert "| ValueError: bad batch in attempt 0" in report
    assert sorted(cause["lost_peer"] + cause["stopped"]) == [0, 1]
    assert "only lost a peer" in report
    assert "ValueError" in (Path(cause["logs"]) / "stderr.log").read_text()
    assert cause["logs"] in report


def test_a_victim_that_exits_first_is_not_blamed(shell, tmp_path):
    script = """
        if [ $RANK = 0 ]; then
          echo 'RuntimeError: [gloo/pair.cc:547] Connection closed by peer [::1]:1' >&2
          exit 1
        fi
        until grep -q worker_exited "$DTRAIN_RUN_DIR/events.jsonl"; do sleep 0.01; done
        echo 'the real problem' >&2
        exit 9
    """
    cause = shell(2, script).finish(9).summary["root_cause"]
    assert (cause["rank"], cause["lost_peer"]) == (1, [0])


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_segfault_in_python_gives_its_stack(python, method):
    source = """
        import ctypes, os, time
        def read_nowhere():
            ctypes.string_at(0)
        read_nowhere() if os.environ["RANK"] == "1" else time.sleep(1000)
    """
    job = python(2, source, "--start-method", method, light=True).finish(128 + signal.SIGSEGV)
    quote = job.summary["root_cause"]["quote"]
    assert "in read_nowhere" in quote[2]
    assert "in <module>" in quote[-1]


def test_a_segfault_in_our_worker_gives_its_stack(launch):
    job = launch(2, SMOKE, "train.epochs=100000")
    job.wait_for_output("step 1/")
    # Strike while it waits for its peer: MKL's assembly kernels cannot be unwound.
    os.kill(job.pid_of(0), signal.SIGSTOP)
    job.wait_for_output("is stopped by SIGSTOP")
    os.kill(job.pid_of(1), signal.SIGSEGV)
    cause = job.finish(128 + signal.SIGSEGV).summary["root_cause"]
    assert cause["rank"] == 1
    assert cause["quote"][0].startswith("Fatal signal SIGSEGV")
    assert "dtrain-worker+0x" in (Path(cause["logs"]) / "stderr.log").read_text()


def test_a_sigkill_alone_is_not_called_out_of_memory(shell):
    job = shell(1, "kill -KILL $$").finish(128 + signal.SIGKILL)
    assert "memory" not in job.stderr.replace(str(job.run_dir), "")
    assert job.summary["root_cause"]["kind"] == "signal"


def test_the_kernels_oom_kill_is_called_so(small_cgroup, python):
    source = """
        import os, time
        b"x" * (256 << 20) if os.environ["RANK"] == "1" else time.sleep(1000)
    """
    cause = (
        python(2, source, prefix=small_cgroup).finish(128 + signal.SIGKILL).summary["root_cause"]
    )
    assert (cause["rank"], cause["kind"]) == (1, "out_of_memory")


def test_the_launchers_own_error_file_gets_the_root_cause(shell, tmp_path):
    recorded = {"message": {"message": "KeyError: 7", "extraInfo": {"timestamp": "1700000000"}}}
    script = (
        f"[ $RANK = 0 ] || {{ echo '{json.dumps(recorded)}' > $TORCHELASTIC_ERROR_FILE; exit 5; }}"
    )
    own = tmp_path / "error.json"
    job = shell(2, script, env={"TORCHELASTIC_ERROR_FILE": str(own)}).finish(5)
    assert "KeyError: 7" in job.summary["root_cause"]["detail"]
    written = json.loads(own.read_text())["message"]
    assert (written["message"], written["errorCode"]) == ("KeyError: 7", 5)
    assert written["extraInfo"]["timestamp"] == "1700000000"
