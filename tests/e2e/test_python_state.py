"""What the Python package stores and refuses, within one process."""

import collections
import copy
import glob
import json
import pathlib
import random
import shutil
import signal
import subprocess
import sys

import dtrain
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import read_checkpoint
from harness import ROOT
from safetensors.torch import load_file
from torch import nn

FIXTURES = ROOT / "tests" / "fixtures"
pytestmark = pytest.mark.usefixtures("in_own_folder")


def save(state, step=1, folder="checkpoints", **options):
    checkpoints = dtrain.Checkpointer(state, folder, **options)
    for _ in checkpoints.steps(step):
        pass


def restore(state, folder="checkpoints", **options):
    checkpoints = dtrain.Checkpointer(state, folder, **options)
    try:
        return checkpoints.restore()
    finally:
        checkpoints.close()


def assert_identical(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.layout) == (
            expected.dtype,
            expected.shape,
            expected.layout,
        )
        assert repr(found.to_dense().tolist()) == repr(expected.to_dense().tolist())
    elif isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_identical(list(found.values()), list(expected.values()))
    elif isinstance(expected, (list, tuple, collections.deque)):
        for one, other in zip(found, expected, strict=True):
            assert_identical(one, other)
    else:
        assert repr(found) == repr(expected)


LEAVES = [
    *(None, True, 0, -(2**80), 0.1, -0.0, float("inf"), float("nan"), 1 + 2j, range(2, 9, 3)),
    *("", "$", "$model/weight", "é\n\udcff", b"", b"\0\xff", bytearray(b"x"), pathlib.Path("a/b")),
    *(torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), frozenset([1]), {2}),
    *(np.float32(0.1), np.bool_(True), np.arange(6, dtype=">u2").reshape(2, 3).T, np.array("é")),
    *(torch.tensor(3), torch.empty(0, 4), torch.tensor([True]), torch.tensor([float("-inf")])),
    *(
        torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1),
        torch.arange(9)[::2],
        torch.ones(1).expand(3),
    ),
    *(
        torch.tensor([[1 + 2j, 3j]]).T,
        torch.ones(2).to(torch.float8_e4m3fn),
        torch.eye(3).to_sparse(),
    ),
    collections.Counter({30: 1, 80: 2}),
    collections.defaultdict(list, a=[1]),
]


def random_tree(dice, depth):
    kind = dice.choice([None, list, tuple, dict, collections.OrderedDict, collections.deque])
    if depth == 0 or kind is None:
        return dice.choice(LEAVES)
    items = [random_tree(dice, depth - 1) for _ in range(dice.randrange(4))]
    if kind in (dict, collections.OrderedDict):
        return kind(zip(dice.sample(["a", "a/0", "$", "0", 0, (1, "b"), None], len(items)), items))
    return kind(items)


def test_every_value_comes_back_with_its_type():
    dice = random.Random(1)
    values = {"leaves": LEAVES, "trees": [random_tree(dice, 4) for _ in range(60)]}
    save({"values": values})
    restored = {"stale": 1}
    assert restore({"values": restored}) == 1
    assert_identical(restored, values)
    assert_identical(dtrain.load(".")["values"], values)


def test_importing_the_package_and_logging_need_no_pytorch():
    source = "import sys, dtrain; dtrain.log(loss=1); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", source], check=True)
    assert json.loads(pathlib.Path("metrics.jsonl").read_text())["loss"] == 1
    assert pathlib.Path(dtrain.__file__).with_name("py.typed").exists()


def test_what_cannot_be_stored_is_refused_after_the_first_step():
    checkpoints = dtrain.Checkpointer({"mine": {"settings": [1, {"rule": len}]}})
    steps = []
    with pytest.raises(dtrain.CheckpointError, match="'mine/settings/1/rule', which is a builtins"):
        steps.extend(checkpoints.steps(1000))
    checkpoints.close()
    assert steps == [1]


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"epoch": 3}, {}, "cannot track 'epoch', a int: it needs the methods state_dict"),
        ({"a/b": {}}, {}, "cannot track anything as 'a/b'"),
        (nn.ReLU(), {}, "takes a dict such as"),
        ({}, {"keep": 0}, "keep must be a whole number of at least 1, not 0"),
        ({}, {"every_steps": 2.5}, "every_steps must be a whole number"),
        ({}, {"every_seconds": "60"}, "every_seconds must be a number"),
    ],
)
def test_bad_arguments_are_named(state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dtrain.Checkpointer(state, **options)


def trained(model, kind=torch.optim.Adam, parameters=None):
    optimizer = kind(parameters or model.parameters(), 0.1)
    sum(parameter.float().square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def two_layers(**options):
    return nn.Sequential(nn.Linear(2, 3, **options), nn.Linear(3, 1, **options))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: trained(two_layers(dtype=torch.float64)),
            "'model/0.weight' is float32 .* float64",
        ),
        (lambda: trained(two_layers(bias=False)), "it has 'model/0.bias', 'model/1.bias', which"),
        (lambda: trained(two_layers().append(nn.Linear(1, 1))), "it lacks 'model/2.weight'"),
        (lambda: trained(two_layers(), torch.optim.SGD), "'optimizer' is Adam there and SGD here"),
        (
            lambda: trained(model := two_layers(), parameters=model[0].parameters()),
            "group 0 of 'optimizer' has '1.bias', '1.weight' only there",
        ),
        (lambda: {"net": two_layers()}, "it has no 'net'"),
        (lambda: {"model": {}}, "the kind of 'model' is module there and object here"),
    ],
)
def test_a_mismatch_is_named(make, message):
    save(trained(two_layers()))
    with pytest.raises(dtrain.CheckpointError, match=f"step-00000001' does not fit: {message}"):
        restore(make())


class Unusual(nn.Module):
    """It has tied weights, a mask, a layout, a lazy layer, a buffer that grows, and extra state."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last)
        self.half_precision = nn.Linear(2, 2, dtype=torch.bfloat16)
        self.lazy = nn.LazyLinear(2)
        self.observer = torch.ao.quantization.PerChannelMinMaxObserver()
        self.register_buffer("mask", torch.tensor([0, float("-inf")]))
        self.note = None

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]


def test_unusual_modules_and_optimizer_state_come_back_exactly():
    model = Unusual()
    model.observer(model.lazy(torch.rand(3, 5)))
    model.note = ("a", 1)
    state = trained(model)
    moments = state["optimizer"].state[model.half_precision.weight]
    moments["exp_avg"] = torch.rand(2, 2)
    save(state)

    fresh = Unusual()
    optimizer = torch.optim.Adam(fresh.parameters(), 5)
    restore({"model": fresh, "optimizer": optimizer})
    assert_identical(fresh.state_dict(), model.state_dict())
    assert_identical(optimizer.state_dict()["state"], state["optimizer"].state_dict()["state"])
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert optimizer.state[fresh.conv.weight]["exp_avg"].stride() == fresh.conv.weight.stride()
    loaded = dtrain.load("checkpoints", only="model")["model"]
    assert loaded["first.weight"] is loaded["second.weight"]


@pytest.mark.parametrize("spoiled", ["model/0.running_var", "optimizer/state/0.bias/exp_avg_sq"])
def test_a_buffer_or_a_moment_that_is_not_finite_is_refused(spoiled):
    state = trained(nn.Sequential(nn.BatchNorm1d(2)))
    moments = state["optimizer"].state[state["model"][0].bias]
    tensor = state["model"][0].running_var if "model" in spoiled else moments["exp_avg_sq"]
    with pytest.raises(dtrain.NonFiniteError, match=f"'{spoiled}' is not finite after step 3"):
        for step in dtrain.Checkpointer(state, every_steps=1).steps(5):
            tensor[0] = float("nan") if step == 3 else 1
    assert sorted(glob.glob("*", root_dir="checkpoints")) == ["step-00000001", "step-00000002"]


def test_one_optimizer_over_two_modules_and_a_loose_parameter():
    def make():
        parts = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "scale": nn.Parameter(torch.rand(1))}
        parameters = [*parts["a"].parameters(), *parts["b"].parameters(), parts["scale"]]
        sum(one.square().sum() for one in parameters).backward()
        generators = {"dice": torch.Generator(), "numpy": np.random.default_rng()}
        return {**parts, **generators, "optimizer": torch.optim.Adam(parameters)}

    first, second = make(), make()
    first["optimizer"].step()
    first["dice"].seed()
    save(first)
    restore(second)
    assert_identical(second["optimizer"].state_dict(), first["optimizer"].state_dict())
    assert second["scale"].equal(first["scale"])
    assert second["dice"].get_state().equal(first["dice"].get_state())
    assert second["numpy"].random() == first["numpy"].random()
    names = list(dtrain.load(".")["optimizer"]["state"])
    assert names == ["a.weight", "a.bias", "b.weight", "b.bias", "4"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_is_loaded_fits_plain_pytorch():
    state = trained(two_layers())
    state["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(state["optimizer"], [3, 5])
    save(state)
    fresh = trained(two_layers())
    fresh["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(fresh["optimizer"], [1])
    for name, loaded in dtrain.load("checkpoints/step-00000001").items():
        fresh[name].load_state_dict(loaded)
        assert_identical(fresh[name].state_dict(), state[name].state_dict())

    wanted = {"model": two_layers().state_dict(), "scheduler": {"last_epoch": None}}
    dcp.load(wanted, storage_reader=dtrain.StorageReader("."))
    assert_identical(wanted["model"], state["model"].state_dict())
    assert wanted["scheduler"] == {"last_epoch": 0}


def test_loading_runs_no_code_and_names_what_is_wrong(monkeypatch):
    save({"values": {"a": torch.ones(3), "b": LEAVES}})
    for forbidden in ("pickle.loads", "pickle.load", "pickle.Unpickler", "torch.load"):
        monkeypatch.delattr(forbidden)
    dtrain.load(".")
    monkeypatch.undo()
    with pytest.raises(dtrain.CheckpointError, match="there is no checkpoint in 'nowhere'"):
        dtrain.load("nowhere")
    with pytest.raises(dtrain.CheckpointError, match="has no 'model', only values"):
        dtrain.load(".", only=["model"])
    file = pathlib.Path("checkpoints/step-00000001/rank-00000.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    with pytest.raises(dtrain.CheckpointError, match=r"is damaged: rank-00000\S* has been altered"):
        dtrain.load(".")


@pytest.mark.parametrize("fixture", ["checkpoint-v1", "checkpoint-v2"])
def test_checkpoints_of_the_cpp_worker_load_but_do_not_resume(fixture):
    loaded = dtrain.load(FIXTURES / fixture)
    assert loaded["data"]["position"] == 5
    saved = FIXTURES / fixture / "checkpoints" / "step-00000005"
    is_first = fixture.endswith("1")
    expected = (
        load_file(saved / "model.safetensors") if is_first else read_checkpoint(saved, "model")
    )
    torch.testing.assert_close(loaded["model"], expected, rtol=0, atol=0)
    shutil.copytree(FIXTURES / fixture / "checkpoints", "checkpoints")
    with pytest.raises(dtrain.CheckpointError, match=r"written by a C\+\+ program"):
        restore({})


def fixture_state():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(range(12), batch_size=3, shuffle=True)
    return {"model": model, "optimizer": optimizer, "data": loader, "values": {}}


def test_the_first_format_of_python_state_still_resumes():
    shutil.copytree(FIXTURES / "checkpoint-python-v1" / "checkpoints", "checkpoints")
    expected = json.loads((FIXTURES / "checkpoint-python-v1" / "expected.json").read_text())
    state = fixture_state()
    assert restore(state) == 2
    assert state["model"][0].weight.tolist() == expected["weight"]
    assert state["optimizer"].state[state["model"][0].bias]["step"] == 2
    assert [batch.tolist() for batch in state["data"]] == expected["batches"]
    assert [torch.rand(1).item(), random.random(), np.random.rand()] == expected["draws"]
    assert_identical(state["values"], {"leaves": LEAVES})


def test_a_loop_of_ones_own_stops_on_a_signal_and_gives_the_signals_back():
    source = """if True:
        import glob, multiprocessing, os, signal, time, dtrain
        checkpoints = dtrain.Checkpointer({})
        step = checkpoints.restore()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[1000])
        child.start()
        while child.is_alive():
            child.terminate()
        os.kill(os.getpid(), signal.SIGTERM)
        while checkpoints.after_step(step := step + 1):
            pass
        print(step, checkpoints.exit_status, glob.glob("*", root_dir="checkpoints"), flush=True)
        checkpoints.close()
        os.kill(os.getpid(), signal.SIGTERM)
    """
    ended = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert ended.stdout == "stopping after step 1 on SIGTERM\n1 143 ['step-00000001']\n"
    assert ended.returncode == -signal.SIGTERM


def test_a_loop_that_is_left_early_can_save_and_go_on():
    counts = {"steps": []}
    checkpoints = dtrain.Checkpointer({"counts": counts}, folder="elsewhere")
    for step in checkpoints.steps(9):
        counts["steps"].append(step)
        if step == 4:
            break
    checkpoints.save()
    assert dtrain.load("elsewhere")["counts"] == copy.deepcopy(counts)
    with pytest.raises(ValueError, match="step 0 cannot follow"):
        checkpoints.after_step(0)
    assert list(checkpoints.steps(6)) == [5, 6]
    assert sorted(glob.glob("*", root_dir="elsewhere")) == ["step-00000004", "step-00000006"]


def second_fixture(count):
    """Returns what each of its steps has seen. The fixture is of its first five."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    model = nn.Linear(1, 1, dtype=torch.float64)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    workers = {"num_workers": 2, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(range(6), 2, True, collate_fn=with_noise, **workers)
    state, seen = {"model": model, "optimizer": optimizer, "data": loader}, []
    checkpoints = dtrain.Checkpointer(state, "checkpoints", every_steps=5)
    for epoch in checkpoints.epochs(count):
        for number, batch in enumerate(loader):
            model(torch.tensor([sum(batch)], dtype=torch.float64)).backward()
            optimizer.step(), optimizer.zero_grad()
            seen.append([epoch, number, batch, model.weight.item()])
        scheduler.step()
    return seen


def with_noise(indices):
    return [index + random.randrange(8) / 8 for index in indices]


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_the_second_format_of_python_state_still_resumes():
    shutil.copytree(FIXTURES / "checkpoint-python-v2" / "checkpoints", "checkpoints")
    expected = json.loads((FIXTURES / "checkpoint-python-v2" / "expected.json").read_text())
    assert second_fixture(3) == expected


def third_fixture(count):
    """The fixture is of its first three steps, on a file system without links."""
    torch.manual_seed(0)
    model = nn.ParameterDict({"base": torch.ones(1 << 18), "scale": torch.ones(2)})
    model["base"].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)
    state = {"model": model, "optimizer": optimizer}
    steps = (
        dtrain.Checkpointer(state, "checkpoints", every_steps=1, keep=1).steps(count)
        if count
        else range(1, 7)
    )
    for _ in steps:
        (
            model["scale"] * model["base"][torch.randint(9, ())] * torch.randint(9, ())
        ).sum().backward()
        optimizer.step(), optimizer.zero_grad()
    return model.state_dict()


def test_the_third_format_still_resumes_with_its_frozen_file(capfd):
    shutil.copytree(FIXTURES / "checkpoint-python-v3" / "checkpoints", "checkpoints")
    assert dtrain.load("checkpoints")["model"]["base"].sum() == 1 << 18
    torch.testing.assert_close(third_fixture(6), third_fixture(None), rtol=0, atol=0)
    assert "resuming after step 3" in capfd.readouterr().out
