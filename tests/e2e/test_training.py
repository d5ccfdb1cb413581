"""The built-in worker, checked against itself on other rank counts and against PyTorch."""

import gzip
import re

import pytest
import torch
import yaml
from harness import DTRAIN, FASHION, PROGRAMS, ROOT, SMOKE, TORCHRUN, WORKER, free_port
from reference import largest_difference, make_model, read_split, weights, write_idx_folder
from safetensors.torch import load_file


def score(model, images, labels):
    with torch.no_grad():
        scores = model.eval()(images)
    loss = torch.nn.functional.cross_entropy(scores, labels).item()
    return loss, (scores.argmax(1) == labels).double().mean().item()


def test_the_smoke_config_learns_and_only_rank_0_reports(launch):
    job = launch(2, SMOKE).finish()
    assert job.metrics("test")[-1]["accuracy"] > 0.85
    assert [m["step"] for m in job.metrics("train")] == [1, 50, 96]
    assert [(m["epoch"], m["step"], m["samples"]) for m in job.metrics("test")] == [
        (1, 32, 512),
        (2, 64, 512),
        (3, 96, 512),
    ]
    assert job.stdout.count("accuracy") == 3
    assert re.search(r"step 50/96 .*loss .* samples/s .* left\n", job.stdout)
    assert not re.search("[\r\x1b]", job.stdout)
    assert job.stderr == ""


def test_a_terminal_gets_a_bar_that_leaves_no_trace(launch, terminal):
    # A smaller model may be trained before the bar is first drawn.
    terminal.finish(launch(2, SMOKE, "model.hidden=[2048,2048]", **terminal.popen_options()))
    assert re.search(r"\[#+ *\] +\d+%  loss \S+  \d+ samples/s  .* left", terminal.raw())
    assert [line for line in terminal.screen() if "#" in line or "[" in line] == []
    assert sum(line.startswith("epoch") for line in terminal.screen()) == 3


@pytest.mark.parametrize(
    ("overrides", "rank_counts"),
    [
        pytest.param([], [2, 3], id="batch-50"),
        pytest.param(["train.batch_size=57"], [3], id="last-batch-of-one"),
        pytest.param(["train.batch_size=5"], [8], id="more-ranks-than-samples"),
    ],
)
def test_the_rank_count_changes_nothing(launch, config, overrides, rank_counts):
    arguments = [config, "train.max_steps=15", "train.log_every=4", *overrides]
    alone = launch(1, *arguments).finish()
    assert alone.metrics("train")[-1]["step"] == 15
    for ranks in rank_counts:
        job = launch(ranks, *arguments).finish()
        assert largest_difference(weights(job), weights(alone)) < 1e-4
        for split, keys in (("train", ["step", "loss"]), ("test", ["loss", "accuracy", "samples"])):
            found, expected = ([m[k] for m in j.metrics(split) for k in keys] for j in (job, alone))
            assert found == pytest.approx(expected, abs=1e-4)


def test_a_rank_without_samples_does_not_hang_a_convnet(launch, config):
    job = launch(3, config, "model.name=convnet", "train={batch_size: 2, max_steps: 5}").finish()
    assert all(tensor.isfinite().all() for tensor in weights(job).values())
    assert job.metrics("test")[-1]["samples"] == 101


def test_our_ddp_matches_an_unchanged_python_ddp_script(launch, config, data, tmp_path):
    launch(2, PROGRAMS / "torch_ddp.py", data, tmp_path).finish()
    for name in ("mlp", "convnet"):
        ours = weights(launch(2, config, f"model.name={name}").finish())
        assert largest_difference(ours, load_file(tmp_path / f"{name}.safetensors")) < 1e-5
        torch.manual_seed(7)
        assert largest_difference(ours, make_model(name, 12, 4).state_dict()) > 1e-2


@pytest.mark.parametrize("name", ["mlp", "convnet"])
def test_python_gets_the_reported_accuracy_from_the_weights(launch, config, data, name):
    job = launch(3, config, f"model.name={name}", "model.dropout=0.2").finish()
    model = make_model(name, side=12, classes=4)
    model.load_state_dict(weights(job))
    reported = job.metrics("test")[-1]
    expected = score(model, *read_split(data, "test"))
    assert (reported["loss"], reported["accuracy"]) == pytest.approx(expected, abs=1e-5)


def test_the_worker_trains_alone_under_torchrun_and_by_hand(launch, start, config, tmp_path):
    expected = weights(launch(2, config).finish())

    def worker(name):
        return [WORKER, "--run-dir", tmp_path / name, config]

    loopback = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    start(*worker("alone")).finish()
    torchrun = [TORCHRUN, "--nproc-per-node=2", "--local-addr=127.0.0.1", "--no-python"]
    start(*torchrun, *worker("torchrun"), env=loopback).finish()
    place = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        **loopback,
    }
    for rank in [start(*worker("by hand"), env={**place, "RANK": rank}) for rank in "01"]:
        rank.finish()
    for name in ("alone", "torchrun", "by hand"):
        assert largest_difference(load_file(tmp_path / name / "model.safetensors"), expected) < 1e-5


def test_the_saved_config_repeats_the_run(launch, start, config, tmp_path):
    first = launch(2, config, "schedule={name: cosine, warmup_epochs: 0.5}").finish()
    saved = yaml.safe_load((first.run_dir / "config.yaml").read_text())
    assert saved["model"]["hidden"] == [512, 256]
    assert saved["launch"]["nproc_per_node"] == 2
    assert saved["optimizer"]["weight_decay"] == 1e-3
    start(DTRAIN, "launch", first.run_dir / "config.yaml").finish()
    (again,) = (tmp_path / "runs").glob("job-*")
    assert largest_difference(load_file(again / "model.safetensors"), weights(first)) == 0


def test_plain_idx_files_give_the_same_weights(launch, config, tmp_path):
    plain = write_idx_folder(tmp_path / "plain", gzipped=False)
    jobs = [launch(1, config, *override).finish() for override in ([], [f"data.path={plain}"])]
    assert largest_difference(*map(weights, jobs)) == 0


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda data: data[: len(data) // 2], "is truncated"),
        (lambda data: data[:-4], "is truncated"),
        (lambda data: data[:-8] + b"\0\0\0\0" + data[-4:], "is damaged"),
        (lambda data: gzip.compress(b"\0\0\x08\x01\0\0\0\x01x"), "should hold images"),
    ],
)
def test_a_bad_data_file_is_named_and_costs_no_restart(launch, config, data, damage, complaint):
    file = data / "train-images-idx3-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    job = launch(2, "--max-restarts=3", config).finish(2)
    assert f"{file}: {complaint}" in job.summary["root_cause"]["detail"]
    assert job.summary["restarts"] == 0


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs scripts/get-data fashion-mnist")
def test_one_epoch_of_fashion_mnist(launch):
    job = launch(2, ROOT / "configs" / "fashion_mnist.yaml", "train.epochs=1").finish()
    (reported,) = job.metrics("test")
    assert reported["samples"] == 10_000
    assert reported["accuracy"] >= 0.88
    model = make_model("convnet", side=28, classes=10)
    model.load_state_dict(weights(job))
    assert score(model, *read_split(FASHION, "test"))[1] == pytest.approx(
        reported["accuracy"], abs=2e-4
    )
