"""Choosing a model while it trains, and using it afterwards."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import content_of
from harness import DTRAIN, ROOT
from reference import SGD, batches, largest_difference, make_model, read_split, weights
from safetensors.torch import load_file
from torch import nn


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=convnet", "data={resize: 8, mean: 0.3, std: 0.2, augment: flip}"],
        ["loss.learn_temperature=true", "checkpoint.enabled=false"],
        ["loss.name=dino", "data.augment=flip", "model.hidden=[16]"],
    ],
)
def test_evaluate_repeats_the_last_test_on_any_rank_count(launch, config, evaluate, overrides):
    job = launch(2, config, "eval.metrics=[f1, confusion_matrix]", *overrides).finish()
    line, before = job.metrics("test")[-1], content_of(job.run_dir)
    for ranks in (1, 3):
        found = evaluate(f"--nproc-per-node={ranks}", job.run_dir)
        assert found["confusion_matrix"] == line["confusion_matrix"]
        assert (found["samples"], found["loss"]) == (101, pytest.approx(line["loss"], abs=1e-5))
    assert content_of(job.run_dir) == before


def test_predict_gives_pytorchs_answers_in_order(launch, config, data, predict, tmp_path):
    job = launch(1, config, "model.name=convnet", "data={mean: 0.3, std: 0.2}").finish()
    images = read_split(data, "test")[0]
    model = make_model("convnet", side=12, classes=4).eval()
    model.load_state_dict(weights(job))
    chances, classes = model((images - 0.3) / 0.2).softmax(1).max(1)
    np.save(tmp_path / "images", (images[:, 0] * 255).round().byte().numpy())
    for ranks, source in ((1, data / "t10k-images-idx3-ubyte.gz"), (3, "images.npy")):
        rows = predict(f"--nproc-per-node={ranks}", job.run_dir, source)
        assert [int(row["prediction"]) for row in rows] == classes.tolist()
        assert [float(row["probability"]) for row in rows] == pytest.approx(
            chances.tolist(), abs=1e-5
        )


def test_what_cannot_be_evaluated_or_predicted_is_refused_plainly(
    launch, shell, config, start, tmp_path
):
    run = launch(1, config, "checkpoint.enabled=false").finish().run_dir
    np.save(tmp_path / "small", np.zeros((2, 5, 5), "u1"))
    before = (tmp_path / "small.npy").read_bytes()
    for words, complaint in [
        (["evaluate", "nowhere"], "is no run directory"),
        (["evaluate", shell(1, "true").finish().run_dir], "has no config.yaml"),
        (["evaluate", run, "--weights=best"], "has no best checkpoint; use --weights last"),
        (["evaluate", run, "--split=validation"], "the run has no data.validation"),
        (["evaluate", run, "eval.metric=f1"], "did you mean 'eval.metrics'?"),
        (["evaluate", run, "data.path=moved"], f"no longer at '{tmp_path}/moved'"),
        (["predict", run, "small.npy"], "--output is missing"),
        (["predict", run, "small.npy", "-o", "./small.npy"], "is the input"),
        (["predict", run, "small.npy", "-o", "no/out.csv"], "No such file or directory"),
        (
            ["predict", run, "small.npy", "-o", "out.csv"],
            "[1, 5, 5], but the training images are [1, 12, 12]",
        ),
    ]:
        assert complaint in start(DTRAIN, *words).finish(2).stderr
    assert (tmp_path / "small.npy").read_bytes() == before
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("name", ["run-v1", "checkpoint-v1", "checkpoint-v2"])
def test_a_run_from_before_model_json_is_evaluated(evaluate, tmp_path, name):
    run = shutil.copytree(ROOT / "tests" / "fixtures" / name, tmp_path / "old")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert evaluate(run)["loss"] == pytest.approx(
        [x for x in lines if x["split"] == "test"][-1]["loss"], abs=1e-5
    )


def test_validation_data_chooses_the_best_and_stops_the_run_early(launch, config, evaluate):
    arguments = [
        config,
        "data.validation=0.25",
        "checkpoint.best=loss",
        "train={epochs: 90, patience: 3}",
    ]
    job = launch(2, *arguments).finish()
    losses = [line["loss"] for line in job.metrics("validation")]
    assert len(losses) == np.argmin(losses) + 1 + 3 < 90
    assert "on 300 samples" in job.stdout
    assert "stopped early" in job.stdout
    (tested,) = job.metrics("test")
    assert evaluate(job.run_dir, "--split=validation")["loss"] == pytest.approx(
        min(losses), abs=1e-6
    )
    assert evaluate(job.run_dir, "--weights=last")["loss"] == pytest.approx(
        tested["loss"], abs=1e-6
    )

    # The count of evaluations without a gain survives a resume, and so does the stop.
    cut = launch(2, *arguments, f"train.max_steps={tested['step'] - 6}").finish()
    for _ in range(2):
        resumed = launch(2, "--resume", *arguments, run_dir=cut.run_dir).finish()
        assert largest_difference(weights(resumed), weights(job)) == 0
    assert (
        "data.validation was" in launch(2, "--resume", config, run_dir=cut.run_dir).finish(2).stderr
    )


@pytest.mark.parametrize("given", ["[1, 0, 2.5, 4]", "balanced"])
def test_class_weights_are_pytorchs(launch, config, data, given):
    model = make_model("mlp", side=12, classes=4)
    model.load_state_dict(
        weights(launch(1, config, "optimizer.lr=0", "train.max_steps=1").finish())
    )
    counts = read_split(data, "train")[1].bincount()
    each = 400 / (4 * counts) if given == "balanced" else torch.tensor(json.loads(given))
    optimizer = SGD(model.parameters())
    for images, labels in batches(data, 5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels, each).backward()
        optimizer.step()
    job = launch(
        3, config, f"loss.class_weights={given}", "train={max_steps: 5, accumulate: 2}"
    ).finish()
    assert largest_difference(weights(job), model.state_dict()) < 1e-6


@pytest.mark.parametrize("scripted", [False, True])
def test_frozen_layers_keep_their_weights_and_statistics(
    launch, config, evaluate, tmp_path, scripted
):
    first = launch(1, config, "model.name=convnet").finish()
    model = ["model.name=convnet", f"model.weights={first.run_dir}"]
    if scripted:
        torch.jit.script(make_model("convnet", side=12, classes=4)).save(tmp_path / "net.pt")
        model[0] = "model={name: torchscript, path: net.pt}"
    job = launch(
        2, config, *model, "model.freeze=[conv*, bn1]", "optimizer.zero=true", "ddp.sharded=true"
    ).finish()
    before, after = weights(first), weights(job)
    assert {name.split(".")[0] for name in after if not after[name].equal(before[name])} == {
        "bn2",
        "fc1",
        "fc2",
    }
    assert (
        "the nearest is 'conv1'" in launch(1, config, *model, "model.freeze=cnv1").finish(2).stderr
    )
    (tmp_path / "net.pt").unlink(missing_ok=True)
    assert evaluate(job.run_dir)["loss"] == pytest.approx(job.metrics("test")[-1]["loss"], abs=1e-6)


def test_the_settings_for_a_gpu_change_nothing_on_the_cpu(launch, config):
    arguments = [config, "data.augment=[flip, pad_crop]", "eval.metrics=f1"]
    job = launch(
        2, *arguments, "data.on_device=always", "train={cuda_graph: true, deterministic: true}"
    ).finish()
    assert job.stderr.count("train.cuda_graph needs a GPU") == 1
    assert largest_difference(weights(job), weights(launch(2, *arguments).finish())) == 0


@pytest.mark.usefixtures("in_own_folder")
def test_the_manuals_python_gives_what_predict_does(start, predict, tmp_path):
    run = tmp_path / "runs" / "pendulum"
    start(
        DTRAIN, "launch", "--run-dir", run, ROOT / "configs" / "table.yaml", "train.epochs=3"
    ).finish()
    (tmp_path / "new.csv").write_text("length,angle,place\n1.2,30,Moon\n")
    (code,) = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/cpp/predicting.md").read_text(), re.DOTALL
    )
    names = {}
    exec(code, names)
    (row,) = predict(run, "new.csv", "--weights=last")
    assert names["prediction"] == pytest.approx(float(row["prediction"]), rel=1e-5)
    assert names["weights"].keys() == load_file(run / "model.safetensors").keys()
