"""`replicas_differ`: fingerprints of the parameters that several ranks should have alike."""

from __future__ import annotations

import weakref
from typing import Any

from _dtrain.checks import models
from _dtrain.checks.findings import Fingerprints
from _dtrain.fingerprint import fingerprint
from _dtrain.probe import flight_recorder

MOST_VALUES = 64
# Local SGD averages the weights more often than this.
UPDATES_WITHOUT_AVERAGE = 2048
AVERAGING_HOOKS = (".default_hooks", ".powerSGD_hook", ".quantization_hooks")

BEFORE_TRAINING = (
    "It did so before the first update, so it was changed on some ranks only, as by loading a "
    "checkpoint on rank 0. Load on every rank, or before DistributedDataParallel is made"
)
BYPASSED = (
    "The forward pass does not go through DistributedDataParallel, so no gradient is averaged. "
    "Call the wrapper itself, and not its module or another method"
)
NOT_REGISTERED = (
    "It was frozen or missing when DistributedDataParallel was made, so its gradient is not "
    "averaged. Make the wrapper again after such a change"
)
NEVER_AVERAGED = (
    "The updates follow a backward pass under no_sync(), and nothing averages the weights. Run "
    "the last forward and backward pass before each update outside no_sync()"
)
CHANGED = (
    "Some ranks have changed it or its gradient by themselves, or have skipped an update. Look for "
    "code that depends on the rank or on its own loss, and for a pass that bypasses the wrapper"
)
REPLICATED = (
    "It is a replicated DTensor. Build it from the same seed on every rank, and give the ranks "
    "that share it the same inputs and random numbers"
)


def _collectives_of(group: Any) -> int:
    backends = (group._get_backend(device) for device in group._device_types)
    return sum(one._get_sequence_number_for_group() for one in backends)


class Replicas:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # Those that update without averaging, with their latest fingerprints. They may mean it.
        self._apart: weakref.WeakSet[Any] = weakref.WeakSet()
        self._held: dict[str, tuple[Fingerprints, int]] = {}
        self._has_averaged = False
        self._traffic = flight_recorder.Traffic()

    def note_apart(self, ddp: Any) -> None:
        self._apart.add(ddp)

    def take(self, optimizers: list[Any], number: int, step: int) -> list[Fingerprints]:
        rates = [one["lr"] for each in optimizers for one in each.param_groups if "lr" in one]
        shown = ", ".join(f"{one:.6g}" for one in rates[:4] if isinstance(one, float))
        fields = {"kind": "replicas_differ", "number": number, "step": step, "rates": shown}
        taken = []
        for index, ddp in enumerate([*models.wrappers]):
            if ddp.process_group.size() > 1 and self._is_to_keep_alike(ddp):
                taken += self._of_wrapper(ddp, subject=f"wrapper {index}", **fields)
        if self._held:
            least = min(elements for _, elements in self._held.values())
            self._has_averaged |= self._traffic.has_moved(least)
        if number >= UPDATES_WITHOUT_AVERAGE:
            taken += self.give_up_waiting()
        return taken + self._of_dtensors(optimizers, fields)

    def give_up_waiting(self) -> list[Fingerprints]:
        held, self._held = self._held.values(), {}
        moved = (self._traffic.has_moved(elements) for _, elements in held)
        self._has_averaged = self._has_averaged or any(moved)
        return [] if self._has_averaged else [one for one, _ in held]

    def _is_to_keep_alike(self, ddp: Any) -> bool:
        homes = (getattr(hook, "__module__", "") for hook, _ in ddp._comm_hooks)
        is_excused = ddp in self._apart and self._has_averaged
        return not is_excused and all(one.endswith(AVERAGING_HOOKS) for one in homes)

    def _of_wrapper(self, ddp: Any, **fields: Any) -> list[Fingerprints]:
        named = [
            (name, one)
            for name, one in ddp.module.named_parameters()
            if one.requires_grad and name not in ddp.parameters_to_ignore
        ]
        late = [pair for pair in named if pair[0] not in models.wrappers[ddp]]
        advice = CHANGED
        if ddp in self._apart:
            advice = NEVER_AVERAGED
        elif fields["number"] == 1:
            advice = BEFORE_TRAINING
        elif not getattr(ddp, "_lazy_init_ran", True) and not models.has_compiled():
            advice = BYPASSED
        elif late:
            named, advice = (
                late + [one for one in named if one[0] in models.wrappers[ddp]],
                NOT_REGISTERED,
            )
        taken = self._of(named, ddp.process_group, advice=advice, **fields)
        if ddp not in self._apart or not taken:
            return taken
        self._held[fields["subject"]] = taken[0], max(one.numel() for _, one in named)
        return []

    def _of_dtensors(self, optimizers: list[Any], fields: dict[str, Any]) -> list[Fingerprints]:
        by_group: dict[Any, dict[int, Any]] = {}
        for one in (one for each in optimizers for one in models.parameters_of(each)):
            for at, placement in enumerate(getattr(one, "placements", ())):
                if placement.is_replicate() and one.device_mesh.size(at) > 1:
                    by_group.setdefault(one.device_mesh.get_group(at), {})[id(one)] = one
        roots = models.sharded_roots() if by_group else []
        names = {id(one): name for root in roots for name, one in root.named_parameters()}
        taken = []
        for index, (group, found) in enumerate(by_group.items()):
            named = [
                (names.get(key, f"of shape {[*one.shape]}"), one) for key, one in found.items()
            ]
            taken += self._of(named, group, subject=f"mesh {index}", advice=REPLICATED, **fields)
        return taken

    def _of(self, named: list[tuple[str, Any]], group: Any, **fields: Any) -> list[Fingerprints]:
        parts = [(name, models.values_of(one)) for name, one in named]
        parts = [pair for pair in parts if pair[1] is not None]
        if not parts:
            return []
        size = -(-len(parts) // MOST_VALUES)
        values, names = [], []
        for at in range(0, len(parts), size):
            chunk = parts[at : at + size]
            device = chunk[0][1].device
            each = (fingerprint(one).to(device) * (2 * n + 1) for n, (_, one) in enumerate(chunk))
            values.append(sum(each))
            others = f", or one of the next {len(chunk) - 1}," if len(chunk) > 1 else ""
            name = chunk[0][0] if " " in chunk[0][0] else f"'{chunk[0][0]}'"
            names.append(f"The parameter {name}{others}")
        collectives = _collectives_of(group)
        return [
            Fingerprints(self._torch, group, values, names=names, collectives=collectives, **fields)
        ]
