"""No launch or resume damages a run: what is refused changes no file, and says why."""

import os
import shlex
import shutil
import signal

import numpy as np
import pytest
import torch
from checkpoints import checkpoint_of, content_of, saved_steps
from harness import DTRAIN, WORKER, free_port
from PIL import Image
from reference import largest_difference, weights, write_idx_folder
from safetensors.torch import load_file

ENDLESS = ["train={epochs: 1000000, log_every: 1}", "eval.every_epochs=1000000"]


@pytest.fixture
def resume(start):
    def resume_run(job, *arguments, **options):
        return start(
            DTRAIN, "launch", "--resume", job.run_dir, *arguments, run_dir=job.run_dir, **options
        )

    return resume_run


@pytest.fixture
def refusal(resume):
    """What a resume is refused with. It must have left every file as it was."""

    def refused(job, *arguments, status=2):
        before = content_of(job.run_dir)
        message = resume(job, *arguments).finish(status).stderr
        assert content_of(job.run_dir) == before
        return message

    return refused


def test_other_data_is_refused_and_the_run_then_still_resumes(
    launch, resume, refusal, config, data
):
    job = launch(2, config).finish()
    fewer = write_idx_folder(data.with_name("fewer"), train=300)
    assert "now there are 300" in refusal(job, f"data.path={fewer}")
    assert "train-images" in refusal(job, f"data.path={job.run_dir / 'logs'}")
    assert "--log-dir" in refusal(job, f"--log-dir={config}/logs", "train.epochs=9")
    assert "was 7 and is now 8" in refusal(job, "--detach", "seed=8")
    assert "cannot run it" in refusal(job, "--hosts=a", "--ssh-command=false")
    moved = data.rename(data.with_name("moved"))
    assert resume(job, f"data.path={moved}", "train.epochs=3").finish().stderr.count("\n") == 2
    assert "resuming after step 24" in resume(job).finish().stdout


@pytest.mark.parametrize("changed", ["train_images", "train_labels", "test_images"])
def test_data_of_the_same_size_is_told_apart(launch, resume, refusal, config, tmp_path, changed):
    for split in ("train", "test"):
        np.save(tmp_path / f"{split}_images.npy", np.ones((60, 5), np.float32))
        np.save(tmp_path / f"{split}_labels.npy", np.arange(60) % 2)
    job = launch(2, config, "data={format: npy, path: .}").finish()
    values = np.load(tmp_path / f"{changed}.npy")
    values[31] = 0
    np.save(tmp_path / f"{changed}.npy", values)
    if changed == "test_images":
        assert "the test data has changed" in resume(job).finish().stderr
    else:
        assert "not what the run began with" in refusal(job)


def test_renumbered_classes_are_refused_and_renamed_ones_mentioned(
    launch, resume, refusal, config, tmp_path
):
    def rename(old, new):
        for split in ("train", "test"):
            (tmp_path / split / old).rename(tmp_path / split / new)

    for split in ("train", "test"):
        for name, shade in (("cat", 0), ("dog", 255)):
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("L", (4, 4), shade).save(tmp_path / split / name / "0.png")
    job = launch(1, config, "data={format: image_folder, path: .}").finish()
    rename("cat", "kitten")
    assert "'dog' was number 1 and is now number 0" in refusal(job, "train.epochs=3")
    rename("kitten", "cats")
    assert "new names" in resume(job, "train.epochs=3").finish().stderr


def test_the_worker_alone_changes_nothing_either(start, config, data, tmp_path):
    start(WORKER, "--run-dir=own", config).finish()
    before = content_of(tmp_path / "own")
    fewer = write_idx_folder(data.with_name("fewer"), train=300)
    for change in (f"data.path={fewer}", "checkpoint.enabled=false", "seed=1"):
        start(WORKER, "--run-dir=own", "--resume", config, change).finish(2)
        assert content_of(tmp_path / "own") == before


def test_nothing_starts_from_step_0_over_a_run(launch, refusal, config):
    finished = launch(1, config).finish()
    assert "would train again from step 0" in refusal(finished, "checkpoint.enabled=false")
    for arguments, ending in (([], signal.SIGTERM), (["checkpoint.every_steps=2"], signal.SIGKILL)):
        job = launch(2, config, *ENDLESS, *arguments)
        job.wait_for(lambda job=job: job.metrics("train"), "a step")
        job.signal(signal.SIGUSR1)
        job.wait_for(lambda job=job: job.events("checkpoint_saved"), "a checkpoint")
        job.signal(ending)
        job.wait_until_nothing_is_left()
        shutil.rmtree(job.run_dir / "checkpoints")
        assert "no checkpoint" in refusal(job)


def test_a_run_that_never_got_to_save_is_repeated_only_if_it_could_have(
    launch, resume, refusal, config
):
    jobs = [launch(1, config, *ENDLESS, f"checkpoint.enabled={on}") for on in ("true", "false")]
    for job in jobs:
        job.wait_for(lambda job=job: job.metrics("train"), "a step")
        job.signal(signal.SIGKILL)
        job.wait_until_nothing_is_left()
    assert "before its first checkpoint" in resume(jobs[0], "train.max_steps=3").finish().stderr
    assert "has trained to step" in refusal(jobs[1])


def test_checkpoints_out_of_reach_are_neither_absent_nor_damaged(
    launch, resume, refusal, config, tmp_path
):
    job = launch(2, config).finish()
    folder, latest = job.run_dir / "checkpoints", checkpoint_of(job, 16)
    for path in (folder, latest, latest / "manifest.json", latest / "rank-00001.safetensors"):
        path.rename(tmp_path / "aside")
        path.symlink_to("/not/mounted")
        message = refusal(job)
        assert ("a link to /not/mounted" in message, "damaged" in message) == (True, False)
        path.unlink()
        (tmp_path / "aside").rename(path)

    # Root reads any file unless it gives that right up.
    user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    for path in (folder, latest, latest / "rank-00001.safetensors"):
        mode = path.stat().st_mode
        path.chmod(0)
        refused = launch(2, "--resume", config, run_dir=job.run_dir, prefix=user).finish(2)
        path.chmod(mode)
        assert ("Permission denied" in refused.stderr, "damaged" in refused.stderr) == (True, False)
    assert saved_steps(job) == [8, 16]
    assert "resuming after step 16" in resume(job).finish().stdout


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_resume_needs_neither_initial_weights_nor_the_script(launch, resume, config, tmp_path):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(144, 4))
    torch.jit.script(net).save(tmp_path / "net.pt")
    arguments = [config, "model={name: torchscript, path: net.pt}"]
    first = launch(1, *arguments).finish()
    arguments.append(f"model.weights={first.run_dir / 'checkpoints' / 'best'}")
    unbroken = launch(2, *arguments).finish()
    job = launch(2, *arguments, "train.max_steps=5").finish()
    shutil.rmtree(first.run_dir)
    (tmp_path / "net.pt").unlink()
    assert (
        largest_difference(weights(resume(job, "train.max_steps=16").finish()), weights(unbroken))
        == 0
    )


def test_a_scripts_run_records_its_command_and_a_new_one_replaces_it(
    start, launch, resume, refusal, tmp_path
):
    (tmp_path / "say.py").write_text(
        "import os, sys; print(os.environ['WORLD_SIZE'], sys.argv[1:])"
    )
    words = ["--lr", "1e-3", "", "no", "~", "${HOME}", "a: [b", "it's\n", " 007 ", "null", "é"]
    job = launch(2, "say.py", *words).finish()
    assert (job.run_dir / "command.yaml").stat().st_mode & 0o77 == 0
    assert resume(job, cwd="/").finish().stdout == job.stdout == f"2 {words}\n" * 2
    assert resume(job, "--nproc-per-node=1").finish().stdout == f"1 {words}\n"
    assert resume(job, "say.py", "new").finish().stdout == "1 ['new']\n"
    assert "could not start" in refusal(job, "--no-python", "./absent", status=127)
    assert resume(job).finish().stdout == "1 ['new']\n"
    assert resume(job, "--no-python", "echo", "plain").finish().stdout == "plain\n"
    assert resume(job).finish().stdout == "plain\n"

    odd = launch(1, "--no-python", "echo", b"\xff").finish()
    assert "is not recorded" in odd.stderr
    assert "has no record of its command" in refusal(odd)


def test_a_command_in_a_training_run_leaves_its_config_alone(launch, resume, config):
    job = launch(1, config).finish()
    resume(job, "--no-python", "true").finish()
    assert "resuming after step 16" in resume(job).finish().stdout


@pytest.fixture
def own_disks(start, tmp_path):
    """Each host sees its own folder `disk-HOST` as `runs`. Returns what launches on such hosts."""
    if start("unshare", "-rm", "true").process.wait() != 0:
        pytest.skip("needs mount namespaces")
    (tmp_path / "runs").mkdir()
    ssh = tmp_path / "ssh"
    ssh.write_text(
        '#!/bin/sh\nmkdir -p disk-$1\nexec unshare -rm sh -c "mount --bind disk-$1 runs && $2"\n'
    )
    ssh.chmod(0o755)

    def launch_job(hosts, *arguments):
        flags = [f"--hosts={hosts}", "--master-addr=127.0.0.1", f"--ssh-command={ssh}"]
        return start(
            DTRAIN, "launch", *flags, "--run-dir=runs/x", *arguments, run_dir=tmp_path / "runs/x"
        )

    return launch_job


def test_a_new_run_never_adopts_an_old_one_on_a_host(own_disks, config, tmp_path):
    own_disks("a", config).finish()
    before = content_of(tmp_path / "disk-a")
    shutil.rmtree(tmp_path / "runs/x")
    assert "holds another run" in own_disks("a", config, "optimizer.lr=0.001").finish(2).stderr
    assert "holds another run" in own_disks("a", "--resume", config).finish(2).stderr
    shutil.rmtree(tmp_path / "runs/x")
    assert "holds another run" in own_disks("b,a", "--resume", config).finish(2).stderr
    assert content_of(tmp_path / "disk-a") == before
    # The user who asks to resume, with nothing else to resume, means the first host's run.
    shutil.rmtree(tmp_path / "runs/x")
    assert "resuming after step 16" in own_disks("a", "--resume", config).finish().stdout


def test_a_resume_on_hosts_without_the_checkpoints_says_where_they_are(own_disks, config, tmp_path):
    own_disks("a,b", config, "optimizer.zero=true", "train.max_steps=5").finish()
    before = [content_of(tmp_path / name) for name in ("runs", "disk-a", "disk-b")]
    message = own_disks("b,a", "--no-copies", "--resume", config).finish(2).stderr
    assert "the run saved step 5 in 'runs/x/checkpoints' on a" in message
    assert [content_of(tmp_path / name) for name in ("runs", "disk-a", "disk-b")] == before
    own_disks("a,c:2", "--resume", config, "optimizer.zero=true").finish()
    found = load_file(tmp_path / "disk-a/x/model.safetensors")
    shutil.rmtree(tmp_path / "runs/x")
    own_disks("d", config).finish()
    assert largest_difference(found, load_file(tmp_path / "disk-d/x/model.safetensors")) < 1e-5


def test_a_resume_with_another_first_host_fetches_the_checkpoint(own_disks, config, tmp_path):
    own_disks("a,b", config, "train.max_steps=5").finish()
    assert "resuming after step 5" in own_disks("c,a", "--resume", config).finish().stdout
    assert (tmp_path / "disk-c/x/model.safetensors").exists()


def test_a_launcher_does_not_join_over_another_run_on_its_own_disk(
    start, own_disks, config, tmp_path
):
    own_disks("a", config).finish()
    before = content_of(tmp_path / "disk-a")
    shutil.rmtree(tmp_path / "runs/x")
    command = [
        DTRAIN,
        "launch",
        "--nnodes=2",
        f"--master-port={free_port()}",
        "--run-dir=runs/x",
        config,
    ]
    first = start(*command, "--node-rank=0")
    second = start("./ssh", "a", shlex.join(map(str, [*command, "--node-rank=1"])))
    assert "holds another run" in second.finish(2).stderr
    first.wait_for_output("holds another run")
    first.signal(signal.SIGTERM)
    assert "samples/s" not in first.finish(143).stdout
    assert content_of(tmp_path / "disk-a") == before


def test_bad_input_is_known_as_such_even_if_no_log_can_be_written(launch, resume, config, data):
    job = launch(1, config).finish()
    shutil.rmtree(job.run_dir / "logs")
    (job.run_dir / "logs").touch()
    next(data.glob("train-images*")).unlink()
    assert "restart 1" not in resume(job, "--max-restarts=3").finish(2).stderr
    assert (job.summary["status"], (job.run_dir / "logs").exists()) == ("succeeded", True)


def test_a_report_goes_through_a_link_or_into_a_pipe(start, launch, tmp_path):
    run = launch(1, "--no-python", "true").finish().run_dir
    (tmp_path / "link").symlink_to("page.html")
    os.mkfifo(tmp_path / "pipe")
    reader = start("cat", "pipe")
    for output in ("link", "pipe"):
        start(DTRAIN, "report", "-o", output, run).finish()
    assert reader.finish().stdout == (tmp_path / "page.html").read_text() != ""
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "pipe").is_fifo()
