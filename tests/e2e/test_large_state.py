"""Cost follows what has changed, and stays within the memory and the disk that a job has."""

import json
import shlex
import shutil
import sys
import textwrap

import dtrain
import pytest
import torch
from checkpoints import checkpoint_of, is_intact, read_checkpoint, saved_steps
from harness import BIN, DTRAIN

MEBIBYTE = 1 << 20
BUCKET = {"LD_PRELOAD": str(BIN / "bucket-disk.so")}
# It has 8 MiB that are frozen, a teacher of 2 MiB, and an adapter. `{within}` ends each step.
ADAPTER = """
    import os, sys, torch, dtrain
    from torch import nn
    rank, restarts = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).requires_grad_(False)
    bare, teacher = nn.Sequential(base, nn.Linear(1024, 4)), nn.Linear(1024, 512)
    model = nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    state = {{"model": model, "teacher": teacher, "optimizer": optimizer}}

    def held():
        "The sizes of the files in memory that the launcher holds."
        import psutil
        above = [one for one in psutil.Process().parents() if one.name().startswith("dtrain")]
        folder = f"/proc/{{above[-1].pid}}/fd"
        paths = [f"{{folder}}/{{one}}" for one in os.listdir(folder)]
        ours = [one for one in paths if "dtrain-snapshot" in os.path.realpath(one)]
        return [*{{one.st_ino: one.st_blocks * 512 for one in map(os.stat, ours)}}.values()]

    def die_once():
        if not restarts:
            os.kill(os.getpid(), 9)

    checkpoints = None if "plain" in sys.argv else dtrain.Checkpointer(state, {options})
    for step in checkpoints.steps(8) if checkpoints else range(1, 9):
        rows = torch.randn(4, 1024) + rank
        (model(rows) - teacher(rows).detach()[:, :4]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        {within}
    if rank == 0:
        torch.save([bare.state_dict(), teacher.state_dict()], sys.argv[1] + ".pt")
    torch.distributed.destroy_process_group()
"""


@pytest.fixture
def adapter(launch, tmp_path):
    def run(ranks, *flags, options="every_steps=1", within="pass", name="tracked", **more):
        source = textwrap.dedent(ADAPTER.format(options=options, within=within))
        (tmp_path / "adapter.py").write_text(source)
        return launch(
            ranks, "--start-method=fork", "--max-backoff=0", *flags, "adapter.py", name, **more
        )

    return run


def assert_as_plain(adapter, tmp_path, job, ranks, within="pass"):
    adapter(ranks, name="plain", within=within).finish()
    plain, tracked = (torch.load(tmp_path / f"{name}.pt") for name in ("plain", "tracked"))
    torch.testing.assert_close(tracked, plain, rtol=0, atol=0)
    saved = dtrain.load(job.run_dir)
    torch.testing.assert_close([saved["model"], saved["teacher"]], plain, rtol=0, atol=0)


def bytes_on_disk(job):
    files = (job.run_dir / "checkpoints").glob("step-*/*")
    return sum({one.stat().st_ino: one.stat().st_size for one in files}.values())


def frozen_files(job, step):
    return {one.stat().st_ino for one in checkpoint_of(job, step).glob("*.frozen-*")}


def test_what_is_frozen_is_held_and_written_once_across_a_restart(adapter, tmp_path):
    within = "step == 5 and die_once(); step == 8 and rank == 0 and print('held', sum(held()))"
    job = adapter(2, "--max-restarts=1", options="every_steps=1, keep=9", within=within).finish()
    frozen = (8 + 2 * 2) * MEBIBYTE
    assert frozen < int(job.stdout.partition("held ")[2].split()[0]) < frozen + MEBIBYTE
    assert frozen < bytes_on_disk(job) < frozen + MEBIBYTE
    assert frozen_files(job, 1) == frozen_files(job, 8) != set()
    assert_as_plain(adapter, tmp_path, job, 2)

    alone = shutil.move(checkpoint_of(job, 7), tmp_path / "elsewhere")
    shutil.rmtree(job.run_dir)
    assert read_checkpoint(alone, "model")["0.1.weight"].equal(
        dtrain.load(alone)["model"]["0.1.weight"]
    )


def test_a_frozen_tensor_that_changes_is_saved_and_then_rests_again(adapter, tmp_path):
    change = "step == 3 and teacher.weight.data.neg_()"
    options = "every_steps=1, keep=9"
    job = adapter(
        1, "--max-restarts=1", options=options, within=f"{change}; step == 6 and die_once()"
    ).finish()
    before, after = (dtrain.load(checkpoint_of(job, one))["teacher"]["weight"] for one in (2, 3))
    assert before.equal(-after)
    assert len(frozen_files(job, 2) & frozen_files(job, 8)) == 1
    assert (checkpoint_of(job, 5) / "rank-00000.safetensors").stat().st_size < MEBIBYTE / 4
    assert_as_plain(adapter, tmp_path, job, 1, change)


def test_a_shared_file_that_has_gone_bad_is_written_anew(adapter, tmp_path):
    within = """if step == 5:
            import glob
            checkpoints.save()
            with open(glob.glob(checkpoints.folder + "/*5/*frozen*")[0], "r+b") as file:
                file.seek(1 << 20), file.write(b"rot")"""
    job = adapter(1, within=within).finish()
    assert job.stderr.count("has been altered or lost, so it is written anew") == 1
    assert is_intact(checkpoint_of(job, 8))
    assert_as_plain(adapter, tmp_path, job, 1)


def test_a_bucket_without_links_or_renamed_folders_keeps_what_is_referred_to(adapter, tmp_path):
    change = "step == 4 and teacher.weight.data.neg_()"
    within = f"{change}; step == 6 and die_once()"
    job = adapter(2, "--max-restarts=1", "--no-snapshots", within=within, env=BUCKET).finish()
    assert saved_steps(job) == [7, 8]
    files = json.loads((checkpoint_of(job, 8) / "manifest.json").read_text())["files"]
    assert any(name.startswith("../step-00000001/") for name in files)
    assert bytes_on_disk(job) < (8 + 2 * 2 + 1) * MEBIBYTE
    assert is_intact(checkpoint_of(job, 8))
    assert_as_plain(adapter, tmp_path, job, 2, change)

    # The damaged one is passed over, and its step is then saved into the same folder.
    (checkpoint_of(job, 8) / "rank-00001.safetensors").write_bytes(b"")
    again = adapter(2, "--resume", within=change, run_dir=job.run_dir, env=BUCKET).finish()
    assert "falling back to step 7" in again.stderr
    assert saved_steps(job) == [7, 8]
    assert len(list(checkpoint_of(job, 8).iterdir())) == 3
    assert_as_plain(adapter, tmp_path, job, 2, change)


@pytest.mark.parametrize(("flags", "option"), [(["--no-snapshots"], ""), ([], "snapshots=False")])
def test_without_snapshots_no_memory_is_taken_and_a_restart_reads_the_disk(
    adapter, tmp_path, flags, option
):
    within = "step == 6 and die_once(); assert not any(held())"
    job = adapter(
        2, "--max-restarts=1", *flags, options=f"every_steps=3, {option}", within=within
    ).finish()
    assert "resuming after step 3" in job.stdout
    assert frozen_files(job, 6) == frozen_files(job, 8) != set()
    assert_as_plain(adapter, tmp_path, job, 2)


def test_a_node_that_runs_short_of_memory_does_with_one_snapshot_and_says_so(adapter, tmp_path):
    (tmp_path / "meminfo").write_text("MemTotal: 1048576 kB\nMemAvailable: 1048576 kB\n")
    short = ["unshare", "-Urm", "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "-"]
    shrink = "open('meminfo', 'w').write('MemTotal: 1048576 kB\\nMemAvailable: 1000 kB\\n')"
    within = f"step == 2 and {shrink}; step == 7 and print('held', [*filter(None, held())])"
    within += "; step == 7 and die_once()"
    job = adapter(
        1, "--max-restarts=1", options="every_steps=1", within=within, prefix=short
    ).finish()
    assert "cannot get memory for a snapshot: it needs 1 MiB, and 0 of the job's 1024" in job.stderr
    assert "a crash will cost up to 1 step" in job.stderr
    assert len(json.loads(job.stdout.partition("held ")[2].splitlines()[0])) == 3
    assert_as_plain(adapter, tmp_path, job, 1)


def test_a_timed_save_waits_for_the_one_before_and_holds_up_no_step(python, tmp_path):
    source = """
        import os, time, torch, dtrain
        checkpoints = dtrain.Checkpointer({"model": torch.nn.Linear(2, 2)}, every_seconds=0.01)
        open("stall", "w").close()
        stalled_steps = 0
        for step in checkpoints.steps(10**9):
            time.sleep(0.01)
            stalled_steps += os.path.exists("stalled")
            if stalled_steps == 50:
                os.remove("stall")
                break
        checkpoints.save()
    """
    stalling = {"LD_PRELOAD": str(BIN / "stalling-disk.so"), "STALLED_FILE": ".safetensors"}
    job = python(1, source, env=stalling).finish()
    assert len(job.events("checkpoint_saved")) == 2


def test_a_restore_makes_no_second_copy_of_the_state(python):
    source = """
        import resource, torch, dtrain

        class Average:
            def __init__(self): self.values = torch.ones(16 << 20)
            def state_dict(self): return {"values": self.values}
            def load_state_dict(self, state): self.values.copy_(state["values"])

        def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        model = torch.nn.ParameterList([torch.ones(1 << 20) for _ in range(16)])
        optimizer = torch.optim.Adam(model.parameters())
        state = {"model": model, "optimizer": optimizer, "average": Average()}
        checkpoints, before = dtrain.Checkpointer(state), peak()
        steps = checkpoints.steps(1)
        print("grew by", peak() - before)
        for _ in steps:
            sum(one.sum() for one in model).backward()
            optimizer.step()
            optimizer.zero_grad()
    """
    first = python(1, source).finish()
    job = python(1, source, "--resume", run_dir=first.run_dir).finish()
    # Adam's moments take 128 MiB, and the model and its average 64 each.
    assert 100 < int(job.stdout.partition("grew by ")[2].split()[0]) < 128 + 32


IN_A_CGROUP = """#!/bin/sh
export PATH=/usr/sbin:/usr/bin:/sbin:/bin OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE=1
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 none /sys/fs/cgroup
ip link set lo up
echo +memory > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/job; echo 900M > /sys/fs/cgroup/job/memory.max
cd {folder}
export PYTHON_EXEC={python}
(echo 0 > /sys/fs/cgroup/job/cgroup.procs; {command}; echo "status $?") > output 2>&1
cat /sys/fs/cgroup/job/memory.events >> output
sync; echo o > /proc/sysrq-trigger; sleep 60
"""


@pytest.mark.slow
@pytest.mark.parametrize("changes", [True, False])
def test_a_job_in_a_cgroup_without_room_for_snapshots_resumes_after_a_kill(
    start, tmp_path, changes
):
    """The cgroup is in a User-mode Linux, so that the machine's own are left alone."""
    (tmp_path / "script.py").write_text(
        textwrap.dedent(f"""
        import os, torch, dtrain
        state = torch.nn.ParameterList([torch.zeros(300 << 18)]).requires_grad_(False)
        for step in dtrain.Checkpointer({{"state": state}}, every_steps=2).steps(8):
            state[0].add_({changes})
            if step == 6 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                os.kill(os.getpid(), 9)
        print("ends with", state[0].min().item(), state[0].max().item())
    """)
    )
    command = shlex.join([str(DTRAIN), "launch", "--max-restarts=1", "--run-dir=run", "script.py"])
    init = tmp_path / "init.sh"
    init.write_text(IN_A_CGROUP.format(folder=tmp_path, python=sys.executable, command=command))
    init.chmod(0o755)
    kernel = [
        "linux.uml",
        "mem=1500M",
        "rootfstype=hostfs",
        "rw",
        "con=null",
        f"uml_dir={tmp_path}",
    ]
    start(*kernel, f"init={init}").finish(timeout=None)
    output = (tmp_path / "output").read_text()
    for wanted in (
        "resuming after step",
        f"ends with {8.0 * changes} {8.0 * changes}",
        "status 0",
        "oom_kill 0",
    ):
        assert wanted in output
