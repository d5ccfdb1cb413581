"""Counts optimizer steps into shared memory, and measures their pace."""

from __future__ import annotations

import collections
import functools
import sys
from time import monotonic_ns
from types import FrameType
from typing import Any

from _dtrain import channel, harmless, imports, notices, rank, slot
from _dtrain.probe import batches, compiler

SECONDS_BETWEEN_PACES = 1
PACES_IN_SHARE = 60


def _own_count(torch: Any, optimizer: Any) -> int:
    """Adam and its kin count their steps, also those before a checkpoint. 0 for the others."""
    with harmless:
        count = next(iter(optimizer.state.values()))["step"]
        if not (getattr(count, "is_cuda", False) and torch.cuda.is_current_stream_capturing()):
            return int(count) if not getattr(count, "is_xla", False) else 0
    return 0


@functools.cache
def _may_nest(kind: type) -> bool:
    return sum(hasattr(vars(base).get("step"), "hooked") for base in kind.__mro__) > 1


def _is_nested(optimizer: Any, caller: FrameType) -> bool:
    """Where `step` calls that of its base class, as Horovod's does, the hook runs for both."""
    frame = caller.f_back
    while frame is not None:
        if frame.f_code is caller.f_code and frame.f_locals.get("self") is optimizer:
            return True
        frame = frame.f_back
    return False


class Counter:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._words: memoryview | None = None
        self._stepped: set[int] = set()
        self._profile: Any = None
        self.checks: Any = None
        self.updated_step = 0
        # When each was measured, with the seconds waited for loaders and the updates until then.
        self._paces: collections.deque[tuple[float, float, int]] = collections.deque(
            maxlen=PACES_IN_SHARE
        )

    def count(self, optimizer: Any) -> None:
        now = monotonic_ns()
        words = self._words
        is_first = words is None
        if words is None:
            words = self._words = slot.own()
            # What is imported from here on may depend on the state of the training.
            imports.observer = None
            if "_dtrain.probe.world" in sys.modules:
                sys.modules["_dtrain.probe.world"].settle_doubts()
        # With several optimizers, as in a GAN, a step ends when one of them comes round again.
        is_next = id(optimizer) in self._stepped
        if is_next:
            self._stepped.clear()
        self._stepped.add(id(optimizer))
        words[slot.LAST_SIGN_OF_LIFE] = now
        if not words[slot.HAS_CHECKPOINTER]:
            if is_first:
                words[slot.FIRST_STEP] = _own_count(self._torch, optimizer)
                words[slot.STEP] = words[slot.FIRST_STEP] or 1
                words[slot.FIRST_STEP_BEGAN] = now
            words[slot.STEP] += is_next
            words[slot.STEP_TIME] = now - words[slot.FIRST_STEP_BEGAN]
            words[slot.LAST_STEP_ENDED] = now
        if is_next and words[slot.STEPS_TO_PROFILE]:
            self._go_on_profiling(words)
        self.updated_step = words[slot.STEP]
        batches.seen.updates += 1
        if self.checks is not None and self.checks.needs_updates:
            self.checks.after_update(optimizer)
        if not self._paces or now / 1e9 > self._paces[-1][0] + SECONDS_BETWEEN_PACES:
            self._measure_pace(now / 1e9)

    def _measure_pace(self, now: float) -> None:
        seen = batches.seen
        self._paces.append((now, seen.waited, seen.updates))
        began, waited, updates = self._paces[0]
        if now > began and seen.has_loader and channel.current is not None:
            channel.current.send("Pace", data_wait=(seen.waited - waited) / (now - began))
        if self.checks is not None:
            self.checks.on_pace(now, now - began, seen.waited - waited, seen.updates - updates)

    def _go_on_profiling(self, words: memoryview) -> None:
        from _dtrain.probe import profiling

        self._profile = self._profile or profiling.Profile(
            self._torch, words[slot.STEPS_TO_PROFILE]
        )
        if not self._profile.advance(words[slot.STEP]):
            self._profile = None
            words[slot.STEPS_TO_PROFILE] = 0


_counters: list[Counter] = []


def step_under_way() -> int:
    """0 if the program has shown no sign of training."""
    updated, words, seen = _counters[0].updated_step, slot.own(), batches.seen
    if words[slot.HAS_CHECKPOINTER]:
        return max(words[slot.STEP], updated + seen.has_begun_next_step)
    return updated + (seen.has_begun_next_step or (updated > 0 and not seen.has_loader))


def watch_graphs(torch: Any) -> None:
    """A step that is replayed from a graph calls no optimizer."""
    own = torch.cuda.CUDAGraph.replay

    @functools.wraps(own)
    def replay(graph: Any) -> Any:
        if channel.current is not None:
            with harmless:
                slot.own()[slot.LAST_SIGN_OF_LIFE] = monotonic_ns()
        return own(graph)

    torch.cuda.CUDAGraph.replay = replay


def install(torch: Any) -> None:
    counter, shield = Counter(torch), compiler.Shield(torch)
    _counters.append(counter)
    if "DTRAIN_NO_CHECKS" not in rank.launch_variables:
        with notices.Part("checks for silent mistakes"):
            from _dtrain.checks import schedule

            counter.checks = schedule.install(torch, shield)
    is_compiling = shield.is_tracing

    def after_step(optimizer: Any, *_: object) -> None:
        # torch.compile traces hooks, and must find nothing here that breaks its graph.
        if not is_compiling() and channel.current is not None:
            with harmless:
                if not (_may_nest(optimizer.__class__) and _is_nested(optimizer, sys._getframe(1))):
                    shield.call(counter.count, optimizer)

    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(after_step)
