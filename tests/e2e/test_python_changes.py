"""What a user changes takes effect, and what `save` means. The oracle is a loop without dtrain."""

import os
import signal

import dtrain
import pytest
import torch
from torch.optim import lr_scheduler as schedules

pytestmark = pytest.mark.usefixtures("in_own_folder")


class Training:
    def __init__(self, schedule=None, **settings):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), **{"lr": 0.1, **settings})
        self.group = self.optimizer.param_groups[0]
        self.scheduler = schedule and schedule(self.optimizer)
        self.rates = []

    def checkpointer(self, **options):
        state = {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}
        return dtrain.Checkpointer(state, "folder", **options)

    def update(self):
        self.rates.append(self.optimizer.param_groups[0]["lr"])
        self.model(torch.randn(8, 4)).pow(2).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, steps, *metric):
        for _ in steps:
            self.update()
            if self.scheduler:
                self.scheduler.step(*metric)
        return self

    def weights(self):
        return self.model.weight.tolist()


def warm_up(length):
    return lambda optimizer: schedules.LambdaLR(optimizer, lambda step: min(step / length, 1))


def cosine(length):
    return lambda optimizer: schedules.CosineAnnealingLR(optimizer, length)


def in_turn(length):
    def make(optimizer):
        parts = [schedules.LinearLR(optimizer, total_iters=2), cosine(length)(optimizer)]
        return schedules.SequentialLR(optimizer, parts, [2])

    return make


def one_cycle(length):
    return lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, total_steps=length)


@pytest.mark.parametrize("schedule", [warm_up, cosine, in_turn, one_cycle])
@pytest.mark.parametrize(("length", "lr"), [(20, 0.1), (6, 0.01), (20, 0.01)])
def test_a_new_schedule_goes_on_as_if_it_had_been_there_from_the_start(schedule, length, lr, capfd):
    first = Training(schedule(6))
    first.run(first.checkpointer().steps(3 if length == 6 else 6))
    second = Training(schedule(length), lr=lr)
    second.run(second.checkpointer().steps(length))
    expected = Training(schedule(length), lr=lr).run(range(length)).rates
    assert second.rates == expected[len(first.rates) :]
    is_changed = schedule is not one_cycle or length != 6
    assert (" and is now " in capfd.readouterr().err) == is_changed


def test_a_new_rate_and_decay_take_effect_and_are_listed(capfd):
    first = Training()
    first.run(first.checkpointer().steps(3))
    second = Training(lr=0.01, weight_decay=0.5)
    second.run(second.checkpointer().steps(6))
    expected = Training().run(range(3))
    expected.group.update(lr=0.01, weight_decay=0.5)
    assert second.weights() == expected.run(range(3)).weights()
    said = capfd.readouterr().err
    assert "optimizer.lr was 0.1 and is now 0.01" in said
    assert "optimizer.weight_decay was 0.01 and is now 0.5" in said


def test_a_rate_that_the_loop_has_set_stays_while_the_script_is_unchanged():
    first = Training()
    for _ in first.checkpointer().steps(3):
        first.update()
        first.optimizer.param_groups[0]["lr"] /= 2
    second = Training()
    assert second.run(second.checkpointer().steps(4)).rates == [0.1 / 8]


def test_a_plateaus_rate_is_scaled():
    def plateau(optimizer):
        return schedules.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    first = Training(plateau)
    first.run(first.checkpointer().steps(3), 1.0)
    second = Training(plateau, lr=0.01)
    second.run(second.checkpointer().steps(6), 1.0)
    assert second.rates == pytest.approx(Training(plateau, lr=0.01).run(range(6), 1.0).rates[3:])


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("fails_at", [None, 3, 4, 8])
def test_code_between_calls_of_steps_counts_once(fails_at):
    def train(steps_of, fails_at=None):
        training = Training(lambda optimizer: schedules.ExponentialLR(optimizer, 0.5))
        steps = steps_of(training)
        for epoch in range(4):
            for step in steps(epoch):
                if step == fails_at:
                    return None
                training.update()
            training.scheduler.step()
            training.model.bias.data += torch.rand(1)
        return training.model.state_dict()

    def tracked(training):
        checkpoints = training.checkpointer(every_steps=1)
        return lambda epoch: checkpoints.steps(3 * (epoch + 1))

    found = train(tracked, fails_at) or train(tracked)
    torch.testing.assert_close(found, train(lambda _: lambda _: range(3)), rtol=0, atol=0)


@pytest.mark.parametrize("is_updated", [False, True])
@pytest.mark.parametrize("where", ["in_the_step", "in_finally", "after_except"])
def test_save_never_counts_an_unfinished_step(where, is_updated):
    first = Training(cosine(9))
    checkpoints = first.checkpointer(every_steps=1)

    def step_once(step):
        try:
            if step == 4 and is_updated:
                first.update()
            first.run([1 / (step - 4)])
        except ZeroDivisionError:
            if where == "in_the_step":
                checkpoints.save()
            raise

    with pytest.raises(ZeroDivisionError):
        try:
            for step in checkpoints.steps(6):
                step_once(step)
        finally:
            if where == "in_finally":
                checkpoints.save()
    if where == "after_except":
        checkpoints.save()
    checkpoints.close()
    second = Training(cosine(9))
    second.run(second.checkpointer().steps(6))
    assert second.weights() == Training(cosine(9)).run(range(6)).weights()


def test_after_the_loop_save_writes_what_is_there_and_a_resume_gets_the_loops_end():
    first = Training()
    checkpoints = first.checkpointer()
    first.run(checkpoints.steps(3))
    first.model.weight.data.fill_(42)
    checkpoints.save()
    assert dtrain.load("folder")["model"]["weight"].tolist() == [[42] * 4]
    second = Training()
    second.run(second.checkpointer().steps(6))
    assert second.weights() == Training().run(range(6)).weights()
    assert dtrain.load("folder")["model"]["weight"].tolist() == second.weights()


def test_one_ctrl_c_stops_one_checkpointer():
    def interrupted():
        for _ in dtrain.Checkpointer({}, "first").steps(10**9):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(SystemExit, match="130"):
        interrupted()
    assert len(list(dtrain.Checkpointer({}, "second").steps(500))) == 500


def test_a_url_is_refused_with_the_remedy():
    with pytest.raises(dtrain.CheckpointError, match=r"a URL.*mount"):
        dtrain.Checkpointer({}, "s3://bucket/run")
    with pytest.raises(dtrain.CheckpointError, match="cannot read the mirror"):
        dtrain.load("nosuch://bucket/run")
    assert os.listdir() == []
