"""State that a program has not named, or has other names for. Each resumes to the plain bits."""

import collections
import contextlib
import copy
from pathlib import Path

import dtrain
import pytest
import torch
from torch import nn

pytestmark = pytest.mark.usefixtures("in_own_folder")


def train(make, folder, count):
    """`make` gives what to track, and a function for a step, whose results are compared."""
    torch.manual_seed(0)
    state, step_once = make()
    steps = dtrain.Checkpointer(state, folder).steps(count) if folder else range(1, count + 1)
    return [repr(step_once(step)) for step in steps]


def descend(model, optimizer, *others):
    loss = model(torch.randn(4, 3)).sub(1).square().mean() * sum(others, 1)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def state_dict_and_containers():
    model, recent = nn.Linear(3, 1), collections.deque(maxlen=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    # The best weights begin as the model's own tensors, which a restore must not overwrite.
    notes = {"recent": recent, "best": dict(model.state_dict()), "sums": [torch.zeros(())]}
    total = notes["sums"][0]

    def step_once(step):
        recent.append(descend(model, optimizer))
        total.add_(recent[-1])
        if step == 2:
            notes["best"] = copy.deepcopy(model.state_dict())
        return recent, total, notes["best"]["bias"]

    return {"model": model.state_dict(), "optimizer": optimizer, "notes": notes}, step_once


def modes_and_frozen_layers():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Linear(3, 1).requires_grad_(False))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)

    def step_once(step):
        if step == 2:
            model[1].eval(), model[0].bias.requires_grad_(False), model[2].requires_grad_()
        return descend(model, optimizer)

    return {"model": model, "optimizer": optimizer}, step_once


def buffers_that_grow():
    model = nn.Linear(3, 1)
    model.register_buffer("history", torch.zeros(0))
    model.register_buffer("late", None)
    model.register_buffer("passing", torch.zeros(()), persistent=False)
    model.register_buffer("lowest", torch.tensor(0.0))

    def step_once(step):
        model.history = torch.cat([model.history, torch.rand(1)])
        model.late = torch.rand(2) if step == 2 else model.late
        model.passing = model.passing + 1
        model.lowest.fill_(float("inf") if step % 2 else float("nan"))
        return list(model.buffers())

    return {"model": model}, step_once


class Holder(torch.optim.Optimizer):
    """As SAM does, it leaves the state of the optimizer inside out of its own."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, 0.1)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class Flat(Holder):
    def state_dict(self):
        return {"only": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["only"])


def holding(kind):
    def make():
        model = nn.Linear(3, 1)
        optimizer = kind(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer.inner, 2, 0.5)
        return {"model": model, "optimizer": optimizer}, lambda _: (
            descend(model, optimizer),
            scheduler.step(),
        )

    make.__name__ = f"{kind.__name__.lower()}_optimizer"
    return make


def two_players():
    nets = {"maker": nn.Linear(3, 3), "critic": nn.Linear(3, 1)}
    optimizers = [torch.optim.Adam(one.parameters(), 0.1) for one in nets.values()]

    def step_once(step):
        loss = nets["critic"](nets["maker"](torch.randn(4, 3))).square().mean()
        loss.backward()
        for optimizer, every in zip(optimizers, (4, 1)):
            if step % every == 0:
                optimizer.step(), optimizer.zero_grad()
        return loss.item()

    return {"nets": nets, "optimizers": optimizers}, step_once


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize(
    "make",
    [
        *(state_dict_and_containers, modes_and_frozen_layers, buffers_that_grow),
        *(holding(Holder), holding(Flat), two_players),
    ],
)
def test_it_resumes_to_the_bits_of_the_plain_program(make):
    pieces = [train(make, "checkpoints", count) for count in (1, 3, 6, 9)]
    assert [len(one) for one in pieces] == [1, 2, 3, 3]
    assert [one for piece in pieces for one in piece] == train(make, None, 9)


def test_an_optimizers_tensors_keep_their_addresses():
    def make():
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1), foreach=False)
        descend(model, optimizer)  # As the warm-up for a CUDA graph does.
        return {"model": model, "optimizer": optimizer}, lambda _: descend(model, optimizer)

    def tensors_of(optimizer):
        states = [one for state in optimizer.state.values() for one in state.values()]
        return [optimizer.param_groups[0]["lr"], *states]

    train(make, "checkpoints", 3)
    state, _ = make()
    before = tensors_of(state["optimizer"])
    with contextlib.closing(dtrain.Checkpointer(state, "checkpoints")) as checkpoints:
        assert checkpoints.restore() == 3
    assert all(a is b for a, b in zip(before, tensors_of(state["optimizer"]), strict=True))
    assert before[1] == 4


def test_variables_come_back_after_the_top_of_their_epoch():
    def run(dies_at):
        loader, total, means = torch.utils.data.DataLoader(range(4)), 0, []
        state = {"data": loader, "loop": dtrain.variables("total", "means")}
        checkpoints = dtrain.Checkpointer(state, "checkpoints", every_steps=1)
        with contextlib.closing(checkpoints):
            for epoch in checkpoints.epochs(3):
                total = 0
                for batch in loader:
                    total += batch.item() + epoch
                    assert checkpoints.step + 1 != dies_at
                means.append(total / 4)
        return means

    with pytest.raises(AssertionError):
        run(dies_at=8)
    assert run(dies_at=None) == [1.5, 2.5, 3.5]
    with pytest.raises(NameError, match="cannot find 'misspelt'"):
        dtrain.variables("misspelt")


def test_what_a_restart_could_not_bring_back_is_refused():
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(dtrain.CheckpointError, match="track the optimizer itself"):
        dtrain.Checkpointer({"optimizer": optimizer.state_dict()})
    with pytest.raises(dtrain.CheckpointError, match="a parameter of no tracked module has joined"):
        for _ in dtrain.Checkpointer({"model": model, "optimizer": optimizer}).steps(1):
            optimizer.add_param_group({"params": nn.Linear(1, 1).parameters()})


def test_a_negative_view_keeps_its_sign():
    for _ in dtrain.Checkpointer({"own": {"view": torch.tensor([1 + 2j]).conj().imag}}).steps(1):
        pass
    assert dtrain.load(".")["own"]["view"].item() == -2


@pytest.mark.parametrize("clears", ["before", "after", "to zero"])
def test_gradients_that_are_spent_take_no_room(clears):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in dtrain.Checkpointer({"model": model, "optimizer": optimizer}).steps(1):
        if clears == "before":
            optimizer.zero_grad()
        model(torch.ones(3)).backward()
        optimizer.step()
        if clears != "before":
            optimizer.zero_grad(set_to_none=clears == "after")
    header = next(Path("checkpoints").glob("step-*/*.safetensors"))
    assert b"model/weight" in header.read_bytes()
    assert b"dtrain/gradients/" not in header.read_bytes()
