"""Trainings keep apart, and leave the user's files alone. The oracle is the plain script."""

import re
import shutil
import signal
import sys
import textwrap

import dtrain
import pytest
from checkpoints import content_of, saved_steps
from harness import DTRAIN, ROOT, read_json_lines
from tracked import needing

PRELUDE = """
import os, sys, time, torch, dtrain
ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
torch.manual_seed(0)
def die_at(place):
    if f"{place}@{ATTEMPT}" in os.environ.get("DIE_AT", "").split():
        os.kill(os.getpid(), 9)
def train(name, model=None, lr=0.1, within=lambda step: None, **options):
    model = model or torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    count = int(os.environ.get("STEPS", 8))
    steps = range(1, count + 1)
    if "PLAIN" not in os.environ:
        state = {"model": model, "optimizer": optimizer}
        steps = dtrain.Checkpointer(state, **{"every_steps": 1, **options}).steps(count)
    for step in steps:
        die_at(f"{name}:{step}")
        (model(torch.randn(8, 4)) - 1).pow(2).mean().backward()
        optimizer.step(), optimizer.zero_grad()
        if "PLAIN" not in os.environ:
            dtrain.log({str(name): step})
        if within(step):
            break
    print("result", name, model.weight.tolist())
    return model
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
        return "train.py"

    return write


@pytest.fixture
def plain(start):
    return lambda *words, **env: start(sys.executable, *words, env={"PLAIN": "1", **env}).finish()


def results(*jobs):
    return dict(re.findall(r"result (\S+) (.*)", "".join(job.stdout for job in jobs)))


def logged(folder):
    """The names and steps in each file of metrics."""
    return {
        str(file.parent.relative_to(folder)): [
            (*(line.keys() - {"split", "step", "time"}), line["step"])
            for line in read_json_lines(file)
        ]
        for file in folder.rglob("metrics.jsonl")
    }


def lines_of(name, count=8):
    return [(name, step) for step in range(1, count + 1)]


SEVERAL = {
    "folds": "for fold in 'abc': train(fold)",
    "skipped_folds": """
        for fold in "abc":
            torch.manual_seed(ord(fold))
            if "PLAIN" in os.environ or not os.path.exists(f"done-{fold}"):
                train(fold)
                "PLAIN" in os.environ or open(f"done-{fold}", "w")
    """,
    "phases": "train('c', train('b', train('a'), lr=0.01), lr=0.02)",
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_each_training_of_a_script_resumes_exactly_with_its_own_metrics(
    launch, script, plain, kind
):
    file = script(SEVERAL[kind])
    flags = ["--max-restarts=2", "--start-method=fork"]
    job = launch(1, *flags, file, env={"DIE_AT": "b:5@0 c:1@1"}).finish()
    assert job.summary["restarts"] == 2
    assert "resuming after step 4" in job.stdout
    assert results(job) == results(plain(file))
    assert logged(job.run_dir) == {
        ".": lines_of("a"),
        "checkpoints-2": lines_of("b"),
        "checkpoints-3": lines_of("c"),
    }
    last = dtrain.load(job.run_dir)["model"]["weight"].tolist()
    assert str(last) == results(job)["c"]


def test_a_restart_does_not_guess_between_trainings_that_look_alike(launch, script):
    source = """
        torch.seed()
        names = ["a", "b"]
        while names:
            train(names.pop(0))
    """
    flags = ["--max-restarts=3", "--start-method=fork"]
    job = launch(1, *flags, script(source), env={"DIE_AT": "b:5@0"}).finish(1)
    assert "give each Checkpointer its own with folder=" in job.summary["root_cause"]["detail"]
    assert job.summary["restarts"] == 1


@pytest.mark.parametrize("_", [pytest.param("hydra", marks=needing("hydra"))])
def test_each_job_of_hydras_multirun_resumes_exactly(launch, script, plain, _):
    source = """
        import hydra
        @hydra.main(version_base=None)
        def main(config):
            torch.manual_seed(0)
            train(config.rate, lr=config.rate)
        main()
    """
    words = [script(source), "--multirun", "+rate=0.1,0.01,0.02"]
    job = launch(1, "--max-restarts=1", *words, env={"DIE_AT": "0.01:5@0"}).finish()
    assert "resuming after step 4" in job.stdout
    assert len(results(job)) == 3
    assert results(job) == results(plain(*words))


def test_a_notebooks_second_call_trains_and_an_interrupted_one_goes_on(start, tmp_path, plain):
    cells = """
        def stop(step):
            if step == 3: os.kill(os.getpid(), 2)
        def cell(name, within=lambda step: None):
            torch.manual_seed(0)
            try: train(name, within=within)
            except SystemExit as stopped: print("stopped with", stopped.code)
    """
    source = PRELUDE + textwrap.dedent(cells)
    lines = [f"exec({source!r})", "cell(name, within)", "cell(name, within)", "cell(name, within)"]
    lines.insert(1, "name, within = 'a', stop")
    lines.insert(3, "within = lambda step: None")
    lines.insert(5, "name = 'b'")
    (tmp_path / "cells").write_text("\n".join(lines) + "\n")
    with (tmp_path / "cells").open() as typed:
        job = start(sys.executable, "-i", stdin=typed).finish()
    assert re.findall("stopped with 130|resuming after", job.stdout) == [
        "stopped with 130",
        "resuming after",
    ]
    expected = results(plain("-c", source + "cell('a')"))["a"]
    assert results(job) == {"a": expected, "b": expected}
    assert logged(tmp_path) == {".": lines_of("a"), "checkpoints-2": lines_of("b")}


def test_two_commands_in_one_directory_each_go_on_whatever_the_output_flags(
    start, script, plain, tmp_path
):
    file = script("train(sys.argv[1], lr=float(sys.argv[1]))")

    def run(rate, *flags, status=0, **env):
        return start(DTRAIN, "launch", *flags, file, rate, env=env).finish(status)

    run("0.1", status=137, DIE_AT="0.1:4@0")
    other = run("0.2", "--redirects=1", status=137, DIE_AT="0.2:6@0")
    assert "so this one starts afresh in 'checkpoints-2'; to continue that one" in other.stderr
    jobs = [run("0.1", "--tee=3"), run("0.2", "--log-dir=logs")]
    assert [re.search(r"resuming after step (\d)", job.stdout)[1] for job in jobs] == ["3", "5"]
    assert results(*jobs) == results(plain(file, "0.1"), plain(file, "0.2"))
    assert "nothing is left to do" in run("0.2").stderr
    assert (tmp_path / "checkpoints-2" / "step-00000008").is_dir()


def test_reading_the_default_folder_after_being_moved_out_of_it_is_pointed_out(start, script):
    file = script("train('a'); dtrain.load('checkpoints')")
    first, second = (start(sys.executable, file, word).finish() for word in "xy")
    assert "warning" not in first.stderr
    assert "this program's own are in 'checkpoints-2'" in second.stderr


WAITS = """
    def wait(step):
        print("waiting", flush=True)
        while step == 3 and "WAITS" in os.environ and not os.path.exists("go"):
            time.sleep(0.01)
    train("a", within=wait, folder=os.environ.get("FOLDER"))
"""


@pytest.mark.parametrize("folder", [None, "named"])
def test_a_folder_has_one_job_at_a_time_and_a_dead_one_does_not_keep_it(start, script, folder):
    command = [DTRAIN, "launch", "--max-restarts=1", "--no-standby", script(WAITS)]
    first = start(*command, env={"WAITS": "1", "FOLDER": folder})
    first.wait_for_output("waiting", 3)
    second = start(*command, env={"FOLDER": folder}).finish(1)
    assert "another job is writing checkpoints to" in second.stderr
    assert "restart 1" not in second.stderr
    first.signal(signal.SIGKILL)
    first.wait_until_nothing_is_left()
    assert "resuming after step" in start(*command, env={"FOLDER": folder}).finish().stdout


def test_a_lock_from_another_machine_counts_for_as_long_as_its_job_lives(start, script):
    # A process in a namespace of its own cannot be seen, as one on another machine cannot.
    elsewhere = ["unshare", "-rpf", "--mount-proc", "--kill-child"]
    if start(*elsewhere, "true").process.wait() != 0:
        pytest.skip("needs pid namespaces")
    command = [DTRAIN, "launch", script(WAITS)]
    first = start(*elsewhere, *command, env={"WAITS": "1"})
    first.wait_for_output("waiting", 3)
    assert "another job is writing checkpoints to" in start(*command).finish(1).stderr
    first.signal(signal.SIGKILL)
    first.wait_until_nothing_is_left()
    assert "resuming after step" in start(*command).finish().stdout


def test_a_users_files_stay_even_if_they_have_our_names(start, script, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"run": "yesterday", "step": 900, "accuracy": 0.9}\n')
    for name in ("step-5", "step-00000002", "step-00000008", "best"):
        (tmp_path / "checkpoints" / name).mkdir(parents=True)
        (tmp_path / "checkpoints" / name / "model.pt").write_text(name)
    (tmp_path / "checkpoints" / "step-00000002" / "manifest.json").write_text('{"mine": true}')
    command = [DTRAIN, "launch", script("train('a', keep=1)")]
    before = content_of(tmp_path)
    start(*command, env={"DIE_AT": "a:3@0"}).finish(137)
    job = start(*command).finish()
    assert "resuming after step 2" in job.stdout
    assert before.items() <= content_of(tmp_path).items()
    assert "step-00000008.dtrain" in job.stderr
    assert len(read_json_lines(tmp_path / "metrics.dtrain.jsonl")) == 8
    assert str(dtrain.load(tmp_path)["model"]["weight"].tolist()) == results(job)["a"]


def test_a_run_resumes_from_its_checkpoints_alone(launch, script, plain, tmp_path):
    file = script("train('a')")
    first = launch(1, file, env={"STEPS": "4"}).finish()
    shutil.copytree(first.run_dir / "checkpoints", tmp_path / "new" / "checkpoints")
    job = launch(1, "--resume", file, run_dir=tmp_path / "new").finish()
    assert "resuming after step 4" in job.stdout
    assert results(job) == results(plain(file))


def test_the_worker_resumes_from_its_checkpoints_alone(launch, start, config, tmp_path):
    first = launch(1, config, "train.epochs=1").finish()
    shutil.copytree(first.run_dir / "checkpoints", tmp_path / "new" / "checkpoints", symlinks=True)
    job = start(DTRAIN, "launch", "--resume", "new", "train.epochs=2").finish()
    assert "resuming after step 8" in job.stdout


@pytest.mark.parametrize(
    "words",
    [
        ["launch", "--run-dir", "s3://bucket/run", "--no-python", "true"],
        ["launch", "--log-dir", "gs://bucket/logs", "--no-python", "true"],
        ["launch", "--resume", "s3://bucket/run"],
        ["status", "s3://bucket/run"],
    ],
)
def test_a_url_is_not_taken_for_a_folder(start, tmp_path, words):
    assert re.search("a URL.*mount|mount.*a URL", start(DTRAIN, *words).finish(2).stderr)
    assert list(tmp_path.glob("*:")) == []


def test_a_restart_ends_at_a_break_and_a_resume_goes_on(launch, script, plain):
    source = """
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer})
        for step in range(1, 10) if "PLAIN" in os.environ else checkpoints.steps(9):
            model(torch.randn(4)).backward(), optimizer.step(), optimizer.zero_grad()
            if step == int(os.environ.get("BREAK", 4)):
                break
        "PLAIN" in os.environ or checkpoints.save()
        die_at("evaluation")
        print("result a", model.weight.tolist())
    """
    file = script(source)
    job = launch(1, "--max-restarts=1", file, env={"DIE_AT": "evaluation@0"}).finish()
    assert (job.summary["restarts"], saved_steps(job)) == (1, [4])
    assert results(job) == results(plain(file))
    resumed = launch(1, "--resume", run_dir=job.run_dir).finish()
    assert results(resumed) == results(plain(file, BREAK="9"))


def test_a_job_whose_last_checkpoint_is_lost_fails_unless_room_is_made(
    launch, script, runs, start, status
):
    source = """
        def fill(step):
            if step == 2:
                os.system("cat /dev/zero > runs/filler 2>/dev/null")
        folder = os.path.abspath("runs/checkpoints")
        if sys.argv[1] == "freed":
            log = os.environ["DTRAIN_RUN_DIR"] + "/events.jsonl"
            wait = f"until grep -q 'checkpoint_lost.*step.:8' {log}; do sleep 0.05; done"
            os.system(f"({wait}; rm runs/filler) &")
        train("a", within=fill, every_steps=4, folder=folder)
    """
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none runs && exec "$@"', "-"]
    full, freed = (launch(1, script(source), word, prefix=small) for word in ("full", "freed"))
    assert 8 not in [lost["step"] for lost in freed.finish().summary["lost_saves"]]
    assert freed.events("checkpoint_lost")[-1]["step"] == 8
    assert full.finish(1).summary["root_cause"]["kind"] == "checkpoint_lost"
    lost = full.summary["lost_saves"]
    assert [one["step"] for one in lost] == [4, 8]
    assert status(full.run_dir)["lost_saves"] == lost
    assert lost[-1]["detail"] in start(DTRAIN, "status", full.run_dir).finish().stdout


def test_a_folder_of_an_earlier_release_is_adopted_only_by_a_training_that_fits(
    start, script, tmp_path
):
    first = start(sys.executable, script("train('a')"), env={"STEPS": "4"}).finish()
    (tmp_path / "checkpoints" / ".dtrain-owner.json").unlink()
    misfit = start(sys.executable, script("train('a', torch.nn.Linear(4, 2))"), "wide").finish()
    assert "starts afresh in 'checkpoints-2'" in misfit.stderr
    assert "resuming" not in first.stdout + misfit.stdout
    assert "resuming after step 4" in start(sys.executable, script("train('a')")).finish().stdout


def test_a_run_with_version_1_of_the_owners_still_opens(launch, plain, tmp_path):
    shutil.copytree(ROOT / "tests" / "fixtures" / "trainings-v1", tmp_path, dirs_exist_ok=True)
    job = launch(1, "--resume", "folds.py", run_dir=tmp_path / "run").finish()
    assert re.findall(r"resuming after step (\d)", job.stdout) == ["3", "2"]
    assert results(job) == results(plain("folds.py"))
