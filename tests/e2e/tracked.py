"""Runs the programs that use the Python package, and compares what they end with."""

import contextlib
import importlib.util
import random
import time

import dtrain
import pytest
import torch
from harness import PROGRAMS, read_json_lines

FRAMEWORKS = ("transformers", "lightning", "ignite")
# Lightning reads the rank when it is imported, and so cannot be in a template.
PRELOADED = {
    "transformers": "transformers.trainer",
    "accelerate": "accelerate",
    "lightning": "transformers",
    "ignite": "ignite",
    "fsdp": "torch.distributed.fsdp",
    "zero": "torch.distributed.optim",
}
# A kill comes within so many seconds of this output: in start-up, the restore or the first step,
# or among later steps and saves. The last also makes a job get on however busy the machine is.
MOMENTS = [("", 0.2), ("restoring", 0.04), ("stepping", 0.1), ("advancing", 0.2)]


def needing(*packages):
    """Marks for a test that scripts/test-frameworks runs."""
    is_missing = not all(map(importlib.util.find_spec, packages))
    reason = f"needs {packages[0]}: scripts/test-frameworks runs this"
    return [pytest.mark.frameworks, pytest.mark.skipif(is_missing, reason=reason)]


def case(ranks, words, *marks):
    kind = words.split()[0]
    packages = [kind] * (kind in ("transformers", "lightning", "accelerate"))
    packages += ["torchdata"] * ("--stateful" in words)
    marks = [*marks, *(needing(*packages) if packages else [])]
    return pytest.param(ranks, words, marks=marks, id=f"{ranks}-{words.replace(' --', '-')}")


def program(words):
    name = "tracked_frameworks.py" if words.split()[0] in FRAMEWORKS else "tracked_loop.py"
    return [PROGRAMS / name, *words.split()]


def forked(words):
    """The ranks then share one import, which makes a test quicker."""
    preloaded = PRELOADED.get(words.split()[0], "torch")
    return ["--start-method=fork", f"--preload={preloaded}", *program(words)]


def lines_in(folder):
    def is_result(name):
        return not any(part in name for part in ("time", "second", "logged_at"))

    lines = read_json_lines(folder / "metrics.jsonl")
    return [{name: value for name, value in line.items() if is_result(name)} for line in lines]


def assert_same_state(found, expected, tolerance=0, rank=0):
    states = [dtrain.load(one, only=["model", "optimizer"], rank=rank) for one in (found, expected)]
    for state in states:
        groups = state["optimizer"].pop("param_groups")
        state["lr"] = [group["lr"] for group in groups]
    assert len(states[0]["optimizer"]["state"]) >= 6
    torch.testing.assert_close(*states, rtol=0, atol=tolerance)


def assert_same_run(found, expected, ranks):
    for rank in range(ranks):
        assert_same_state(found.run_dir, expected.run_dir, rank=rank)
    lines, expected_lines = lines_in(found.run_dir), lines_in(expected.run_dir)
    # The Trainer's mean over the whole run is summed in another order.
    for line in expected_lines[-2:]:
        if "train_loss" in line:
            line["train_loss"] = pytest.approx(line["train_loss"], rel=1e-6)
    assert len(lines) > 5
    assert lines == expected_lines


def survive(launch, ranks, words, seed, kills):
    """Kills a rank so many times. Returns how many of the kills cut a restore short."""
    dice = random.Random(seed)
    job = launch(ranks, f"--max-restarts={kills}", "--max-backoff=0", *program(words))

    def log_of(attempt):
        log = job.run_dir / "logs" / f"attempt_{attempt}" / "0" / "stdout.log"
        return log.read_text() if log.exists() else ""

    def await_output(text, attempt):
        job.wait_for(lambda: text in log_of(attempt), f"{text!r} in attempt {attempt}")

    def standbys_of(attempt):
        return len({e["rank"] for e in job.events("standby_ready") if e["attempt"] == attempt})

    for attempt in range(kills):
        rank = dice.randrange(ranks)
        job.pid_of(rank, attempt)
        after, span = dice.choices(MOMENTS, weights=[1, 3, 1, 5])[0]
        await_output(after, attempt)
        # Otherwise the next attempt is a standby that is still importing, or a new process.
        if after == "advancing" and dice.random() < 0.5:
            job.wait_for(lambda n=attempt: standbys_of(n) == ranks, "the standbys")
        time.sleep(dice.uniform(0, span))
        with contextlib.suppress(ProcessLookupError):
            job.kill_rank(rank, attempt)
    await_output("stepping", kills)
    job.process.terminate()
    job.finish(143)
    assert [event["kind"] for event in job.events("attempt_failed")] == ["signal"] * kills
    assert "warning" not in job.stderr.replace("Warning", "").replace("warnings", "")

    steps = f"--steps={(job.events('checkpoint_saved')[-1]['step'] // 2 + 10) * 2}"
    launch(ranks, "--resume", *forked(words), steps, run_dir=job.run_dir).finish()
    unbroken = launch(ranks, *forked(words), steps, "--every-steps=0").finish(timeout=None)
    assert_same_run(job, unbroken, ranks)
    logs = [log_of(attempt) for attempt in range(1, kills)]
    print(f"{words} on {ranks} ranks: {kills} kills in {steps[8:]} steps")
    return sum("restoring" in log and "resuming after step" not in log for log in logs)
