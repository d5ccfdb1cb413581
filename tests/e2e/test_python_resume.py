"""Python jobs that use the package: kills, other rank counts, signals and other launchers."""

import json
import os
import re
import signal
import sys
import textwrap

import dtrain
import pytest
import torch
from checkpoints import checkpoint_of, content_of, read_checkpoint, saved_steps
from harness import DTRAIN, PRIVATE_DISK, ROOT, TORCHRUN, free_port
from tracked import assert_same_run, assert_same_state, case, forked, lines_in, program, survive

KILLS = int(os.environ.get("DTRAIN_TEST_KILLS", "6"))
SEED = int(os.environ.get("DTRAIN_TEST_SEED", "1"))


@pytest.mark.timeout(300 + 60 * KILLS)
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        case(2, "ddp --workers=2"),
        case(3, "ddp --workers=1", pytest.mark.slow),
        case(2, "fsdp --workers=1 --stateful", pytest.mark.slow),
        case(3, "fsdp --workers=1", pytest.mark.slow),
        case(3, "transformers --workers=1"),
        case(2, "lightning --workers=1", pytest.mark.slow),
        case(3, "ignite --workers=1", pytest.mark.slow),
        case(2, "accelerate --workers=1", pytest.mark.slow),
    ],
)
def test_random_kills_change_no_bit(launch, ranks, words):
    cut_short = survive(launch, ranks, words, SEED, KILLS)
    print(f"{cut_short} of the kills cut a restore short")
    assert cut_short >= KILLS // 50


# An epoch has 7, 11, 14 or 21 steps, and its last step is followed by a kill.
@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        case(1, "plain --workers=2 --persistent"),
        case(3, "zero"),
        case(2, "ignite"),
        case(3, "zero --workers=2 --stateful --persistent"),
        case(2, "accelerate"),
        case(2, "transformers --workers=1 --persistent"),
        case(3, "lightning --workers=1 --persistent --stateful"),
        case(2, "lightning --sharded --old-name"),
    ],
)
def test_a_kill_at_the_edge_of_an_epoch_repeats_one_step(launch, ranks, words):
    deaths = [3, 11, 43] if words == "ignite" else [2, 12, 22]
    steps = f"--steps={deaths[-1] + 5}"
    dying = [steps, "--every-steps=1", "--die-at", *deaths]
    job = launch(ranks, "--max-restarts=3", "--max-backoff=0", *forked(words), *dying).finish()
    assert re.findall(r"resuming after step (\d+)", job.stdout) == [str(n - 1) for n in deaths]
    assert_same_run(job, launch(ranks, *forked(words), steps).finish(), ranks)


@pytest.mark.any_pytorch
def test_a_standby_goes_on_from_memory_with_the_same_bits(launch, status):
    job = launch(3, "--max-restarts=1", *program("ddp --workers=1 --every-steps=0"))
    job.wait_for(lambda: len({e["rank"] for e in job.events("standby_ready")}) == 3, "standbys")
    job.kill_rank(1)
    job.wait_for_output("stepping", 2)
    restored = int(re.search(r"resuming after step (\d+)", job.stdout)[1])
    assert saved_steps(job) == []
    job.wait_for(lambda: job.metrics("test")[-1]["step"] > restored, "an evaluation")
    seen = status(job.run_dir)
    assert min(rank["step"] for rank in seen["ranks"]) > restored
    assert seen["metrics"]["train"].keys() == {"step", "loss", "lr"}
    job.signal(signal.SIGTERM)
    (saved,) = saved_steps(job.finish(143))
    assert f"stopping after step {saved} on SIGTERM" in job.stdout
    assert "to go on: dtrain launch --resume" in job.stderr
    assert 0 < job.summary["saving_seconds"] < job.summary["useful_seconds"]
    assert_same_run(job, launch(3, *program(f"ddp --workers=1 --steps={saved}")).finish(), 3)


@pytest.mark.parametrize(
    ("ranks", "words"),
    [case(1, "plain"), case(2, "transformers"), case(2, "lightning"), case(2, "ignite")],
)
def test_tracking_changes_no_result(launch, tmp_path, ranks, words):
    arguments = [*forked(words), "--steps=30", *["--no-augmentation"] * (words != "plain")]
    launch(ranks, *arguments, "--output=with.pt").finish()
    launch(ranks, *arguments, "--output=without.pt", "--untracked").finish()
    weights = (torch.load(tmp_path / name) for name in ("with.pt", "without.pt"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_run_moves_between_rank_counts_and_ways_of_sharding(launch):
    job = launch(2, *forked("ddp --calm --steps=4")).finish()
    for ranks, kind, steps in [
        (3, "fsdp", 8),
        (2, "zero", 13),
        (3, "zero", 16),
        (1, "compiled", 20),
    ]:
        words = f"{kind} --calm --steps={steps}"
        job = launch(ranks, "--resume", *forked(words), run_dir=job.run_dir).finish()
        assert "resuming after step" in job.stdout
        assert "warning" not in job.stderr.replace("Warning", "")
    alone = launch(1, *forked("ddp --calm --steps=20")).finish()
    assert_same_state(job.run_dir, alone.run_dir, tolerance=2e-5)
    losses = ([line["loss"] for line in lines_in(one.run_dir)] for one in (job, alone))
    assert next(losses) == pytest.approx(next(losses), abs=1e-5)


def test_replicated_state_is_written_once_and_read_without_dtrain(launch):
    jobs = [launch(ranks, *forked("ddp --steps=3")).finish() for ranks in (1, 3)]
    alone, shared = ([f.stat().st_size for f in checkpoint_of(j, 3).glob("rank-*")] for j in jobs)
    assert sum(shared) < 1.1 * sum(alone)
    assert max(shared) < 0.45 * sum(alone)
    by_the_manual = read_checkpoint(checkpoint_of(jobs[1], 3), "model")
    torch.testing.assert_close(by_the_manual, dtrain.load(jobs[1].run_dir)["model"], rtol=0, atol=0)
    means = [dtrain.load(jobs[1].run_dir, rank=rank)["model"] for rank in (0, 2)]
    assert not means[0]["layers.1.running_mean"].equal(means[1]["layers.1.running_mean"])


@pytest.mark.parametrize("launcher", ["torchrun", "python"])
def test_without_our_launcher_a_signal_saves_to_the_disk(start, launch, tmp_path, launcher):
    words, ranks = ("ddp --workers=2", 2) if launcher == "torchrun" else ("plain --workers=2", 1)
    prefix = [sys.executable]
    if launcher == "torchrun":
        prefix = [TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # The count is no argument, since another command would be another training.
    command = [*prefix, *program(words), "--every-steps=0"]
    job = start(*command, run_dir=tmp_path, start_new_session=True, env={"OMP_NUM_THREADS": "1"})
    job.wait_for(lambda: job.metrics("test"), "some steps")
    assert saved_steps(job) == []
    # As Ctrl-C does, this reaches the loader's workers too.
    os.killpg(job.process.pid, signal.SIGINT)
    (saved,) = saved_steps(job.finish(1 if launcher == "torchrun" else 130))
    assert "DataLoader worker" not in job.stderr

    steps = f"--steps={saved + 9}"
    resumed = start(
        *command, run_dir=tmp_path, env={"OMP_NUM_THREADS": "1", "STEPS": str(saved + 9)}
    ).finish()
    assert f"resuming after step {saved}\n" in resumed.stdout
    unbroken = launch(ranks, *program(words), steps, env={"OMP_NUM_THREADS": "1"}).finish()
    assert_same_run(resumed, unbroken, ranks)


def test_sigusr1_saves_and_a_failure_for_good_saves_the_snapshot(launch):
    job = launch(2, *forked("fsdp --every-steps=0"))
    job.wait_for_output("stepping")
    job.signal(signal.SIGUSR1)
    (first,) = job.wait_for(lambda: saved_steps(job), "a checkpoint")
    job.wait_for(lambda: job.metrics("train")[-1]["step"] > first + 150, "more steps")
    job.kill_rank(1)
    _, last = saved_steps(job.finish(137))
    assert_same_state(job.run_dir, launch(2, *forked(f"fsdp --steps={last}")).finish().run_dir)


@pytest.mark.usefixtures("runs")
def test_nodes_without_a_shared_disk_restart_from_memory_and_resume(start, launch, tmp_path):
    def on_two_nodes(*arguments):
        flags = ["--nnodes=2", f"--master-port={free_port()}", "--max-restarts=1", "--resume"]
        command = [DTRAIN, "launch", *flags, "--run-dir=runs/x", "--env=OMP_NUM_THREADS=1"]
        first = ["--node-rank=0", "--nproc-per-node=1", *arguments]
        job = start(*command, *first, run_dir=tmp_path / "runs" / "x")
        start(*PRIVATE_DISK, *command, "--node-rank=1", "--nproc-per-node=2", *arguments).finish()
        return job.finish()

    job = on_two_nodes(*forked("zero --steps=12 --every-steps=1 --die-at 6"))
    assert "resuming after step 5" in job.stdout
    job = on_two_nodes(*forked("zero --steps=20"))
    assert "resuming after step 12" in job.stdout
    assert_same_run(
        job, launch(3, "--env=OMP_NUM_THREADS=1", *forked("zero --steps=20")).finish(), 3
    )


def test_the_example_learns_and_a_kill_does_not_change_its_last_line(launch):
    example = ["--start-method=fork", ROOT / "examples" / "language_model.py", "--steps=50"]
    killed = launch(2, "--max-restarts=1", *example, "--kill-at=30").finish()
    unbroken = launch(2, *example).finish()
    assert killed.summary["restarts"] == 1
    assert killed.stdout.splitlines()[-1] == unbroken.stdout.splitlines()[-1]
    assert killed.metrics("test")[-1]["loss"] < 0.6 * killed.metrics("train")[0]["loss"]


SMALL = """
    import os, sys, time, torch, dtrain
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    torch.manual_seed(0)
    bare = torch.nn.Linear(4, int(os.environ.get("OUTPUTS", 2)))
    model = torch.nn.parallel.DistributedDataParallel(bare)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    checkpoints = dtrain.Checkpointer({{"model": model, "optimizer": optimizer}}, every_steps=1)
    for step in checkpoints.steps(int(os.environ.get("STEPS", 6))):
        model(torch.ones(4) * (rank + 1)).sum().backward()
        {within}
        optimizer.step()
        optimizer.zero_grad()
        {after}
        dtrain.log(rank=rank, **{{"only/here": torch.tensor(5)}} if rank == 1 else {{}})
    torch.distributed.destroy_process_group()
"""


def small(within="", after=""):
    return SMALL.format(within=within, after=after)


@pytest.mark.any_pytorch
def test_state_that_is_not_finite_is_never_saved_and_is_replayed_only_once(python):
    job = python(
        2, small(within="if step == 4: bare.bias.grad[0] = float('inf')"), "--max-restarts=2"
    )
    assert saved_steps(job.finish(1)) == [2, 3]
    assert job.summary["restarts"] == 1
    assert re.search(
        r"bias\S*' is not finite after step 4", job.events("attempt_failed")[0]["detail"]
    )
    assert (job.summary["root_cause"]["kind"], job.summary["root_cause"]["step"]) == (
        "not_finite",
        4,
    )
    expected = {"split": "train", "step": 3, "rank": 0.5, "only/here": 5}
    assert lines_in(job.run_dir)[2] == expected


@pytest.mark.any_pytorch
def test_a_resume_that_does_not_fit_names_the_tensor_and_changes_nothing(python):
    first = python(2, small()).finish()
    before = content_of(first.run_dir / "checkpoints"), lines_in(first.run_dir)
    flags = ["--resume", "--max-restarts=2"]
    job = python(2, small(), *flags, run_dir=first.run_dir, env={"OUTPUTS": "3"}).finish(1)
    assert "'model/weight' is float32 [2, 4] there and float32 [3, 4] here" in job.stderr
    assert "restart 1" not in job.stderr
    assert (content_of(first.run_dir / "checkpoints"), lines_in(first.run_dir)) == before


def test_a_damaged_checkpoint_gives_way_to_the_one_before(python):
    first = python(2, small(), "--start-method=fork").finish()
    expected = dtrain.load(first.run_dir)["model"]
    file = checkpoint_of(first, 6) / "rank-00001.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    job = python(2, small(), "--resume", "--start-method=fork", run_dir=first.run_dir).finish()
    assert "has been altered; falling back to step 5" in job.stderr
    torch.testing.assert_close(dtrain.load(job.run_dir)["model"], expected, rtol=0, atol=0)
    assert [line["step"] for line in job.metrics("train")] == [1, 2, 3, 4, 5, 6]


def test_state_that_only_seems_replicated_is_kept_by_rank(python):
    source = small(within="if rank == 1: bare.bias.grad = None")
    job = python(2, source, "--start-method=fork").finish()
    assert "each rank saves all of its own" in job.stderr
    kept = [dtrain.load(job.run_dir, rank=rank)["optimizer"]["state"].keys() for rank in (0, 1)]
    assert kept == [{"weight", "bias"}, {"weight"}]
    job = python(1, source, "--resume", "--start-method=fork", run_dir=job.run_dir).finish(1)
    assert "'model/bias' differs among the 2 ranks that saved it" in job.stderr


def test_a_rank_that_never_comes_to_a_check_in_is_blamed(python):
    source = small(after="if step == 3 and rank == 1: time.sleep(1000)")
    job = python(2, source, "--hang-timeout=3", "--start-method=fork").finish(124)
    assert (job.summary["root_cause"]["rank"], job.summary["root_cause"]["kind"]) == (1, "hang")
    assert saved_steps(job)[-1] == 2


def test_a_rank_that_raises_before_a_check_in_is_blamed_and_not_the_one_that_waits(python):
    source = small(after="if step == 3 and rank == 1: raise KeyError('mine')")
    cause = python(2, source, "--start-method=fork").finish(1).summary["root_cause"]
    assert (cause["rank"], cause["also_failed"]) == (1, [])


def test_a_hang_at_a_check_in_obeys_the_programs_timeout(python):
    source = small(after="if step == 3 and rank == 1: time.sleep(1000)").replace(
        '"gloo"', '"gloo", timeout=__import__("datetime").timedelta(seconds=5)'
    )
    job = python(3, source, "--start-method=fork").finish(124)
    assert job.summary["root_cause"]["rank"] == 1
    assert "LostRankError: rank 1 did not come to the check-in within 5 s" in job.stderr


def test_ranks_on_several_machines_check_in_without_a_group_of_their_own(on_two_nodes, tmp_path):
    source = small(after="dtrain.log({f'{n:0300}': n for n in range(step)})").replace(
        "    torch.manual_seed(0)", "    torch.distributed.new_group = None"
    )
    (tmp_path / "script.py").write_text(textwrap.dedent(source))
    words = ["--start-method=fork", "--run-dir=run", "--resume", "script.py"]
    for steps in ("6", "8"):
        on_two_nodes([1, 2], *words, env={"STEPS": steps})
    assert [(line["rank"], len(line)) for line in lines_in(tmp_path / "run")] == [
        (1, 4 + n) for n in range(1, 9)
    ]


def test_pytorchs_own_loader_reads_shards_from_our_checkpoint(launch, python):
    saved = launch(3, *forked("zero --steps=3")).finish().run_dir
    source = f"""
        import sys, torch, dtrain
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
        sys.path.append({str(program("ddp")[0].parent)!r})
        sys.argv.append("fsdp")
        from tracked_parts import make_model
        torch.distributed.init_process_group("gloo")
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        model = torch.distributed.fsdp.fully_shard(make_model(), mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters())
        state = dict(zip(["model", "optimizer"], get_state_dict(model, optimizer)))
        dcp.load(state, storage_reader=dtrain.StorageReader({str(saved)!r}))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        for _ in dtrain.Checkpointer({{"model": model, "optimizer": optimizer}}).steps(1):
            pass
        torch.distributed.destroy_process_group()
    """
    assert_same_state(python(2, source, "--start-method=fork").finish().run_dir, saved)


def test_dtensors_on_a_mesh_of_two_dimensions_come_back_on_another(python):
    source = """
        import os, torch, dtrain
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor
        torch.distributed.init_process_group("gloo")
        is_first = torch.distributed.get_world_size() == 4
        mesh = torch.distributed.init_device_mesh("cpu", (2, 2) if is_first else (3,))
        ways = [[Shard(0), Shard(1)], [Replicate(), Shard(1)], [Replicate()] * 2, [Shard(0)] * 2]
        ways = ways if is_first else [[Shard(1)], [Replicate()], [Shard(0)], [Shard(0)]]
        wholes = [torch.arange(35.0).view(5, 7) + at for at in range(3)] + [torch.ones(1, 3)]
        parts = {
            str(at): distribute_tensor(whole * is_first, mesh, way)
            for at, (whole, way) in enumerate(zip(wholes, ways))
        }
        for _ in dtrain.Checkpointer({"parts": parts}).steps(1):
            pass
        assert all(part.full_tensor().equal(whole) for part, whole in zip(parts.values(), wholes))
        torch.distributed.destroy_process_group()
    """
    first = python(4, source, "--start-method=fork").finish()
    manifest = json.loads((checkpoint_of(first, 1) / "manifest.json").read_text())
    counts = [
        sum(len(group["pieces"]) for group in manifest["groups"] if f"parts/{at}" in group["names"])
        for at in range(4)
    ]
    assert counts == [4, 2, 1, 1]
    job = python(3, source, "--resume", "--start-method=fork", run_dir=first.run_dir).finish()
    assert "resuming after step 1" in job.stdout


@pytest.mark.any_pytorch
def test_fsdp1_is_refused_before_any_step(python):
    source = """
        import torch, dtrain
        from torch.distributed.fsdp import FullyShardedDataParallel
        torch.distributed.init_process_group("gloo")
        inner = FullyShardedDataParallel(torch.nn.Linear(4, 4), device_id=torch.device("cpu"))
        dtrain.Checkpointer({"model": torch.nn.Sequential(inner)})
    """
    job = python(1, source).finish(1)
    assert "cannot track 'model', which is under FSDP1" in job.summary["root_cause"]["detail"]
