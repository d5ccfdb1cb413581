"""Checkpoints: a run that is stopped and resumed ends as an unbroken one does."""

import json
import shlex
import shutil
import signal

import numpy as np
import pytest
import torch
from checkpoints import checkpoint_of, content_of, is_intact, read_checkpoint, saved_steps
from harness import DTRAIN, ROOT, SLOW_DISK, SMOKE, WORKER, free_port
from reference import largest_difference, make_model, weights
from safetensors.torch import load_file

NOISY = ["model.dropout=0.3", "data.augment=[flip, pad_crop]", "train.log_every=3"]
ADAM = "optimizer={name: adam, lr: 1e-3, eps: 1e-5, momentum: 0, nesterov: false, zero: true}"
ENDLESS = [SMOKE, "train.epochs=100000", "eval.every_epochs=100000", "train.log_every=1"]


@pytest.fixture
def resume(launch):
    return lambda job, ranks, *arguments: launch(ranks, "--resume", *arguments, run_dir=job.run_dir)


def logged(job):
    return [(line["step"], line["loss"], line["running_loss"]) for line in job.metrics("train")]


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=convnet", "ddp.broadcast_buffers=disabled"],
        ["ddp={backend: gloo, bucket_cap_mb: 0.1}", "loss.learn_temperature=true"],
        [ADAM, "ddp.sharded=true", "train={precision: fp16, accumulate: 2}"],
        [
            "model={name: vit, depth: 2, drop_path: 0.2}",
            "loss.name=dino",
            "teacher.final_momentum=1",
            "ddp.sync_batchnorm=true",
        ],
    ],
    ids=["buffers", "gloo", "zero", "dino"],
)
def test_resuming_is_exact_in_mid_epoch_and_between_epochs(launch, resume, config, overrides):
    arguments = [config, *NOISY, "schedule.name=cosine", *overrides]
    unbroken = launch(3, *arguments).finish()
    job = launch(3, *arguments, "train.max_steps=3").finish()
    resume(job, 3, *arguments, "train.max_steps=8").finish()
    assert "resuming after step 8" in resume(job, 3, *arguments).finish().stdout
    for file in (unbroken.run_dir / "checkpoints" / "step-00000016").glob("*.safetensors"):
        theirs = job.run_dir / file.relative_to(unbroken.run_dir)
        assert theirs.read_bytes() == file.read_bytes(), file.name
    assert [step for step, *_ in logged(job)] == [1, 3, 6, 8, 9, 12, 15, 16]
    assert logged(job)[-3:] == logged(unbroken)[-3:]
    assert [event["attempt"] for event in job.events("attempt_started")] == [0, 1, 2]


@pytest.mark.parametrize("ranks", [2, 1, 4])
def test_zero_state_is_resharded_for_another_rank_count(launch, resume, config, ranks):
    arguments = [config, ADAM, "data.augment=flip"]
    unbroken = launch(3, *arguments, "train.max_steps=15")
    job = launch(3, *arguments, "train.max_steps=7").finish()
    resume(job, ranks, *arguments, "train.max_steps=15").finish()
    assert largest_difference(weights(job), weights(unbroken.finish())) < 1e-5


def test_python_reads_a_checkpoint_as_documented(launch, config):
    job, unsharded = (
        launch(3, config, ADAM, "model.name=convnet", f"optimizer.zero={zero}")
        for zero in (True, False)
    )
    folder = checkpoint_of(job.finish(), 16)
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["step"], manifest["world_size"]) == (3, 16, 3)
    assert is_intact(folder)
    assert largest_difference(read_checkpoint(folder, "model"), weights(job)) == 0
    state = read_checkpoint(folder, "optimizer")
    for name, parameter in make_model("convnet", side=12, classes=4).named_parameters():
        assert state[f"model.{name}.exp_avg_sq"].shape == parameter.shape
    whole = read_checkpoint(checkpoint_of(unsharded.finish(), 16), "optimizer")
    assert largest_difference(state, whole) == 0
    assert "2/model/bn1.running_mean" in read_checkpoint(folder, "ranks")


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("version", [1, 2, 3])
def test_the_fixture_of_each_format_resumes(start, launch, tmp_path, version, ranks):
    fixture = ROOT / "tests" / "fixtures" / f"checkpoint-v{version}"
    run = shutil.copytree(fixture, tmp_path / "old", symlinks=True)
    arguments = [f"--nproc-per-node={ranks}", "train.max_steps=9"]
    job = start(DTRAIN, "launch", "--resume", run, *arguments, run_dir=run).finish()
    assert "resuming after step 5" in job.stdout
    if ranks == 2:  # with dropout and BatchNorm, another count gives other weights
        unbroken = launch(2, run / "config.yaml").finish()
        assert largest_difference(weights(job), weights(unbroken)) < 1e-5


def test_damage_to_format_1_is_noticed(start, tmp_path):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / "old")
    flip_a_bit(run / "checkpoints" / "step-00000005" / "optimizer.safetensors")
    before = content_of(run)
    assert (
        "optimizer.safetensors has been altered"
        in start(DTRAIN, "launch", "--resume", run).finish(2).stderr
    )
    assert content_of(run) == before


def test_the_last_and_the_best_are_kept(launch, config):
    # Without decay at this rate, the loss is lowest early on.
    arguments = [
        config,
        "train.epochs=12",
        "optimizer.lr=0.2",
        "checkpoint={every_steps: 5, keep: 3, best: loss}",
    ]
    job = launch(1, *arguments).finish()
    best = min(job.metrics("test"), key=lambda line: line["loss"])["step"]
    assert best < 90
    assert saved_steps(job) == [best, 90, 95, 96]
    link = job.run_dir / "checkpoints" / "best"
    assert link.resolve() == checkpoint_of(job, best)
    for path in (link, link / "model.safetensors"):
        still = launch(1, config, f"model.weights={path}", "optimizer.lr=0").finish()
        assert largest_difference(weights(still), read_checkpoint(link, "model")) == 0
    assert (
        "has no 'modle'"
        in launch(1, config, f"model.weights={link}/modle.safetensors").finish(2).stderr
    )
    assert not (
        launch(1, config, "checkpoint.enabled=false").finish().run_dir / "checkpoints"
    ).exists()


def test_resume_needs_only_the_directory_and_takes_more_epochs(start, launch, config):
    job = launch(2, config, "train.epochs=1").finish()
    start(DTRAIN, "launch", "--resume", job.run_dir, "train.epochs=2").finish()
    expected = weights(launch(2, config).finish())
    assert largest_difference(weights(job), expected) == 0
    lines = job.metrics("train") + job.metrics("test")
    start(DTRAIN, "launch", f"--resume={job.run_dir}").finish()
    assert job.metrics("train") + job.metrics("test") == lines
    assert "holds no run" in start(DTRAIN, "launch", "--resume", "nowhere").finish(2).stderr


def test_a_config_that_no_longer_fits_is_refused_with_the_difference(launch, resume, config):
    job = launch(1, config).finish()
    before = {file: file.read_bytes() for file in job.run_dir.glob("*.*")}
    refused = resume(job, 1, config, "model.hidden=[64]", "train.batch_size=10").finish(2)
    assert "model.hidden was [512, 256] and is now [64]; train.batch_size was 50" in refused.stderr
    assert {file: file.read_bytes() for file in job.run_dir.glob("*.*")} == before
    changed = resume(job, 1, config, "optimizer.lr=0.001", "train.epochs=3").finish()
    assert "optimizer.lr was 0.02 and is now 0.001" in changed.stderr


def test_a_finished_run_without_checkpoints_is_not_trained_over(launch, resume, config):
    job = launch(1, config, "checkpoint.enabled=false").finish()
    assert "no checkpoint to go on from" in resume(job, 1, config).finish(2).stderr
    assert job.summary["status"] == "succeeded"


def test_two_jobs_cannot_use_one_run_directory(launch, resume):
    job = launch(1, *ENDLESS)
    job.pid_of(0)
    assert "another job is using" in resume(job, 1, *ENDLESS).finish(2).stderr
    assert job.process.poll() is None


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00001.safetensors", flip_a_bit),
        ("rank-00000.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9])),
        ("rank-00001.safetensors", lambda file: file.unlink()),
        (
            "manifest.json",
            lambda file: file.write_text(file.read_text().replace('"step": 16', '"step": 15')),
        ),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(launch, resume, config, name, damage):
    job = launch(2, config).finish()
    expected, lines = weights(job), logged(job)
    damage(job.run_dir / "checkpoints" / "step-00000016" / name)
    again = resume(job, 2, config).finish()
    assert name in again.stderr
    assert "falling back to step 8" in again.stderr
    assert (largest_difference(weights(job), expected), logged(job)) == (0, lines)

    for file in job.run_dir.glob(f"checkpoints/step-????????/{name.replace('.', '.*')}"):
        file.write_text("")
    assert "there is no earlier one" in resume(job, 2, config).finish(2).stderr
    assert logged(job) == lines


def test_a_checkpoint_of_a_newer_format_is_refused(launch, resume, config):
    job = launch(1, config).finish()
    manifest = job.run_dir / "checkpoints" / "step-00000016" / "manifest.json"
    manifest.write_text(json.dumps({"format_version": 4}))
    assert (
        "has format version 4, and this dtrain reads up to 3"
        in resume(job, 2, config).finish(2).stderr
    )


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("cat /dev/zero >checkpoints/filler", "No space left"),
        ("mount -o remount,ro checkpoints", "Read-only"),
    ],
)
def test_a_full_or_read_only_disk_costs_no_checkpoint(start, config, tmp_path, spoil, reason):
    if start("unshare", "-rm", "mount", "-t", "tmpfs", "none", tmp_path).process.wait() != 0:
        pytest.skip("needs mount namespaces")
    again = shlex.join([str(DTRAIN), "launch", "--resume", "."])
    script = f"""set -e; {DTRAIN} launch --run-dir run {config}; cd run; mv checkpoints kept
        mkdir checkpoints; mount -t tmpfs -o size=8m none checkpoints; cp -r kept/* checkpoints
        {spoil} || true; ! {again} train.epochs=3
        diff -r -x filler -x '.dtrain-*' kept checkpoints"""
    job = start("unshare", "-rm", "bash", "-c", script, run_dir=tmp_path / "run").finish()
    assert reason in job.stderr
    assert "step 24 is not saved" in job.stderr
    assert "that of step 16 is still there" in job.stderr
    assert job.metrics("test")[-1]["step"] == 24
    assert (job.summary["exit_code"], job.summary["root_cause"]["kind"]) == (1, "checkpoint_lost")


def test_a_non_finite_loss_names_step_and_rank_and_spares_good_state(launch, config, tmp_path):
    images = np.ones((400, 5), np.float32)
    order = torch.randperm(400, generator=torch.Generator().manual_seed(7))
    images[order[50 * 5 + 2]] = np.nan
    for split in ("train", "test"):
        np.save(tmp_path / f"{split}_images.npy", images)
        np.save(tmp_path / f"{split}_labels.npy", np.arange(400) % 2)
    arguments = [config, "data={format: npy, path: .}", "checkpoint.every_steps=4"]
    # Step 4 is still being written when step 6 fails.
    job = launch(3, "--max-restarts=3", *arguments, env=SLOW_DISK).finish(1)
    assert "not finite (nan) at step 6 on rank 2" in job.summary["root_cause"]["detail"]
    assert (job.summary["root_cause"]["rank"], job.summary["restarts"]) == (2, 0)
    assert saved_steps(job) in ([4], [4, 5]), "step 5 is saved too if it had a snapshot"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_the_last_line_resumes(launch, start, number):
    job = launch(2, *ENDLESS)
    job.wait_for(lambda: len(job.metrics("train")) > 5, "some steps")
    job.signal(signal.SIGUSR1)
    (first,) = job.wait_for(lambda: saved_steps(job), "a checkpoint")
    job.wait_for(lambda: job.metrics("train")[-1]["step"] > first, "further steps")
    job.signal(number)
    last = job.finish(128 + number).metrics("train")[-1]["step"]
    assert saved_steps(job) == [first, last]
    assert job.summary["status"] == "stopped"

    command = shlex.split(job.stderr.splitlines()[-1].partition("to go on: dtrain")[2])
    start(DTRAIN, *command, f"train.max_steps={last + 5}").finish()
    assert [line["step"] for line in job.metrics("train")] == list(range(1, last + 6))
    unbroken = launch(2, *ENDLESS, f"train.max_steps={last + 5}").finish()
    assert largest_difference(weights(job), weights(unbroken)) == 0


def test_a_failed_peer_is_not_waited_for_and_no_later_step_is_saved(launch):
    job = launch(3, "--shutdown-timeout=1000", *ENDLESS)
    job.wait_for(lambda: job.metrics("train"), "a step")
    # Rank 0 now waits for a rank that will never answer, and that has not failed.
    job.kill_rank(2, number=signal.SIGSTOP)
    job.kill_rank(1)
    assert job.finish(137).summary["root_cause"]["rank"] == 1
    assert all(step <= job.metrics("train")[-1]["step"] for step in saved_steps(job))


def test_the_worker_resumes_by_itself_without_our_launcher(start, launch, config):
    start(WORKER, "--run-dir=own", config, "train.max_steps=5").finish()
    job = start(WORKER, "--run-dir=own", "--resume", config, run_dir=config.parent / "own").finish()
    assert largest_difference(weights(job), weights(launch(1, config).finish())) == 0


def test_nodes_without_a_shared_folder_resume_from_the_first(start, launch, config, tmp_path):
    if start("unshare", "-rm", "true").process.wait() != 0:
        pytest.skip("needs mount namespaces")
    (tmp_path / "runs").mkdir()
    private = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none runs && exec "$@"', "-"]
    arguments = [config, ADAM, *NOISY, "model.name=convnet"]

    def on_two_nodes(run_dir, *more):
        flags = [
            "--nnodes=2",
            "--nproc-per-node=2",
            f"--master-port={free_port()}",
            "--run-dir",
            run_dir,
        ]
        command = [DTRAIN, "launch", *flags, "--resume", *arguments, *more]
        nodes = [start(*command, "--node-rank=0"), start(*private, *command, "--node-rank=1")]
        assert [bool(node.finish().stdout) for node in nodes] == [True, False]
        return load_file(tmp_path / run_dir / "model.safetensors")

    on_two_nodes("runs/broken", "train.max_steps=5")
    assert largest_difference(on_two_nodes("runs/broken"), on_two_nodes("runs/whole")) == 0
