"""A run outlives its disk in an object store."""

import json
import os
import random
import shutil
import signal
import time

import dtrain
import pytest
import stores
import torch
from fleet import Fleet
from harness import DTRAIN, ROOT, SMOKE, read_json_lines
from safetensors.torch import load_file
from workloads import ONE_THREAD

SLOW = pytest.mark.slow
S3 = pytest.param(
    "s3", marks=[SLOW, pytest.mark.skipif(bool(stores.why_no_s3()), reason=str(stores.why_no_s3()))]
)
OFTEN = [SMOKE, "checkpoint.every_steps=50", "train.log_every=10"]
ENDLESS = [*OFTEN, "train.epochs=100000"]
FROZEN = """
    import os, sys, dtrain, torch
    torch.manual_seed(0)
    frozen = torch.nn.Linear(600, 600).requires_grad_(False)
    model = torch.nn.Sequential(frozen, torch.nn.Linear(600, 1))
    optimizer = torch.optim.Adam(model[1].parameters())
    state = {"model": model, "optimizer": optimizer}
    for step in dtrain.Checkpointer(state, keep_every=10).steps(int(os.environ["STEPS"])):
        loss = model(torch.randn(4, 600)).square().mean()
        loss.backward(); optimizer.step(); optimizer.zero_grad()
        dtrain.log(loss=loss)
"""


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    with stores.seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture(params=["file", S3])
def store(request, tmp_path):
    if request.param == "file":
        return stores.Folder(tmp_path / "bucket" / "run")
    return stores.Bucket(request.getfixturevalue("s3_port"))


@pytest.fixture
def mirrored(launch, store, tmp_path):
    def launch_job(*arguments, ranks=2, run="run", env=None):
        flags = [f"--mirror={store.url}", *arguments]
        return launch(ranks, *flags, run_dir=tmp_path / run, env={**store.env, **(env or {})})

    return launch_job


def mirrored_step(job):
    file = job.run_dir / "mirror.json"
    saves = json.loads(file.read_text())["checkpoints"] if file.exists() else []
    return max((one["step"] for one in saves), default=0)


def preempt(job):
    job.clean_up()
    job.wait_until_nothing_is_left()
    shutil.rmtree(job.run_dir, ignore_errors=True)


def outcome_of(job):
    lines = read_json_lines(job.run_dir / "metrics.jsonl")
    weights = {
        name: one.tolist() for name, one in load_file(job.run_dir / "model.safetensors").items()
    }
    return weights, [(one["split"], one["step"], one["loss"]) for one in lines]


def test_random_preemptions_with_a_wiped_disk_change_no_bit(launch, mirrored, store):
    kills = int(os.environ.get("DTRAIN_TEST_LOSSES", "3"))
    choose = random.Random(int(os.environ.get("DTRAIN_TEST_SEED", "1")))
    store.fs.pipe_file(f"{store.root}/files/notes.txt", b"mine")
    arguments, resumed = [*OFTEN, "train.epochs=40"], 0
    expected = outcome_of(launch(2, *arguments).finish())
    while kills:
        job = mirrored("--resume", *arguments)
        # Some kills come at the start, and the others while a later checkpoint is on its way.
        if kills % 4:
            job.wait_for(
                lambda job=job: mirrored_step(job) or job.process.poll() == 0, "a checkpoint"
            )
        time.sleep(choose.uniform(0, 0.9))
        kills -= job.process.poll() is None
        resumed += "resuming after step" in job.stdout
        if job.process.poll() is not None:
            assert outcome_of(job.finish()) == expected
            store.fs.rm([f"{store.root}/{key}" for key in store.listing() if "notes" not in key])
        preempt(job)
    job = mirrored("--resume", *arguments).finish()
    assert resumed or "resuming after step" in job.stdout
    assert outcome_of(job) == expected
    assert "files/notes.txt" in store.listing()
    assert sum(key.endswith("manifest.json") for key in store.listing()) <= 3


def test_python_goes_on_from_the_mirror_which_has_its_history_and_what_is_frozen_once(
    python, start, store, tmp_path, monkeypatch
):
    def train(steps, *flags, run="run"):
        env = {**store.env, "STEPS": str(steps)}
        return python(1, FROZEN, *flags, run_dir=tmp_path / run, env=env).finish()

    flags = [f"--mirror={store.url}", "--resume"]
    preempt(train(25, *flags))
    job, unbroken = train(35, *flags), train(35, run="unbroken")
    assert "resuming after step 25" in job.stdout
    assert [one["loss"] for one in job.metrics("train")] == [
        one["loss"] for one in unbroken.metrics("train")
    ]
    assert sum(".frozen-" in key for key in store.listing()) == 1
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    for ours, theirs in [("", ""), ("@10", "/checkpoints/step-00000010")]:
        loaded = dtrain.load(store.url + ours, only="model")
        torch.testing.assert_close(
            loaded, dtrain.load(f"{unbroken.run_dir}{theirs}", only="model"), rtol=0, atol=0
        )
    for place in (store.url, job.run_dir):
        listed = start(DTRAIN, "checkpoints", "--json", place).finish().stdout.splitlines()
        assert {10, 20, 30, 35} <= {one["step"] for one in map(json.loads, listed) if one["mirror"]}
    fork = python(
        1, FROZEN, f"--fork-from={job.run_dir}@10", env={**store.env, "STEPS": "35"}
    ).finish()
    assert "resuming after step 10" in fork.stdout
    assert [one["loss"] for one in fork.metrics("train")] == [
        one["loss"] for one in job.metrics("train")
    ]
    assert not (fork.run_dir / "mirror.json").exists()


@pytest.mark.parametrize("reaches_store", [True, False])
def test_each_node_uploads_its_own_files_or_else_the_owner_does(
    start, launch, tmp_path, reaches_store
):
    bucket, arguments = tmp_path / "bucket", [ONE_THREAD, *OFTEN, "train.epochs=10"]
    bucket.mkdir()
    fleet = Fleet(start, tmp_path, f"--mirror=file://{bucket}", *arguments)
    owner = fleet.add()
    owner.wait_for(lambda: owner.events("node_joined"), "the coordinator")
    # A file's mode tells which node wrote it.
    hidden = "" if reaches_store else f"mount -t tmpfs none {bucket} && "
    other = fleet.add(prefix=["unshare", "-rm", "sh", "-c", hidden + 'umask 77 && exec "$@"', "-"])
    other.finish()
    step = mirrored_step(owner.finish())
    files = bucket.glob(f"files/*/run/checkpoints/step-{step:08}/rank-*")
    is_others = {one.name[:10]: one.stat().st_mode & 0o44 == 0 for one in files}
    assert is_others == {"rank-00000": False, "rank-00001": reaches_store}
    assert not (other.run_dir / ".dtrain-outbox").exists()
    resumed = launch(2, "--resume", f"--mirror=file://{bucket}", *arguments).finish()
    assert outcome_of(resumed) == outcome_of(launch(2, *arguments).finish())


def test_a_stop_sends_the_last_step_and_status_shows_it(mirrored, status):
    job = mirrored(*ENDLESS)
    job.wait_for(lambda: mirrored_step(job), "a checkpoint")
    assert 0 <= status(job.run_dir)["mirror"]["age_seconds"] < 60
    job.signal(signal.SIGTERM)
    last = job.finish(143).events("checkpoint_saved")[-1]["step"]
    assert status(job.run_dir)["mirror"]["step"] == last
    preempt(job)
    assert "add --resume" in mirrored(*ENDLESS).finish(2).stderr
    mirrored("--resume", *ENDLESS).wait_for_output(f"resuming after step {last} of")


def test_a_live_owner_keeps_its_mirror(mirrored):
    first = mirrored(*ENDLESS, ranks=1)
    first.wait_for(lambda: mirrored_step(first), "a checkpoint")
    assert "is writing to it" in mirrored("--resume", *ENDLESS, run="other").finish(2).stderr
    assert first.process.poll() is None


@SLOW
def test_an_owner_that_was_frozen_is_fenced(mirrored):
    first = mirrored(*ENDLESS, ranks=1)
    first.wait_for(lambda: mirrored_step(first), "a checkpoint")
    frozen = first.processes()
    for process in frozen:
        process.suspend()
    second = mirrored("--resume", *ENDLESS, ranks=1, run="other")
    second.wait_for_output("resuming after step")
    for process in frozen:
        process.resume()
    assert "another job has taken it over" in first.finish(1).summary["root_cause"]["detail"]
    second.signal(signal.SIGTERM)
    last = second.finish(143).events("checkpoint_saved")[-1]["step"]
    mirrored("--resume", *ENDLESS, run="third").wait_for_output(f"resuming after step {last} of")


def test_a_damaged_checkpoint_is_passed_over_and_another_run_is_refused(mirrored, launch, store):
    done = mirrored(*OFTEN, "checkpoint.keep_every=50").finish()
    expected, last = outcome_of(done), mirrored_step(done)
    preempt(done)
    victim = next(key for key in store.listing() if f"step-{last:08}/rank-" in key)
    store.fs.pipe_file(f"{store.root}/{victim}", b"spoiled")
    job = mirrored("--resume", *OFTEN).finish()
    assert f"step {last} in the mirror is damaged" in job.stderr
    assert outcome_of(job) == expected
    other = launch(2, *OFTEN).finish().run_dir
    assert "holds another run" in mirrored("--resume", *OFTEN, run=other).finish(2).stderr


def test_a_store_that_cannot_be_used_is_an_error_before_the_first_step(launch, tmp_path):
    (tmp_path / "file").touch()
    for url, words in [
        (f"file://{tmp_path}/file/run", "Not a directory"),
        ("nosuch://bucket/run", "Protocol not known"),
        ("s3://me:hush@bucket/run", "has a password"),
        ("bucket/run", "is no URL"),
    ]:
        job = launch(1, "--resume", f"--mirror={url}", SMOKE, run_dir=tmp_path / "run").finish(2)
        assert words in job.stderr
        assert "hush" not in job.stderr
        assert job.stdout == ""
        assert [*(tmp_path / "run").glob("*")] == []


@SLOW
def test_a_job_whose_last_checkpoint_does_not_arrive_fails(launch, tmp_path):
    job = launch(1, f"--mirror=file://{tmp_path}/bucket/run", *ENDLESS)
    job.wait_for(lambda: mirrored_step(job), "a checkpoint")
    while not (tmp_path / "bucket").is_symlink():
        shutil.rmtree(tmp_path / "bucket", ignore_errors=True)
        (tmp_path / "bucket").exists() or (tmp_path / "bucket").symlink_to("/dev/null")
    job.wait_for_output("cannot write to the mirror")
    job.signal(signal.SIGTERM)
    cause = job.finish(1).summary["root_cause"]
    assert cause["kind"] == "checkpoint_lost"
    assert "the last checkpoint is not in the mirror" in cause["detail"]


@pytest.mark.parametrize("store", [S3], indirect=True)
@pytest.mark.parametrize("fault", ["throttle", "break"])
def test_a_bad_link_and_long_listings_lose_nothing(mirrored, launch, store, fault):
    store.fs.pipe({f"{store.root}/indexes/0-mine-{at}": b"" for at in range(1100)})
    store.link.fault, store.link.nth = fault, 5
    first = mirrored(*OFTEN).finish()
    expected, last = outcome_of(first), mirrored_step(first)
    preempt(first)
    job = mirrored("--resume", *OFTEN).finish()
    assert f"fetched step {last}" in job.stderr
    assert outcome_of(job) == expected
    assert store.link.faults > 3
    assert sum("mine" in key for key in store.listing()) == 1100


@pytest.mark.parametrize("store", [S3], indirect=True)
def test_a_slow_link_skips_checkpoints_and_a_stop_overtakes_them(mirrored, store):
    store.link.bytes_per_second = 2e5
    job = mirrored(*ENDLESS)
    job.wait_for(lambda: len(job.events("checkpoint_saved")) > 10, "steps beside the upload")
    assert mirrored_step(job) < job.events("checkpoint_saved")[-1]["step"]
    job.signal(signal.SIGTERM)
    last = job.finish(143).events("checkpoint_saved")[-1]["step"]
    assert mirrored_step(job) == last


@pytest.mark.parametrize("store", [S3], indirect=True)
def test_a_refusal_is_not_an_empty_store_and_no_credential_is_kept(mirrored, store):
    secret = store.env["AWS_SECRET_ACCESS_KEY"]
    job = mirrored("--env=AWS_SECRET_ACCESS_KEY", *OFTEN).finish()
    files = [one.read_bytes() for one in job.run_dir.rglob("*") if one.is_file()]
    files += [store.fs.cat_file(f"{store.root}/{key}") for key in store.listing()]
    assert not any(secret.encode() in one for one in files)
    preempt(job)
    for wrong in [
        {"AWS_SECRET_ACCESS_KEY": "wrong-hush"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"},
    ]:
        job = mirrored("--resume", *OFTEN, env=wrong).finish(2)
        assert "cannot use the mirror" in job.stderr
        assert "hush" not in job.stderr
        assert job.stdout == ""


def test_the_first_format_of_a_mirror_opens(start):
    fixture = f"file://{ROOT}/tests/fixtures/mirror-v1"
    assert dtrain.load(fixture)["model"]["bias"].tolist() == [2.0]
    assert dtrain.load(f"{fixture}@1")["model"]["bias"].tolist() == [1.0]
    assert start(DTRAIN, "checkpoints", fixture).finish().stdout.count("kept for good") == 2
