"""The order in which a snapshot leaves a GPU, with tensors on the CPU and a stand-in for CUDA."""

import contextlib
import os
import threading
from types import SimpleNamespace

import dtrain
import pytest
import torch
from dtrain import _native
from dtrain.capture import cuda as _cuda
from dtrain.capture.fingerprint import fingerprint
from torch.distributed.fsdp import fully_shard

pytestmark = pytest.mark.usefixtures("in_own_folder")


class FakeCuda:
    """Its side stream runs nothing until the main stream waits for it, or the test lets it."""

    def __init__(self, monkeypatch):
        self.has_run = threading.Event()
        self.is_held = False
        self.queued, self.registered, self.waits = [], {}, 0
        self.pins = 0
        self._is_on_side = False
        self._running = threading.Lock()
        enqueue = _cuda._DeviceCopy._enqueue

        def enqueue_later(*arguments):
            self.queued.append(lambda: enqueue(*arguments))
            if not self._is_on_side:
                self.queued.pop()()

        monkeypatch.setattr(_cuda, "cuda", self)
        monkeypatch.setattr(_cuda, "is_on_gpu", lambda tensor: tensor.is_floating_point())
        monkeypatch.setattr(_cuda._DeviceCopy, "_enqueue", enqueue_later)

    def run_side_stream(self):
        # As on a GPU, whoever waits for the stream also waits for a copy that has begun.
        with self._running:
            while self.queued:
                self.queued.pop(0)()
            self.has_run.set()

    def Stream(self, _device):
        return type("Side", (), {"wait_event": lambda *_: self.has_run.clear()})()

    def Event(self, **_):
        return self

    def current_stream(self, _device):
        return SimpleNamespace(wait_event=self.wait_event, synchronize=lambda: None)

    def device(self, _device):
        return contextlib.nullcontext()

    def cudart(self):
        return self

    @contextlib.contextmanager
    def stream(self, _side):
        self._is_on_side = True
        yield
        self._is_on_side = False

    def wait_event(self, _event):
        self.waits += 1
        self.run_side_stream()

    def synchronize(self):
        if not self.is_held:
            self.run_side_stream()
        assert self.has_run.wait(60)

    def record(self, _stream):
        pass

    def query(self):
        return True

    def elapsed_time(self, _later):
        return 0

    def cudaHostRegister(self, address, size, _flags):
        self.registered[address] = size
        self.pins += 1
        return 0

    def cudaHostUnregister(self, address):
        del self.registered[address]


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


@pytest.fixture
def state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def backward(state):
    state["optimizer"].zero_grad()
    state["model"](torch.rand(5, 3)).pow(3).sum().backward()


def test_the_copy_overlaps_the_next_step_and_only_the_update_waits(cuda, state):
    expected = {}
    for step in dtrain.Checkpointer(state, every_steps=1, keep=9).steps(5):
        backward(state)
        assert len(cuda.queued) == (step > 2)
        state["optimizer"].step()
        assert cuda.waits == max(step - 2, 0)
        assert 0 < len(cuda.registered) <= 2 or step == 1
        expected[step] = {name: one.clone() for name, one in state["model"].state_dict().items()}
        cuda.is_held = 1 < step < 5
    for step, weights in expected.items():
        found = dtrain.load(f"checkpoints/step-{step:08}")["model"]
        torch.testing.assert_close(found, weights, rtol=0, atol=0)
    assert cuda.registered == {}


@pytest.mark.parametrize("how", ["in place", "through data", "sharded", "and back"])
def test_a_weight_that_changes_during_its_copy_costs_that_snapshot(
    cuda, state, capfd, how, request
):
    if how == "sharded":
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        request.addfinalizer(torch.distributed.destroy_process_group)
        fully_shard(state["model"], mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        state["optimizer"] = torch.optim.Adam(state["model"].parameters(), 0.1)
    weight = state["model"][0].weight
    for step in dtrain.Checkpointer(state, every_steps=1, keep=9).steps(4):
        with torch.no_grad():
            (weight if how in ("in place", "sharded") else weight.data).neg_()
        if how == "and back":
            cuda.run_side_stream()
            weight.data.neg_()
        backward(state)
        state["optimizer"].step()
        cuda.is_held = step == 2
    assert "a parameter changed outside its optimizer's step" in capfd.readouterr().err
    with pytest.raises(dtrain.CheckpointError, match="there is no checkpoint"):
        dtrain.load("checkpoints/step-00000002")
    assert dtrain.load(".")["model"]["0.weight"].equal(
        weight.to_local() if how == "sharded" else weight
    )


@pytest.mark.parametrize("by_name", [False, True])
def test_the_copy_overlaps_a_closure_such_as_lightnings(cuda, state, by_name):
    def closure():
        backward(state)
        queued.append(len(cuda.queued))

    queued = []
    for step in dtrain.Checkpointer(state, every_steps=1).steps(5):
        state["optimizer"].step(closure=closure) if by_name else state["optimizer"].step(closure)
        assert not cuda.queued
        cuda.is_held = 1 < step < 5
    assert queued == [0, 0, 1, 1, 1]


def test_a_log_that_grows_has_no_slot_pinned_again(cuda, state):
    log = []
    for step in dtrain.Checkpointer({**state, "log": log}, every_steps=1).steps(40):
        backward(state)
        state["optimizer"].step()
        log.append(b"a line" * step)
    assert cuda.pins <= 2


@pytest.mark.parametrize("snapshots", [True, False])
def test_frozen_weights_leave_a_device_once_and_no_snapshot_is_needed(
    cuda, state, snapshots, monkeypatch
):
    def read(*arguments):
        sizes.append(arguments[-1])
        own_read(*arguments)

    sizes, own_read, teacher = [], _cuda.read, torch.nn.Linear(1024, 1024)
    monkeypatch.setattr(_cuda, "read", read)
    checkpoints = dtrain.Checkpointer(
        {**state, "teacher": teacher}, every_steps=1, snapshots=snapshots
    )
    with pytest.raises(dtrain.NonFiniteError, match="'teacher/bias' is not finite after step 5"):
        for step in checkpoints.steps(9):
            backward(state)
            state["optimizer"].step()
            teacher.bias.data[1] += float("nan") if step == 5 else 0
    assert teacher.weight.nbytes < sum(sizes) < (2.1 if snapshots else 1.1) * teacher.weight.nbytes
    assert dtrain.load(".")["teacher"]["weight"].equal(teacher.weight)


def test_a_weight_that_is_not_finite_is_found_on_the_device(cuda, state):
    with pytest.raises(dtrain.NonFiniteError, match=r"'model/0\.bias' is not finite after step 3"):
        for step in dtrain.Checkpointer(state, every_steps=1).steps(9):
            backward(state)
            state["optimizer"].step()
            state["model"][0].bias.data[1] += float("nan") if step == 3 else 0
    assert dtrain.load(".")["optimizer"]["state"]["0.bias"]["step"] == 2


def test_a_fingerprint_is_the_librarys_and_sees_swaps_signs_and_changes_that_cancel():
    def of(tensor):
        found = _native.library.dtrain_fingerprint(tensor.data_ptr(), tensor.nbytes)
        assert int(fingerprint(tensor)) == found
        return found

    torch.manual_seed(0)
    for size in (0, 1, 3, 4096, 4099, 9 << 20):
        of(torch.randint(256, (size + 1,), dtype=torch.uint8)[1:])
    for dtype in (torch.float64, torch.float32, torch.bfloat16):
        values = torch.arange(1.0, 129).repeat(24).to(dtype)
        bits = torch.int16 if dtype is torch.bfloat16 else torch.int32
        changed = [values, -values, values.flip(0), torch.ones(384), torch.full((384,), 2.0)]
        for at in range(0, 2000, 97):
            swapped, negated, cancelling = (values.clone() for _ in range(3))
            swapped[[at, at + 1025]] = values[[at + 1025, at]]
            negated[[at, at + 1024]] *= -1
            cancelling.view(bits)[at : at + 6 : 2] += torch.tensor([1, -2, 1], dtype=bits)
            changed += [swapped, negated, cancelling]
        assert len({of(one) for one in changed}) == len(changed)


def test_replicas_that_differ_on_a_device_are_not_spliced(python, tmp_path):
    source = f"""
        import sys, pytest, torch, dtrain
        sys.path.append({os.path.dirname(__file__)!r})
        from test_python_gpu_copy import FakeCuda
        FakeCuda(pytest.MonkeyPatch())
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
        for step in dtrain.Checkpointer({{"model": model}}, every_steps=1, keep=9).steps(4):
            model.module.weight.data.fill_(step + rank * (step > 2))
    """
    job = python(2, source).finish()
    assert job.stderr.count("the ranks' replicas differ after step 3") == 1
    for step, rank, value in [(2, 1, 2), (4, 0, 4), (4, 1, 5)]:
        saved = dtrain.load(job.run_dir / "checkpoints" / f"step-{step:08}", rank=rank)
        assert saved["model"]["weight"].unique().tolist() == [value]
