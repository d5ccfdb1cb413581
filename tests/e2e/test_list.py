"""`dtrain list`."""

import json
import shutil

import pytest
from harness import DTRAIN, ROOT


@pytest.fixture
def listed(start, tmp_path):
    """The test's own runs, by name. Other jobs of this user may be running too."""

    def list_runs(*folders):
        lines = start(DTRAIN, "list", "--json", *folders).finish().stdout.splitlines()
        runs = [json.loads(line) for line in lines]
        return {r["run"]: r for r in runs if tmp_path in (tmp_path / r["run"]).parents}

    return list_runs


def test_runs_are_found_in_runs_in_temporary_folders_and_by_their_jobs(
    shell, start, listed, tmp_path
):
    shutil.copytree(ROOT / "tests/fixtures/run-v1", tmp_path / "runs/old")
    (tmp_path / "runs/report.html").touch()
    shell(2, "exit 3", "--max-restarts=1", run_dir=tmp_path / "runs/failed").finish(3)
    shell(1, "true", run_dir=tmp_path / "ended elsewhere").finish()
    shell(1, "sleep 1000", run_dir=tmp_path / "elsewhere").pid_of(0)
    passing = start(DTRAIN, "launch", "--no-python", "sh", "-c", "echo up; sleep 1000", "--token=x")
    passing.wait_for_output("up")
    (temporary,) = (str(path.relative_to(tmp_path)) for path in tmp_path.glob("tmp/dtrain-*"))

    runs = listed()
    assert {name: (r["state"], r["world_size"], r["restarts"]) for name, r in runs.items()} == {
        "runs/old": ("succeeded", 2, 0),
        "runs/failed": ("failed", 2, 1),
        "elsewhere": ("running", 1, 0),
        temporary: ("running", 1, 0),
    }
    assert [run["began"] for run in runs.values()] == sorted(run["began"] for run in runs.values())
    assert [runs["runs/old"][key] for key in ("name", "command", "step")] == ["fixture", None, 2]
    assert runs[temporary]["command"] == "sh -c 'echo up; sleep 1000' --token=***"

    assert ": running" in start(DTRAIN, "status", temporary).finish().stdout
    assert start(DTRAIN, "stop", temporary).finish().stdout == f"{temporary}: ended\n"
    assert "--resume" not in passing.finish(143).stderr
    assert temporary not in listed()


def test_an_operand_is_a_run_or_a_folder_of_runs(shell, start, listed, tmp_path):
    for name in ("sweep/a", "sweep/b\x1b[2J\u202e", "c"):
        shell(1, "true", run_dir=tmp_path / name).finish()
    (tmp_path / "c/throughput.jsonl").write_text('{"step": 5}\n{"step": 123}\n{"step": 4')
    assert list(listed("sweep", "c", "./sweep/a/")) == ["sweep/a", r"sweep/b\x1b[2J\u202e", "c"]

    job = start(DTRAIN, "list", "c", "absent").finish()
    header, row = (line.split() for line in job.stdout.splitlines())
    assert header == ["RUN", "STATE", "BEGAN", "TIME", "RANKS", "STEP", "RESTARTS", "COMMAND"]
    assert row[:2] + row[6:] == ["c", "succeeded", "1", "123", "0", "bash", "-c", "true"]
    assert "skipping 'absent'" in job.stderr
    assert "not a directory" in start(DTRAIN, "list", "absent").finish(2).stderr
    assert "no runs were found" in start(DTRAIN, "list", "tmp").finish().stderr


@pytest.mark.parametrize(("sampled", "shown"), [(688, 720), (721, 720), (730, 730)])
def test_an_ended_run_without_metrics_shows_its_last_step(shell, listed, tmp_path, sampled, shown):
    run = tmp_path / "runs/ended"
    shell(1, "true", run_dir=run).finish()
    with (run / "events.jsonl").open("a") as events:
        print(json.dumps({"event": "checkpoint_saved", "step": 720}), file=events)
    (run / "throughput.jsonl").write_text(json.dumps({"step": sampled}) + "\n")
    assert listed()["runs/ended"]["step"] == shown
