"""Loops over epochs, ranks that run out of data, and an epoch that goes on with other ranks."""

import collections
import contextlib
import json
import os
import signal

import dtrain
import pytest
import torch
from checkpoints import saved_steps

FORK = "--start-method=fork"


def by_epochs(folder, *counts, leaves_at=None, every_steps=0):
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(torch.arange(4.0)[:, None], shuffle=True)
    state, seen = {"model": model, "optimizer": optimizer, "data": loader}, []
    checkpoints = dtrain.Checkpointer(state, folder, every_steps, keep=99)
    for count in counts:
        for epoch in checkpoints.epochs(count):
            for i, x in enumerate(loader):
                model(x).sum().backward()
                if i % 2:
                    optimizer.step(), optimizer.zero_grad()
                    dtrain.log(epoch=epoch)
                    seen.append((epoch, i, checkpoints.step, model.weight.item()))
                if checkpoints.step == leaves_at:
                    break
            if checkpoints.step == leaves_at:
                break
            dtrain.log(epoch=epoch, split="test")
    checkpoints.save()
    checkpoints.close()
    return seen


@pytest.mark.usefixtures("in_own_folder")
def test_a_step_of_an_epoch_is_an_update(tmp_path, capfd):
    seen = by_epochs(None, 3, every_steps=1)
    assert [one[:3] for one in seen] == [
        (step // 2, step % 2 * 2 + 1, step + 1) for step in range(6)
    ]
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [(one["step"], one["epoch"]) for one in lines if one["split"] == "test"] == [
        (2, 0),
        (4, 1),
        (6, 2),
    ]
    assert len(list((tmp_path / "checkpoints").glob("step-*"))) == 6
    assert by_epochs("checkpoints", 3) == []
    assert "nothing is left to do: this loop ends after 3 epochs" in capfd.readouterr().err


@pytest.mark.usefixtures("in_own_folder")
def test_epochs_go_on_after_a_break_and_across_two_loops():
    whole = by_epochs("whole", 4)
    assert (
        by_epochs("a", 4, leaves_at=3) + by_epochs("a", 4, leaves_at=6) + by_epochs("a", 4) == whole
    )
    assert by_epochs("b", 1, 4, leaves_at=5) + by_epochs("b", 1, 4) == whole


@pytest.mark.usefixtures("in_own_folder")
def test_a_rate_that_is_set_after_the_restore_of_ones_own_loop_stays():
    def run(rate, count):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)
        loader = torch.utils.data.DataLoader(range(9))
        state = {"optimizer": optimizer, "data": loader}
        with contextlib.closing(dtrain.Checkpointer(state, "a", every_steps=1)) as checkpoints:
            step = checkpoints.restore()
            optimizer.param_groups[0]["lr"] = rate
            for _ in loader:
                checkpoints.after_step(step := step + 1)
                if step == count:
                    return optimizer.param_groups[0]["lr"]

    assert [run(0.1, 3), run(0.01, 5)] == [0.1, 0.01]


def test_a_stop_in_an_endless_accumulation_writes_the_last_snapshot(python):
    source = """
        import torch, dtrain
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in dtrain.Checkpointer({"model": model, "optimizer": optimizer}).steps(10**9):
            model(torch.ones(1)).backward()
            if step == 1:
                optimizer.step(); optimizer.zero_grad()
            if step == 9:
                print("accumulating", flush=True)
    """
    job = python(1, source)
    job.wait_for_output("accumulating")
    job.signal(signal.SIGTERM)
    assert "stopping after step 1 on SIGTERM" in job.finish(143).stdout
    assert saved_steps(job) == [1]


JOINED = """
    import os, sys, torch, dtrain
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank, attempt = dist.get_rank(), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

    def run(shape, is_tracked):
        torch.manual_seed(rank)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = torch.utils.data.DataLoader(torch.randn(4 + 3 * rank, 2), shuffle=True)
        state = {"model": model, "optimizer": optimizer, "data": loader}
        checkpoints = is_tracked and dtrain.Checkpointer(state, shape, every_steps=1)

        def train(x):
            kills = {("epochs", 5, 0), ("epochs", 9, 1)}
            if is_tracked and rank == 1 and (shape, checkpoints.step, attempt) in kills:
                os.kill(os.getpid(), 9)
            optimizer.zero_grad(); model(x).square().sum().backward(); optimizer.step()

        if shape == "steps":
            with model.join():
                for x, _ in zip(loader, checkpoints.steps(6) if is_tracked else range(6)):
                    train(x)
        else:
            for epoch in checkpoints.epochs(3) if is_tracked else range(3):
                try:
                    with model.join(throw_on_early_termination=shape == "throwing"):
                        for x in loader:
                            train(x)
                except RuntimeError as error:
                    assert "exhausted" in str(error)
        return model.module.weight.tolist(), is_tracked and checkpoints.step

    for shape in ("epochs", "throwing", "steps"):
        (plain, _), (tracked, step) = run(shape, False), run(shape, True)
        print(shape, rank, "is exact:", plain == tracked, "at step", step, flush=True)
    dist.destroy_process_group()
"""


def test_ranks_that_run_out_of_data_join_and_agree_on_the_step(python):
    job = python(2, JOINED, FORK, "--max-restarts=2").finish()
    for shape, step in [("epochs", 21), ("throwing", 12), ("steps", 6)]:
        for rank in range(2):
            assert f"{shape} {rank} is exact: True at step {step}" in job.stdout
    # Nothing is saved once a rank has run out, which the first does after its fourth step.
    assert "resuming after step 3" in job.stdout
    assert "resuming after step 9" in job.stdout


def test_ranks_at_different_steps_form_no_checkpoint(python):
    source = """
        import torch, dtrain
        torch.distributed.init_process_group("gloo")
        checkpoints = dtrain.Checkpointer({})
        checkpoints.restore()
        checkpoints.after_step(1 + torch.distributed.get_rank())
    """
    job = python(2, source, FORK).finish(1)
    assert "some ranks are after step 1 and others after step 2" in job.stderr
    assert saved_steps(job) == []


def test_shards_whose_replicas_differ_are_each_kept(python):
    source = """
        import torch, dtrain
        from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
        torch.distributed.init_process_group("gloo")
        mesh, rank = init_device_mesh("cpu", (2, 1)), torch.distributed.get_rank()
        for count in (1, 2):
            part = torch.zeros(2)
            state = {"tensor": DTensor.from_local(part, mesh, [Replicate(), Shard(0)])}
            for step in dtrain.Checkpointer(state, "kept").steps(count):
                part += 1 + rank
        assert part.tolist() == [2 + 2 * rank] * 2, part
    """
    assert "the ranks' replicas differ" in python(2, source, FORK).finish().stderr


REMAINING = """
    import os, torch, dtrain
    from torch.utils.data import DataLoader, DistributedSampler
    torch.distributed.init_process_group("gloo")
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    sampler = DistributedSampler(range(53))
    known = DataLoader(range(53), 3, sampler=sampler, num_workers=1)
    own = DataLoader(range(53), 1, sampler=list(range(rank, 48, ranks)))
    checkpoints = dtrain.Checkpointer({"known": known, "own": own}, every_steps=1)
    for epoch in checkpoints.epochs(2):
        sampler.set_epoch(epoch + 1)
        for i, (batch, _) in enumerate(zip(known, own)):
            if str(checkpoints.step) == os.environ.get("LAST"):
                checkpoints.save()
                torch.distributed.barrier()
                os._exit(1)
            print("trained", epoch, i + 1 == len(known), *batch.tolist(), flush=True)
"""


def test_on_other_ranks_the_rest_of_the_epoch_comes_once_or_it_begins_again(python, tmp_path):
    run = {"run_dir": tmp_path / "run"}
    jobs = [python(2, REMAINING, FORK, env={"LAST": "2"}, **run).finish(1)]
    jobs.append(python(3, REMAINING, FORK, "--resume", env={"LAST": "4"}, **run).finish(1))
    jobs.append(python(1, REMAINING, FORK, "--resume", **run).finish())
    lines = [
        one.split("trained ")[1].split()
        for job in jobs
        for one in job.stdout.splitlines()
        if "trained" in one
    ]
    for epoch in "01":
        seen = collections.Counter(
            int(one) for line in lines if line[0] == epoch for one in line[2:]
        )
        assert seen == collections.Counter(range(53))
        assert [line[1] for line in lines if line[0] == epoch][-2:] == ["False", "True"]
    assert "'known' goes on with the 47 samples that remain of its epoch" in jobs[1].stderr
    assert "'own' cannot tell which samples remain" in jobs[1].stderr


def test_a_killed_rank_is_blamed_though_the_launcher_first_hears_of_its_survivor(python, tmp_path):
    source = """
        import atexit, os, pathlib, time, torch, dtrain
        torch.distributed.init_process_group("gloo")
        atexit.register(time.sleep, 60)
        atexit.register(pathlib.Path("raised").touch)
        for step in dtrain.Checkpointer({}, every_seconds=0).steps(10**9):
            if step == 2:
                print("stepping", flush=True)
    """
    job = python(2, source, "--shutdown-timeout=1")
    job.wait_for_output("stepping")
    victim = job.pid_of(1)
    job.signal(signal.SIGSTOP)
    os.kill(victim, signal.SIGKILL)
    job.wait_for((tmp_path / "raised").exists, "the survivor's exception")
    job.signal(signal.SIGCONT)
    assert "root cause: rank 1" in job.finish(137).stderr
