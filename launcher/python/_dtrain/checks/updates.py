"""`no_gradient`, `not_finite` and `updates_skipped`: updates that do nothing, or harm."""

from __future__ import annotations

import collections
import functools
import weakref
from typing import Any

from _dtrain import notices, slot
from _dtrain.checks import data, findings, models
from _dtrain.probe.compiler import Shield

UPDATES_WITHOUT_GRADIENT = 8
MOST_SKIPS = 30


class Gradients:
    def __init__(self) -> None:
        self._has_had_any = False
        self._without = 0

    def note_update(self, optimizer: Any, number: int) -> None:
        """After the update, since a closure makes its gradients within."""
        if not self._has_had_any:
            self._look_for_any(optimizer)
        elif number == UPDATES_WITHOUT_GRADIENT:
            self._look_for_strays(optimizer)

    def _look_for_any(self, optimizer: Any) -> None:
        # Other optimizers may need none, and a GAN's second may rightly have none yet.
        home = getattr(type(optimizer).step, "__module__", "")
        parameters = models.parameters_of(optimizer)
        if not home.startswith("torch.optim.") or any(one.grad is not None for one in parameters):
            self._has_had_any = True
            return
        self._without += bool(parameters)
        if self._without == UPDATES_WITHOUT_GRADIENT:
            findings.report(
                "no_gradient",
                f"None of the {len(parameters)} parameters of {type(optimizer).__name__} has had a "
                "gradient at an update, so nothing is trained. Make the optimizer after the model "
                "has been copied, moved or sharded, and call zero_grad() before backward() or "
                "after step()",
            )

    def _look_for_strays(self, optimizer: Any) -> None:
        """A layer that is replaced later leaves its old parameters in the optimizer."""
        own = {id(one): one for one in models.parameters_of(optimizer) if one.requires_grad}
        roots = [*(one.module for one in models.wrappers), *models.sharded_roots()]
        known = {id(one): one for root in roots for one in root.parameters()}
        stale = [one for key, one in own.items() if key not in known and one.grad is None]
        left_out = [one for key, one in known.items() if key not in own and one.grad is not None]
        if stale and len(stale) == len(left_out) and own.keys() & known.keys():
            findings.report(
                "no_gradient",
                f"{type(optimizer).__name__} has {len(stale)} parameters that get no gradient and "
                f"are not the model's, and lacks {models.name_of(left_out[0])}. Make the optimizer "
                "after the model's layers have been replaced",
            )


class Weights:
    """A Checkpointer refuses such state by itself."""

    def __init__(self) -> None:
        self._peaks: list[tuple[Any, Any]] = []
        self._smallest: Any = None  # It outlives the model, for a last look at the end.
        self._step = self._sound_at = 0

    def take(self, optimizers: list[Any], step: int) -> None:
        if slot.own()[slot.HAS_CHECKPOINTER]:
            return
        found = (one for each in optimizers for one in models.parameters_of(each))
        pairs = [(one, models.values_of(one)) for one in found if one.requires_grad]
        pairs = [pair for pair in pairs if pair[1] is not None and pair[1].is_floating_point()]
        # The maximum is NaN if any element is, and an infinity may be meant.
        self._peaks = [(one, values.amax()) for one, values in pairs if values.element_size() > 1]
        self._smallest = min(
            (one for one, _ in self._peaks), key=lambda one: one.numel(), default=None
        )
        self._step = step

    @property
    def is_on_device(self) -> bool:
        return any(not peak.is_cpu for _, peak in self._peaks)

    def take_last(self) -> None:
        values = None if self._smallest is None else models.values_of(self._smallest)
        if values is not None and not slot.own()[slot.HAS_CHECKPOINTER]:
            self._peaks, self._step = [(self._smallest, values.amax())], findings.step()

    def judge(self) -> None:
        peaks, self._peaks = self._peaks, []
        for parameter, _ in (pair for pair in peaks if (value := float(pair[1])) != value):
            since = f", and held none at step {self._sound_at}" if self._sound_at else ""
            findings.report(
                "not_finite",
                f"The weights have become NaN: {models.name_of(parameter)} holds one{since}. Lower "
                "the learning rate or look for a bad sample. With a dtrain.Checkpointer and "
                "--max-restarts, dtrain finds the operator that made it",
                self._step,
            )
            return
        self._sound_at = self._step if peaks else self._sound_at


class Skips:
    """Reading a scaler's verdict waits for the device, so only every 30th is read at first."""

    def __init__(self) -> None:
        self._verdicts: collections.deque[list[Any]] = collections.deque(maxlen=MOST_SKIPS)
        self._until_look = MOST_SKIPS

    def note(self, scaler: Any) -> None:
        states = scaler._per_optimizer_states.values()
        self._verdicts.append(
            [one for each in states for one in each["found_inf_per_device"].values()]
        )
        self._until_look -= 1
        if self._until_look:
            return
        streak = 0
        while streak < MOST_SKIPS and any(map(bool, self._verdicts[-1 - streak])):
            streak += 1
        self._until_look = MOST_SKIPS - streak or -1
        if streak == MOST_SKIPS:
            findings.report(
                "updates_skipped",
                f"The GradScaler has skipped {MOST_SKIPS} updates in a row, and its scale is down "
                f"to {scaler.get_scale():.3g}, so nothing is trained. The gradients are not finite "
                "at any scale: look for a bad sample or an overflow in the forward pass, or use "
                "bfloat16",
            )


def watch_scalers(torch: Any, shield: Shield) -> None:
    """`update` itself stays PyTorch's, since torch.compile treats that in a way of its own."""
    kind, part = torch.amp.GradScaler, notices.Part("watches GradScaler")
    own, is_tracing = kind._check_scale_growth_tracker, shield.is_tracing
    by_scaler: weakref.WeakKeyDictionary[Any, Skips] = weakref.WeakKeyDictionary()

    def note(scaler: Any) -> None:
        with part:
            if not data.is_capturing(torch):
                (by_scaler.get(scaler) or by_scaler.setdefault(scaler, Skips())).note(scaler)

    @functools.wraps(own)
    def check(scaler: Any, caller: str) -> Any:
        if not is_tracing() and caller == "update" and part.is_on:
            shield.call(note, scaler)
        return own(scaler, caller)

    kind._check_scale_growth_tracker = check
