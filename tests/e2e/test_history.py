"""Checkpoints that stay for good, and what becomes of them: lists, forks and exports."""

import json

import dtrain
import pytest
import torch
from checkpoints import content_of, saved_steps
from harness import DTRAIN, PROGRAMS, SMOKE
from safetensors.torch import load_file

KEPT = [SMOKE, "checkpoint.every_steps=10", "checkpoint.keep_every=25", "train.log_every=5"]


def losses_of(job):
    return [(one["step"], one["loss"]) for one in job.metrics("train")]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_nth_step_stays_and_is_listed(launch, start):
    job = launch(2, *KEPT).finish()
    last = job.metrics("train")[-1]["step"]
    listed = start(DTRAIN, "checkpoints", "--json", job.run_dir).finish().stdout.splitlines()
    saves = [*map(json.loads, listed)]
    assert [one["step"] for one in saves] == sorted(saved_steps(job))
    assert [one["step"] for one in saves if one["is_kept"]] == [*range(25, last + 1, 25)]
    assert len(saves) <= last // 25 + 3
    assert [one["score"]["name"] for one in saves if one["is_best"]] == ["accuracy"]
    # A later job without that setting still leaves them.
    more = ["train.epochs=4", "checkpoint.keep_every=~"]
    start(DTRAIN, "launch", "--resume", job.run_dir, *more).finish()
    table = start(DTRAIN, "checkpoints", job.run_dir).finish().stdout
    assert table.split()[:5] == ["STEP", "AGE", "SIZE", "SCORE", "PLACE"]
    assert table.count("kept for good") == last // 25


def test_a_fork_goes_on_as_its_parent_did_or_with_new_settings(launch, start, tmp_path):
    parent = launch(2, *KEPT).finish()
    before, flag = content_of(parent.run_dir), f"--fork-from={parent.run_dir}@50"
    same = launch(2, flag).finish()
    assert "resuming after step 50" in same.stdout
    assert losses_of(same) == losses_of(parent)
    assert_same(*(load_file(one.run_dir / "model.safetensors") for one in (same, parent)))
    lower = launch(2, flag, "optimizer.lr=0.001").finish()
    assert "optimizer.lr was 0.05 and is now 0.001" in lower.stderr
    assert [ours == theirs for ours, theirs in zip(losses_of(lower), losses_of(parent))] == [
        step <= 50 for step, _ in losses_of(parent)
    ]
    # A scheduler that requeues the fork repeats its command.
    again = launch(2, flag, "--resume", "train.epochs=4", run_dir=lower.run_dir).finish()
    assert "resuming after step 50" not in again.stdout
    start(DTRAIN, "report", lower.run_dir, "--output", "page.html").finish()
    page = (tmp_path / "page.html").read_text()
    assert f"<h2>{parent.run_dir.name}</h2>" in page
    assert "at step 50" in page
    assert content_of(parent.run_dir) == before
    for wrong, words in [("@51", "no checkpoint of step 51"), ("@last", "or in @best")]:
        refused = launch(2, f"--fork-from={parent.run_dir}{wrong}").finish(2)
        assert words in refused.stderr
        assert not refused.run_dir.exists()


def test_a_fork_of_a_later_training_has_the_earlier_ones_too(python, launch, tmp_path):
    source = """
    import os, dtrain, torch
    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    for phase in range(2):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        state = {"model": model, "optimizer": optimizer}
        checkpoints = dtrain.Checkpointer(state, os.environ.get("FOLDER"), keep_every=4)
        for step in checkpoints.steps(6 + 4 * phase):
            print("step", phase, step)
            model(torch.randn(2)).sum().backward(); optimizer.step(); optimizer.zero_grad()
    print(model.weight.tolist())
    """
    parent = python(1, source).finish()
    fork = launch(1, f"--fork-from={parent.run_dir}@8").finish()
    assert fork.stdout.splitlines()[-3:] == parent.stdout.splitlines()[-3:]
    assert fork.stdout.count("\nstep ") == 2
    named = python(1, source, env={"FOLDER": "mine"}).finish()
    assert "would train on in that" in launch(1, f"--fork-from={named.run_dir}").finish(2).stderr


def test_the_workers_best_or_any_step_is_exported(launch, start, tmp_path):
    job = launch(2, *KEPT, "optimizer.zero=true").finish()
    for wanted, place in [("", ""), ("@best", "best"), ("@25", "step-00000025")]:
        output = tmp_path / f"at{wanted}.safetensors"
        start(DTRAIN, "export", f"{job.run_dir}{wanted}", "--output", output).finish()
        assert_same(load_file(output), dtrain.load(job.run_dir / "checkpoints" / place)["model"])
    assert "exists" in start(DTRAIN, "export", job.run_dir, "--output", output).finish(2).stderr


def test_shards_and_stages_are_exported_whole(python, start, tmp_path):
    source = """
    import dtrain, torch
    from torch.distributed.fsdp import fully_shard
    torch.distributed.init_process_group("gloo")
    torch.manual_seed(rank := torch.distributed.get_rank())
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    stage = torch.nn.ModuleDict({f"layer{rank}": torch.nn.Linear(3, 3)})
    shards = fully_shard(torch.nn.Linear(3, 5), mesh=mesh)
    for name, model in [("shards", shards), ("stages", stage)]:
        for _ in dtrain.Checkpointer({"net": model}, name).steps(1):
            pass
    """
    python(2, source).finish()
    for name, count in [("shards", 2), ("stages", 4)]:
        start(DTRAIN, "export", name, "--output", f"{name}.safetensors").finish()
        exported = load_file(tmp_path / f"{name}.safetensors")
        assert len(exported) == count
        assert_same(exported, dtrain.load(tmp_path / name)["net"])


@pytest.mark.models
@pytest.mark.parametrize("kind", ["whole", "lora"])
def test_from_pretrained_loads_what_is_exported(launch, start, tmp_path, kind):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    job = launch(2, "--attach", PROGRAMS / "unedited.py", kind).finish()
    start(DTRAIN, "export", job.run_dir, "--output", "ours").finish()
    name = "adapter_model.safetensors" if kind == "lora" else "model.safetensors"
    assert_same(*(load_file(tmp_path / one / name) for one in ("ours", "theirs")))
    loader = peft.AutoPeftModelForCausalLM if kind == "lora" else transformers.AutoModelForCausalLM
    ours, theirs = (loader.from_pretrained(tmp_path / one) for one in ("ours", "theirs"))
    assert_same(*(one(torch.arange(8)[None]).logits for one in (ours, theirs)))
