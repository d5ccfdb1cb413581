"""Each training option of the config, beside plain PyTorch or beside one rank."""

import functools
import json
import statistics

import pytest
import torch
from checkpoints import checkpoint_of, read_checkpoint
from harness import ROOT
from reference import SGD, batches, largest_difference, make_model, read_split, weights
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn.functional import cross_entropy

NO_MOMENTUM = "momentum: 0, nesterov: false"
SIX_STEPS = "train.max_steps=6"


@pytest.fixture
def start_from(tmp_path):
    """Makes a PyTorch model, and the overrides that start dtrain from the same weights."""

    def make(name):
        torch.manual_seed(1)
        model = make_model(name, side=12, classes=4)
        save_file(model.state_dict(), tmp_path / "start.safetensors")
        return model, [f"model={{name: {name}, weights: start.safetensors}}"]

    return make


def train(model, optimizer, data, steps=6, loss=cross_entropy, before_step=lambda: None):
    for images, labels in batches(data, steps):
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        before_step()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.name=convnet", "ddp.sync_batchnorm=true"],
        ["model.name=convnet", "ddp.sync_batchnorm=true", "train.batch_size=2"],
        ["model.name=convnet", "ddp.sync_batchnorm=true", "train.accumulate=3"],
        ["optimizer.zero=true"],
        ["optimizer.zero=true", "ddp.sharded=true"],
        ["optimizer.zero=true", "ddp={sharded: true, backend: gloo}", "train.accumulate=2"],
        ["train.accumulate=4"],
        ["data.augment=[resized_crop, pad_crop, flip, jitter]", "data.workers=2"],
    ],
    ids=" ".join,
)
def test_three_ranks_give_the_weights_of_one(launch, config, overrides):
    # Without BatchNorm, only augmentation may change the result at all.
    changes_result = "model.name=convnet" in overrides or "augment" in overrides[0]
    alone = launch(1, config, SIX_STEPS, *overrides * changes_result).finish()
    together = launch(3, config, SIX_STEPS, *overrides).finish()
    assert largest_difference(weights(together), weights(alone)) < 2e-4


@pytest.mark.parametrize(("name", "steps"), [("convnet", 6), ("resnet18", 1), ("vit", 6)])
def test_models_train_as_in_pytorch(launch, config, data, start_from, name, steps):
    model, overrides = start_from(name)
    job = launch(3, config, f"train.max_steps={steps}", "ddp.sync_batchnorm=true", *overrides)
    expected = train(model, SGD(model.parameters()), data, steps)
    assert largest_difference(weights(job.finish()), expected) < 2e-4


@pytest.mark.parametrize(("name", "theirs"), [("adam", optim.Adam), ("adamw", optim.AdamW)])
def test_sharded_adam_is_pytorchs(launch, config, data, start_from, name, theirs):
    model, overrides = start_from("mlp")
    options = "lr: 1e-3, betas: [0.8, 0.9], eps: 1e-5, weight_decay: 0.1, zero: true"
    job = launch(
        3, config, SIX_STEPS, f"optimizer={{name: {name}, {options}, {NO_MOMENTUM}}}", *overrides
    )
    expected = train(model, theirs(model.parameters(), 1e-3, (0.8, 0.9), 1e-5, 0.1), data)
    assert largest_difference(weights(job.finish()), expected) < 1e-5


def test_a_learned_loss_is_synchronised_clipped_and_optimised(launch, config, data, start_from):
    model, overrides = start_from("mlp")
    overrides += [
        "loss={learn_temperature: true, label_smoothing: 0.1}",
        "train.clip_grad_norm=0.1",
    ]
    job = launch(3, config, SIX_STEPS, *overrides).finish()
    log_temperature = torch.zeros((), requires_grad=True)
    parameters = [*model.parameters(), log_temperature]
    expected = train(
        model,
        SGD(parameters),
        data,
        loss=lambda x, y: cross_entropy(x / log_temperature.exp(), y, label_smoothing=0.1),
        before_step=lambda: nn.utils.clip_grad_norm_(parameters, 0.1),
    )
    assert largest_difference(weights(job), expected) < 1e-6
    learned = read_checkpoint(checkpoint_of(job, 6), "loss")
    assert learned["log_temperature"].item() == pytest.approx(log_temperature.item(), rel=1e-3)
    assert log_temperature != 0


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_compression_rounds_as_pytorchs_hook_does(launch, config, data, start_from, name, dtype):
    model, overrides = start_from("mlp")
    job = launch(2, config, "train.max_steps=1", f"ddp.grad_compress={name}", *overrides).finish()
    ((images, labels),) = batches(data, 1)
    parameters = list(model.parameters())
    halves = [
        torch.autograd.grad(cross_entropy(model(images[r::2]), labels[r::2]), parameters)
        for r in (0, 1)
    ]
    for parameter, first, second in zip(parameters, *halves):
        parameter.grad = (first.to(dtype) / 2 + second.to(dtype) / 2).float()
    SGD(parameters).step()
    # A rare gradient lies on the border between two 16-bit values.
    differences = (weights(job)["fc1.weight"] - model.fc1.weight).abs()
    assert (differences > 1e-8).double().mean() < 0.002


@pytest.mark.parametrize(("name", "dtype"), [("fp16", torch.half), ("bf16", torch.bfloat16)])
def test_mixed_precision_is_pytorchs_autocast(launch, config, data, start_from, name, dtype):
    model, overrides = start_from("mlp")
    full = weights(launch(1, config, SIX_STEPS, *overrides).finish())
    jobs = [launch(n, config, SIX_STEPS, f"train.precision={name}", *overrides) for n in (1, 3)]
    optimizer, scaler = SGD(model.parameters()), torch.amp.GradScaler("cpu", enabled=name == "fp16")
    for images, labels in batches(data, 6):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    alone, together = (
        largest_difference(weights(job.finish()), model.state_dict()) for job in jobs
    )
    assert alone < largest_difference(full, model.state_dict()) / 10
    assert together < 1e-3


def test_an_overflowing_step_is_skipped_on_every_rank(launch, config, start_from):
    model, overrides = start_from("mlp")
    overrides += ["train={precision: fp16, max_steps: 1}", "data.std=0.01"]
    job = launch(3, config, *overrides, "optimizer.zero=true", "ddp.sharded=true").finish()
    assert largest_difference(weights(job), model.state_dict()) == 0
    assert read_checkpoint(checkpoint_of(job, 1), "scaler")["scale"] == 2**15


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU())
        self.last = nn.Linear(400, 4)
        self.spare = nn.Linear(1, 1)

    def forward(self, x):
        return self.last(self.body(x).flatten(1))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_file_trains_and_its_unused_layer_is_named(launch, config, data, tmp_path):
    model = Scripted()
    torch.jit.script(model).save(tmp_path / "net.pt")
    arguments = [
        config,
        SIX_STEPS,
        "model={name: torchscript, path: net.pt}",
        "ddp.sync_batchnorm=true",
    ]
    refused = launch(3, *arguments).finish(2)
    assert "model.spare.weight, model.spare.bias" in refused.summary["root_cause"]["detail"]
    job = launch(3, *arguments, "ddp.find_unused_parameters=true").finish()
    assert largest_difference(weights(job), train(model, SGD(model.parameters()), data)) < 2e-4
    assert "do not fit" in launch(1, *arguments, "data.resize=8").finish(2).stderr
    assert (
        "not a TorchScript file" in launch(1, *arguments, f"model.path={config}").finish(2).stderr
    )


def test_initial_weights_must_fit_but_for_the_last_layer(launch, config, tmp_path):
    save_file(make_model("mlp", side=12, classes=9).state_dict(), tmp_path / "nine.safetensors")
    arguments = [config, SIX_STEPS, "model.weights=nine.safetensors"]
    assert "has no fc3 for these classes" in launch(2, *arguments).finish().stdout
    job = launch(2, *arguments, "model.hidden=[512,9]").finish(2)
    assert "fc2.weight is [256, 512] there and [9, 512] here" in job.stderr


def test_metrics_are_those_of_the_whole_test_data(launch, config, data):
    overrides = ["eval={metrics: [top_k, precision, recall, f1, confusion_matrix], top_k: 2}"]
    job = launch(3, config, "train={max_steps: 10, log_every: 1}", *overrides).finish()
    model = make_model("mlp", side=12, classes=4)
    model.load_state_dict(weights(job))
    images, labels = read_split(data, "test")
    scores = model(images).detach()
    matrix = torch.zeros(4, 4).index_put_((labels, scores.argmax(1)), torch.ones(101), True)
    precision, recall = ((matrix.diag() / matrix.sum(axis)).nan_to_num() for axis in (0, 1))
    expected = {
        "top_k": (scores.topk(2).indices == labels[:, None]).any(1).double().mean(),
        "precision": precision.mean(),
        "recall": recall.mean(),
        "f1": (2 * precision * recall / (precision + recall)).nan_to_num().mean(),
    }
    reported = job.metrics("test")[-1]
    assert reported["confusion_matrix"] == matrix.tolist()
    assert [reported[name] for name in expected] == pytest.approx(
        [float(v) for v in expected.values()]
    )
    losses = [line["loss"] for line in job.metrics("train")]
    running = functools.reduce(lambda old, new: 0.98 * old + 0.02 * new, losses)
    assert job.metrics("train")[-1]["running_loss"] == pytest.approx(running)


def test_folds_are_the_same_queued_side_by_side_and_on_subgroups(launch, config):
    jobs = [launch(ranks, config, "folds=3", "eval.metrics=f1").finish() for ranks in (1, 2, 4)]
    reports = [json.loads((job.run_dir / "folds.json").read_text()) for job in jobs]
    losses = [[fold["loss"] for fold in report["folds"]] for report in reports]
    assert losses[1] == pytest.approx(losses[0], abs=1e-4)
    assert losses[2] == pytest.approx(losses[0], abs=1e-4)
    assert len(set(losses[0])) == 3
    assert [fold["samples"] for fold in reports[0]["folds"]] == [134, 133, 133]
    assert reports[0]["mean"]["loss"] == pytest.approx(statistics.mean(losses[0]))
    assert reports[0]["deviation"]["loss"] == pytest.approx(statistics.stdev(losses[0]))
    assert "fold 1/3: training" in jobs[2].stdout
    assert jobs[2].stdout.count("2 ranks") == 1
    assert "mean accuracy" in jobs[2].stdout.splitlines()[-1]


@pytest.mark.parametrize("name", ["sharded", "folds"])
def test_the_example_configs_learn(launch, name):
    job = launch(2, ROOT / "configs" / f"{name}.yaml").finish()
    last = job.stdout.rpartition("accuracy ")[2]
    assert float(last.partition("%")[0]) > 80


def test_nccl_without_a_gpu_gets_a_plain_message(launch, config):
    job = launch(2, config, "ddp.backend=nccl", env={"CUDA_VISIBLE_DEVICES": ""}).finish(2)
    assert "the nccl back end needs a GPU" in job.summary["root_cause"]["detail"]
