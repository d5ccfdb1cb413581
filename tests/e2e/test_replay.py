"""A bad step is repeated, and named by its part, step, rank, line and samples."""

import itertools
import random
import subprocess

import pytest
from harness import DTRAIN, PROGRAMS

PROGRAM = PROGRAMS / "bad_steps.py"
SLOW, FRAMEWORKS = pytest.mark.slow, pytest.mark.frameworks
PLACES = {
    "data": "in the data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
}
FORMS = {"data": "nan inf", "forward": "nan inf", "backward": "nan one", "optimizer": "nan one"}


def line_of(part):
    lines = PROGRAM.read_text().splitlines()
    (number,) = (at for at, line in enumerate(lines, 1) if line.endswith(f"  # {part}"))
    return f"{PROGRAM}:{number}"


def samples_of(way, step, rank):
    first = 8 * (step - 1)
    if way == "trainer":
        return [*range(first + 4 * rank, first + 4 * rank + 4)]
    return [*range(first + rank, first + 8, 2)]


def weights_of(job):
    return sorted(line for line in job.stdout.splitlines() if "weights" in line)


def files_of(folder):
    paths = (one for one in folder.rglob("*") if one.is_file())
    return {one: (one.read_bytes(), one.stat().st_mtime_ns) for one in paths}


def faults():
    choose, ways = random.Random(0), ["ddp", "fsdp2", "trainer", "epochs", "ddp"]
    for number, (way, part) in enumerate(5 * [*itertools.product(ways, PLACES)]):
        step, rank = choose.randint(1, 24), choose.randint(0, 1)
        form = choose.choice(FORMS[part].split())
        is_quick = number in (0, 6, 9, 15)
        marks = [SLOW] * (not is_quick) + [FRAMEWORKS] * (way == "trainer")
        marks += [pytest.mark.any_pytorch] * (number < 4)
        yield pytest.param(way, part, step, rank, form, marks=marks)


@pytest.mark.parametrize(("way", "part", "step", "rank", "form"), [*faults()])
def test_a_fault_that_recurs_is_located(launch, way, part, step, rank, form):
    pytest.importorskip("transformers" if way == "trainer" else "json")
    flags = ["--max-restarts=3", "--start-method=fork"]
    flags += ["--preload=transformers.trainer"] * (way == "trainer")
    job = launch(2, *flags, PROGRAM, way, part, step, rank, form).finish(1)
    cause = job.summary["root_cause"]
    assert (cause["kind"], cause["step"], cause["rank"]) == ("not_finite", step, rank), job.stderr
    assert PLACES[part] in cause["detail"]
    assert line_of(part) in cause["detail"]
    assert cause["samples"] == samples_of(way, step, rank)
    assert job.summary["restarts"] == 1
    if part == "data":
        assert cause["detail"].endswith(f"the row of sample {cause['samples'][1]}")


@pytest.mark.parametrize(
    "way",
    [
        "ddp",
        pytest.param("fsdp2", marks=SLOW),
        pytest.param("compiled", marks=SLOW),
        pytest.param("trainer", marks=[SLOW, FRAMEWORKS]),
    ],
)
def test_a_fault_that_does_not_recur_leaves_the_bits_of_an_unbroken_run(launch, way):
    pytest.importorskip("transformers" if way == "trainer" else "json")
    part = "data" if way == "compiled" else "forward"
    unbroken = launch(2, PROGRAM, way, "none", 1, 0).finish(timeout=280)
    job = launch(2, "--max-restarts=1", PROGRAM, way, part, 12, 1, "nan", "once").finish()
    assert job.stderr.count("did not recur") == 1
    assert len(weights_of(job)) == 2
    assert weights_of(job) == weights_of(unbroken)


@pytest.mark.parametrize(
    ("way", "part"),
    [
        ("epochs", "data"),
        pytest.param("ddp", "forward", marks=SLOW),
        pytest.param("trainer", "forward", marks=[SLOW, FRAMEWORKS]),
    ],
)
def test_an_exception_that_repeats_names_its_samples_and_spends_no_more_restarts(launch, way, part):
    pytest.importorskip("transformers" if way == "trainer" else "json")
    job = launch(2, "--max-restarts=3", PROGRAM, way, part, 13, 1, "raise").finish(1)
    cause = job.summary["root_cause"]
    assert (cause["kind"], cause["step"], cause["rank"]) == ("exception", 13, 1)
    assert cause["samples"] == samples_of(way, 13, 1)
    assert "in step 13, with the samples " in job.stderr
    assert "at the same step 2 times in a row" in job.stderr
    assert job.summary["restarts"] == 1


def test_replay_finds_the_origin_in_an_ended_run_and_changes_none_of_its_files(
    launch, start, tmp_path
):
    named = {"FOLDER": str(tmp_path / "run0" / "mine")}
    job = launch(2, PROGRAM, "ddp", "forward", 12, 1, env=named).finish(1)
    assert "dtrain replay RUN" in job.stderr
    before = files_of(job.run_dir)
    replay = start(DTRAIN, "replay", job.run_dir, env=named).finish(1)
    assert "resuming after step" in replay.stdout
    assert "root cause: rank 1 " in replay.stderr
    assert f"made by aten.log at {line_of('forward')}" in replay.stderr
    assert "in step 12, " in replay.stderr
    assert files_of(job.run_dir) == before
    assert list((tmp_path / "tmp").glob("dtrain-*")) == []


@pytest.mark.parametrize("form", ["raise", pytest.param("nan", marks=SLOW)])
def test_replay_stops_in_the_debugger_and_says_when_the_step_passes(launch, start, form):
    job = launch(
        2, f"--max-restarts={int(form == 'nan')}", PROGRAM, "ddp", "forward", 12, 1, form
    ).finish(1)
    before = files_of(job.run_dir)
    replay = start(DTRAIN, "replay", "--debug", job.run_dir, stdin=subprocess.PIPE)
    replay.process.communicate(b"p 'seen', RANK, step, [*hidden.shape]\n" + b"continue\n" * 9)
    assert "('seen', 1, 12, [4, 16])" in replay.finish(1).stdout
    healed = start(DTRAIN, "replay", job.run_dir, env={"HEALED": "1"}).finish()
    assert "the failure of step 12 did not recur" in healed.stderr
    assert "weights" not in healed.stdout
    assert files_of(job.run_dir) == before


def test_replay_refuses_a_run_without_a_failing_step(shell, start):
    for script, status, words in [("true", 0, "it has succeeded"), ("false", 1, "Checkpointer")]:
        run = shell(1, script).finish(status).run_dir
        assert words in start(DTRAIN, "replay", run).finish(2).stderr


@SLOW
def test_replay_leaves_the_checkpoints_of_a_run_without_a_name_alone(start, tmp_path):
    job = start(
        DTRAIN, "launch", "--detach", "--nproc-per-node=2", PROGRAM, "ddp", "forward", 12, 1
    )
    job.process.wait()
    job.wait_until_nothing_is_left()
    (run,) = (tmp_path / "runs").iterdir()
    before = files_of(run), files_of(tmp_path / "checkpoints")
    replay = start(DTRAIN, "replay", run).finish(1)
    assert "resuming after step" in replay.stdout
    assert "in step 12, " in replay.stderr
    assert (files_of(run), files_of(tmp_path / "checkpoints")) == before
