"""--track and `dtrain track`, with a real MLflow server, and with W&B and ClearML offline."""

import contextlib
import json
import signal

import pytest
from ecosystems import ONLY_LOOPBACK, needs, variables_of
from harness import DTRAIN, PROGRAMS, ROOT, SMOKE
from trackers import PYTHON, URI, Mlflow, read_clearml, read_wandb

pytestmark = needs("trackers")
SCRIPT = PROGRAMS / "with_tracker.py"
SECRETS = ["hunter2hunter2", "s3cr3t-t0ken", "opensesame99"]
RELAY = """
import socket, threading
def copy(source, sink):
    while block := source.recv(65536):
        sink.sendall(block)
    sink.shutdown(socket.SHUT_WR)
listener = socket.create_server(("127.0.0.1", {port}))
print("listening", flush=True)
while {answers}:
    ends = listener.accept()[0], socket.create_connection(("127.0.0.1", 5000))
    for pair in ends, ends[::-1]:
        threading.Thread(target=copy, args=pair).start()
threading.Event().wait()
"""


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with contextlib.closing(Mlflow(tmp_path_factory.mktemp("mlflow"))) as server:
        server.wait_until_ready()
        yield server


@pytest.fixture
def online(mlflow, tmp_path):
    """The options of a command that can reach the server, with an experiment of its own."""

    def options(**more):
        place = {"MLFLOW_TRACKING_URI": URI, "MLFLOW_EXPERIMENT_NAME": tmp_path.name}
        return {"prefix": mlflow.prefix, "env": variables_of("trackers", **{**place, **more})}

    return options


@pytest.fixture
def offline(tmp_path):
    def options(**more):
        folders = {"HOME": str(tmp_path / "home"), "CLEARML_CACHE_DIR": str(tmp_path / "clearml")}
        return {"prefix": ONLY_LOOPBACK, "env": variables_of("trackers", **folders, **more)}

    return options


@pytest.fixture
def track(start):
    return lambda *words, prefix, env: start(*prefix, DTRAIN, "track", *words, env=env)


def files_with_a_secret(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path.name for path in files if any(one.encode() in path.read_bytes() for one in SECRETS)
    }


def test_the_worker_is_one_run_across_a_resume(launch, mlflow, online, track, tmp_path):
    job = launch(2, "--track=mlflow", SMOKE, "train.epochs=1", **online()).finish()
    assert "mlflow has the run" in job.stderr
    launch(2, "--resume", "train.epochs=2", run_dir=job.run_dir, **online()).finish()
    assert mlflow.artifacts(mlflow.runs(tmp_path.name)[0]) == []
    track(job.run_dir, "MLflow", "--weights", **online()).finish()
    (run,) = mlflow.runs(tmp_path.name)
    assert (run["status"], run["run_name"], run["tags"]["dtrain.status"]) == (
        "FINISHED",
        "run0",
        "succeeded",
    )
    assert (run["params"]["train.epochs"], run["tags"]["changed.train.epochs"]) == ("1", "2")
    for split in ("train", "test"):
        logged = [(line["step"], line["loss"]) for line in job.metrics(split)]
        assert mlflow.curve(run, f"{split}/loss") == logged
    for name in ("model.safetensors", "model.json"):
        assert mlflow.artifact(run, name) == (job.run_dir / name).read_bytes()


def test_a_script_that_logs_itself_shares_the_run_and_no_curve_goes_back(
    launch, mlflow, online, tmp_path
):
    place = f"own {tmp_path.name}"
    options = online(FAULT="kill", OWN_TRACKER="mlflow", OWN_PLACE=place)
    job = launch(
        2, "--track=mlflow", "--max-restarts=1", SCRIPT, "--waits", "--lr", "0.1", **options
    )
    job.wait_for(
        lambda: [r["metrics"].get("train/loss") for r in mlflow.runs(place)] == [6], "step 6"
    )
    (tmp_path / "go").touch()
    job.finish()
    (run,) = mlflow.runs(place)
    assert mlflow.runs(tmp_path.name) == []
    expected = [(step, step + (step > 6) / 2) for step in range(1, 11)]
    assert mlflow.curve(run, "train/loss") == mlflow.curve(run, "own") == expected
    assert (
        run["params"]["args.lr"],
        run["params"]["began_in"],
        run["tags"]["changed.began_in"],
    ) == ("0.1", "0", "1")
    assert (run["status"], run["tags"]["dtrain.restarts"]) == ("FINISHED", "1")
    assert "attempt 0: rank 1" in run["tags"]["dtrain.failures"]

    launch(
        2, "--track=mlflow", "--resume", "--no-python", "true", run_dir=job.run_dir, **options
    ).finish()
    (run,) = mlflow.runs(place)
    assert (run["tags"]["dtrain.attempts"], run["tags"]["dtrain.restarts"]) == ("3", "1")


def test_ranks_that_come_late_to_the_tracker_join_the_run(python, mlflow, online, tmp_path):
    source = """
        import os, time, dtrain, mlflow
        dtrain.log({"a (b)": 1, "nan": float("nan")})
        while not os.path.exists("go"):
            time.sleep(0.01)
        client = mlflow.MlflowClient()
        client.log_metric(client.create_run("0").info.run_id, "rank" + os.environ["RANK"], 1)
    """
    job = python(2, source, "--track=mlflow", **online())
    job.wait_for_output("mlflow has 'train/a (b)' as 'train/a _b_'")
    (tmp_path / "go").touch()
    job.finish()
    (run,) = mlflow.runs(tmp_path.name)
    assert run["metrics"] == {"train/a _b_": 1, "train/nan": "NaN", "rank0": 1, "rank1": 1}


def test_a_pythons_final_weights_are_sent_whole(python, mlflow, online, tmp_path):
    import safetensors.torch
    import torch

    source = """
        import dtrain, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        encoder = torch.nn.Conv2d(3, 4, (2, 5)).to(memory_format=torch.channels_last)
        head = torch.nn.Linear(4, 5)
        both = torch.nn.ModuleDict({"encoder": encoder, "head": head})
        torch.save(both.state_dict(), f"{dist.get_rank()}.pt")
        fully_shard(head)
        state = {"encoder": encoder, "head": head, "optimizer": torch.optim.SGD(head.parameters())}
        list(dtrain.Checkpointer(state).steps(2))
    """
    job = python(2, source, "--track=mlflow", "--track-weights", **online()).finish()
    (run,) = mlflow.runs(tmp_path.name)
    sent = safetensors.torch.load(mlflow.artifact(run, "model.safetensors"))
    torch.testing.assert_close(sent, dict(torch.load(tmp_path / "0.pt")), rtol=0, atol=0)
    assert list(job.run_dir.rglob("model.safetensors")) == []


def test_a_failed_job_sends_its_verdict_and_no_secret(start, mlflow, online, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys; raise OSError(sys.argv, os.environ['MY_KEY'])"
    )
    flags = ["--track=mlflow", f"--env=MLFLOW_TRACKING_PASSWORD={SECRETS[0]}"]
    options = online(MY_KEY=SECRETS[1], MLFLOW_TRACKING_USERNAME="me")
    start(
        *mlflow.prefix,
        DTRAIN,
        "launch",
        *flags,
        "train.py",
        "--login",
        SECRETS[1],
        "--api-key",
        SECRETS[2],
        env=options["env"],
    ).finish(1)
    (run,) = mlflow.runs(tmp_path.name)
    assert (run["status"], run["params"]["args.api-key"]) == ("FAILED", "***")
    assert "rank 0" in run["tags"]["dtrain.root_cause"]
    assert run["tags"]["dtrain.run_dir"].startswith(str(tmp_path))
    assert "OSError" in run["tags"]["dtrain.root_cause"]
    assert files_with_a_secret(mlflow.folder) == set()
    (run_dir,) = tmp_path.glob("runs/train-*")
    assert files_with_a_secret(run_dir / "tracking") == set()
    assert SECRETS[0] not in (run_dir / "command.yaml").read_text()


def test_a_server_that_is_down_is_warned_of_once_and_catches_up(
    launch, start, mlflow, online, tmp_path
):
    uri = f"http://me:{SECRETS[0]}@127.0.0.1:5001"
    job = launch(1, "--track=mlflow", SCRIPT, "--waits", **online(MLFLOW_TRACKING_URI=uri))
    job.wait_for_output("warning: cannot send the run to mlflow")
    start(*mlflow.prefix, PYTHON, "-c", RELAY.format(port=5001, answers=True))
    job.wait_for(
        lambda: [r["metrics"] for r in mlflow.runs(tmp_path.name)] == [{"train/loss": 6}], "step 6"
    )
    job.signal(signal.SIGTERM)
    assert job.finish(143).stderr.count("warning") == 1
    assert SECRETS[0] not in job.stderr
    assert mlflow.runs(tmp_path.name)[0]["status"] == "KILLED"


def test_a_server_that_hangs_holds_up_nothing(launch, start, mlflow, online, track, tmp_path):
    start(*mlflow.prefix, PYTHON, "-c", RELAY.format(port=5002, answers=False)).wait_for_output(
        "listening"
    )
    job = launch(1, "--track=mlflow", SCRIPT, **online(MLFLOW_TRACKING_URI="http://127.0.0.1:5002"))
    job.wait_for(lambda: job.events("job_finished"), "the end of the training")
    assert (job.finish().stderr.count("warning"), "dtrain track run0 mlflow" in job.stderr) == (
        1,
        True,
    )
    track(job.run_dir, "mlflow", **online()).finish()
    assert len(mlflow.curve(*mlflow.runs(tmp_path.name), "train/loss")) == 10


def test_a_run_of_the_first_format_and_notes_of_the_first_format(start, offline, track, tmp_path):
    import shutil

    run = shutil.copytree(ROOT / "tests" / "fixtures" / "run-v1", tmp_path / "old")
    shutil.copytree(ROOT / "tests" / "fixtures" / "tracking-v1", run / "tracking")
    track(run, "wandb", **offline()).finish()
    found = read_wandb(tmp_path)
    assert (set(found["ids"]), set(found["projects"])) == ({"0123456789abcdef"}, {"earlier"})
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    later = [line["step"] for line in lines if line["split"] == "train" and line["step"] > 1]
    assert [row["step"] for row in found["history"] if "train/loss" in row] == later != []


@pytest.mark.parametrize("own", [False, True], ids=["alone", "beside_the_script"])
def test_wandb_has_one_run(launch, offline, track, tmp_path, own):
    more = {"OWN_TRACKER": "wandb", "OWN_PLACE": "mine"} if own else {}
    options = offline(FAULT="kill", WANDB_API_KEY=SECRETS[0] * 3, **more)
    job = launch(
        2, "--track=wandb", "--track-weights", "--max-restarts=1", SCRIPT, "--lr=0.1", **options
    ).finish()
    assert "no weights were sent" in job.stderr
    (job.run_dir / "model.pt").write_text("weights")
    track(job.run_dir, "wandb", "--weights", **options).finish()
    found = read_wandb(tmp_path)
    assert set(found["ids"]) == {(job.run_dir / "run.id").read_text().strip()}
    assert set(found["projects"]) == {"mine" if own else "dtrain"}
    name = "dtrain/train/loss" if own else "train/loss"
    assert [row["step"] for row in found["history"] if name in row] == [*range(1, 11)]
    assert any("own" in row for row in found["history"]) == own
    assert (found["config"]["args.lr"], found["files"]) == ("0.1", ["model.pt"])
    assert (found["summary"]["dtrain.status"], found["summary"]["dtrain.restarts"]) == (
        "succeeded",
        1,
    )
    assert files_with_a_secret(tmp_path) == set()


@pytest.mark.parametrize("own", [False, True], ids=["alone", "beside_the_script"])
def test_clearml_has_one_task(launch, offline, track, tmp_path, own):
    more = {"OWN_TRACKER": "clearml", "OWN_PLACE": "mine"} if own else {}
    options = offline(FAULT="kill", CLEARML_API_SECRET_KEY=SECRETS[0], **more)
    # ClearML's own handler of SIGTERM can hang.
    flags = ["--track=clearml", "--max-restarts=1", "--shutdown-timeout=2"]
    job = launch(2, *flags, SCRIPT, "--lr=0.1", **options).finish()
    (job.run_dir / "model.safetensors").write_text("weights")
    track(job.run_dir, "clearml", "--weights", **options).finish()
    found = read_clearml(tmp_path)
    assert (found["task"]["project_name"], found["task"]["name"]) == (
        ("mine", "mine") if own else ("dtrain", "run0")
    )
    assert [one["iter"] for one in found["events"] if one["metric"] == "loss"] == [*range(1, 11)]
    assert any(one["metric"] == "own" for one in found["events"]) == own
    wanted = {"config/args.lr": "0.1", "dtrain/status": "succeeded", "dtrain/restarts": "1"}
    assert wanted.items() <= found["values"].items()
    assert [name.rpartition("/")[2] for name in found["files"]] == ["model.safetensors"]
    assert files_with_a_secret(tmp_path) == set()


def test_a_script_on_another_host_finds_the_run_and_takes_it_over_late(start, offline, tmp_path):
    (tmp_path / "ssh").write_text(
        '#!/bin/sh\nexec env -i DTRAIN_TEST_JOB=$DTRAIN_TEST_JOB HOME=$HOME sh -c "$2"'
    )
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / "train.py").write_text(
        "import dtrain, os, time, wandb\n"
        "dtrain.log(loss=1, step=1)\n"
        "while not os.path.exists('run/tracking/wandb-sent.json'): time.sleep(0.01)\n"
        "assert 'WANDB_API_KEY' not in os.environ\n"
        "wandb.init(project='mine', settings={'x_disable_stats': True}).log({'own': 1})\n"
        "dtrain.log(loss=2, step=2)\n"
    )
    flags = [
        "--track=wandb",
        "-H",
        "far:1",
        "--ssh-command=./ssh",
        "--master-addr=127.0.0.1",
        "--run-dir=run",
    ]
    environment = offline(WANDB_API_KEY=SECRETS[0])["env"]
    start(*ONLY_LOOPBACK, DTRAIN, "launch", *flags, "train.py", env=environment).finish()
    found = read_wandb(tmp_path)
    assert (len(set(found["ids"])), set(found["projects"])) == (1, {"dtrain"})
    assert [row["step"] for row in found["history"] if "train/loss" in row] == [1, 2]
    assert any("own" in row for row in found["history"])
