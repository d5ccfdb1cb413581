"""Runs the checks around the optimizers' updates, within a budget of time."""

from __future__ import annotations

import atexit
import sys
import weakref
from time import monotonic
from typing import Any

from _dtrain import channel, notices, rank, slot
from _dtrain.checks import data, findings, models, updates
from _dtrain.checks.replicas import Replicas
from _dtrain.checks.trends import Trends
from _dtrain.probe import batches
from _dtrain.probe.compiler import Shield

BUDGET = 0.0005  # Of the training's time, for the looks at all parameters.
UPDATES_ALONE = 16
RUNTIMES = ("horovod", "jax", "torch_xla", "mpi4py.MPI")
# A loader is slow if the training waits that long for it: in all, in each step, and of its time.
SLOW_SECONDS, SLOW_SECONDS_EACH, SLOW_SHARE = 5, 0.01, 0.4


class Checks:
    def __init__(self, torch: Any, shield: Shield) -> None:
        self._torch, self._shield, self._is_tracing = torch, shield, shield.is_tracing
        self.needs_updates = True  # Whether `after_update` is to be called.
        self._number = 0  # Of the round of updates that is under way. All ranks count alike.
        self._leader = 0  # The id of the optimizer that begins each round.
        self._followers: set[int] = set()
        self._optimizers: weakref.WeakKeyDictionary[Any, None] = weakref.WeakKeyDictionary()
        self._stride, self._due, self._began = 1, 1, 0.0
        self._unsent: list[findings.Fingerprints] = []
        self._has_unread = False
        self._replicas, self._inputs = Replicas(torch), data.Inputs(torch, shield)
        self._weights, self._gradients = updates.Weights(), updates.Gradients()
        self._orders = data.Orders()
        self._trends: Trends | None = None
        self._tensors = notices.Part("compares the ranks' weights and inputs")
        self._others = notices.Part("checks gradients, loaders, memory and the disk")
        batches.seen.on_training_batch = self._orders.on_batch
        atexit.register(self._end)

    def before_update(self, optimizer: Any, *_: object) -> None:
        """The weights are then as the last step has left them, even under ZeRO."""
        # torch.compile traces hooks, and must find nothing here that breaks its graph.
        if self._is_tracing():
            return
        if id(optimizer) != self._leader:
            if not self._begins_round(optimizer):
                return
        elif self._followers:
            self._followers = set()
        self._number += 1
        for reference in models.references:
            if (ddp := reference()) is not None and not ddp.require_forward_param_sync:
                self._replicas.note_apart(ddp)
        if self._number >= self._due and self._tensors.is_on and channel.current is not None:
            self._shield.call(self._look, optimizer)

    def _begins_round(self, optimizer: Any) -> bool:
        """With several optimizers, a round begins when one of them comes round again."""
        if self._leader and id(optimizer) not in self._followers:
            self._followers.add(id(optimizer))
            with self._tensors:
                self._optimizers[optimizer] = None
            return False
        self._leader = self._orders.trainer = id(optimizer)
        self._followers = set()
        return True

    def _look(self, optimizer: Any) -> None:
        with self._tensors:
            if not data.is_capturing(self._torch):
                self._optimizers[optimizer] = None
                self._look_at_tensors()
            is_busy = self._has_unread or self._inputs.is_watching
            self._due = (self._number // self._stride + 1) * self._stride * (not is_busy)

    def _look_at_tensors(self) -> None:
        number, words = self._number, slot.own()
        step = words[slot.STEP] + (not words[slot.HAS_CHECKPOINTER])
        if self._has_unread:
            self._read()
        for inputs in self._inputs.take(number, step):
            inputs.send()
        if number % self._stride:
            return
        began, optimizers = monotonic(), [*self._optimizers]
        self._began = self._began or began
        self._unsent = self._replicas.take(optimizers, number, step)
        self._weights.take(optimizers, step)
        # What a device has computed is read an update later, so that it never runs dry for us.
        self._has_unread = self._weights.is_on_device or any(
            one.is_on_device for one in self._unsent
        )
        if not self._has_unread:
            self._read()
        # Strides are powers of two, so ranks with different budgets still meet.
        each = (began - self._began) / max(number - 1, 1)
        cost = (monotonic() - began) * (2 if self._has_unread else 1)
        self._stride = 1
        while 2 * self._stride <= number and (number < 8 or self._stride * each * BUDGET < cost):
            self._stride *= 2

    def _read(self) -> None:
        unsent, self._unsent, self._has_unread = self._unsent, [], False
        for fingerprints in unsent:
            fingerprints.send()
        self._weights.judge()

    def after_update(self, optimizer: Any) -> None:
        with self._others:
            self._gradients.note_update(optimizer, self._number)
            if self._number >= UPDATES_ALONE:
                self._look_for_peers()
        self.needs_updates = self._others.is_on and self._number < UPDATES_ALONE

    def on_pace(self, now: float, seconds: float, waited: float, steps: int) -> None:
        """The training has `waited` for its loaders in the last so many `seconds` and `steps`."""
        if waited > max(SLOW_SECONDS, SLOW_SECONDS_EACH * steps, SLOW_SHARE * seconds):
            findings.report(
                "waits_for_data",
                f"{waited / seconds:.0%} of the time goes to waiting for the DataLoader, "
                f"{1000 * waited / steps:.0f} ms in each step. Give it more workers "
                "(num_workers), keep them (persistent_workers), or make its samples cheaper",
            )
        if self._others.is_on:
            with self._others:
                self._trends = self._trends or Trends()
                self._trends.look(now)

    def _look_for_peers(self) -> None:
        size = int(rank.launch_variables["WORLD_SIZE"])
        has_rpc = getattr(
            sys.modules.get("torch.distributed.rpc.api"), "_is_current_rpc_agent_set", bool
        )
        if size > 1 and not (rank.has_had_group or has_rpc() or sys.modules.keys() & RUNTIMES):
            findings.report(
                "alone",
                "These ranks take steps without a process group, so each trains a model of its "
                "own. Call init_process_group and wrap the model in DistributedDataParallel. A "
                "script that waits for --local_rank gets it if '--local_rank=${local_rank}' "
                "follows its name",
            )

    def _end(self) -> None:
        if channel.current is None or not self._number or rank.has_failed:
            return
        if self._tensors.is_on:
            with self._tensors:
                self._inputs.end()
                self._unsent += self._replicas.give_up_waiting()
                self._read()
                self._weights.take_last()
                self._weights.judge()
        with self._others:
            self._look_for_peers()


def install(torch: Any, shield: Shield) -> Checks:
    models.install(torch)
    with notices.Part("watches GradScaler"):
        updates.watch_scalers(torch, shield)
    checks = Checks(torch, shield)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(checks.before_update)
    return checks
