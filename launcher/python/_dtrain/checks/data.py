"""`same_data` and `same_order`."""

from __future__ import annotations

import functools
import sys
from typing import Any

from _dtrain import harmless
from _dtrain.checks import findings, models
from _dtrain.fingerprint import fingerprint
from _dtrain.probe import batches
from _dtrain.probe.compiler import Shield

STEPS_TO_COMPARE = 3
MOST_STEPS_TO_WAIT = 12
# So many come in the same order by chance once in 40,320 passes.
FEWEST_INDICES = 8
SHUFFLING = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")

SAME_DATA = (
    "These data-parallel ranks gave the model the same inputs, so all but one of them add nothing. "
    "Give the DataLoader a DistributedSampler with the global rank, let an IterableDataset take "
    "only its rank's share, or draw random batches from a seed that depends on the rank"
)


class Inputs:
    """Compares what the models are given. A loader may rightly give ranks one batch to divide."""

    def __init__(self, torch: Any, shield: Shield) -> None:
        self._torch, self._shield = torch, shield
        self._groups: dict[int, Any] = {}  # By the id of a model that is watched.
        self._patched: dict[type, Any] = {}
        self._of_step: dict[Any, list[Any]] = {}
        self._of_steps: dict[Any, list[list[Any]]] = {}

    @property
    def is_watching(self) -> bool:
        return bool(self._patched)

    def take(self, number: int, step: int) -> list[findings.Fingerprints]:
        """Called before the first update, and before each while it is watching."""
        if number == 1 and not self._shield.has_met_compiler:
            self._begin()
        if not self._patched:
            return []
        for group, values in self._of_step.items():
            self._of_steps.setdefault(group, []).append(values)
        self._of_step = {}
        is_enough = any(len(one) >= STEPS_TO_COMPARE for one in self._of_steps.values())
        if not is_enough and number < MOST_STEPS_TO_WAIT:
            return []
        self.end()
        fields = {"kind": "same_data", "subject": "", "number": 0, "step": step}
        taken = []
        for group, steps in self._of_steps.items():
            sums = tuple(hash(tuple(map(int, one))) for one in steps)
            # A benchmark may well feed one batch again and again.
            if len(set(sums)) > 1:
                taken.append(
                    findings.Fingerprints(
                        self._torch, group, [hash(sums)], advice=SAME_DATA, **fields
                    )
                )
        self._of_steps = {}
        return taken

    def _begin(self) -> None:
        found = [(one, one.process_group) for one in models.wrappers]
        for root in models.sharded_roots():
            meshes = [one.device_mesh for one in root.parameters() if hasattr(one, "device_mesh")]
            found += [(root, mesh.get_group(0)) for mesh in meshes[:1]]
        for model, group in found:
            # Compiled code must not meet ours, and only a wrapper around it is sure not to be.
            is_outside = hasattr(getattr(model, "module", None), "_orig_mod")
            if group.size() > 1 and (is_outside or not models.has_compiled()):
                self._groups[id(model)] = group
                self._watch(type(model))

    def _watch(self, kind: Any) -> None:
        """A hook on the model itself would end up in a pickle of it."""
        if kind in self._patched:
            return
        own, self._patched[kind] = kind.__call__, vars(kind).get("__call__")
        is_compiling = self._shield.is_tracing

        @functools.wraps(own)
        def call(model: Any, /, *arguments: Any, **options: Any) -> Any:
            if not is_compiling():
                with harmless:
                    self._note(model, (arguments, options))
            return own(model, *arguments, **options)

        kind.__call__ = call

    def _note(self, model: Any, inputs: Any) -> None:
        group = self._groups.get(id(model))
        if group is None or not self._torch.is_grad_enabled() or is_capturing(self._torch):
            return
        leaves = sys.modules["torch.utils._pytree"].tree_leaves(inputs)
        # Inputs that cannot be read may be what tells the ranks apart.
        unread = [
            one for one in leaves if not isinstance(one, (self._torch.Tensor, int, float, str))
        ]
        tensors = (models.values_of(one) for one in leaves if isinstance(one, self._torch.Tensor))
        values = [fingerprint(one) for one in tensors if one is not None]
        if any(one is not None for one in unread):
            values.append(self._torch.distributed.get_rank())
        self._of_step.setdefault(group, []).extend(values)

    def end(self) -> None:
        for kind, own in self._patched.items():
            setattr(kind, "__call__", own) if own else delattr(kind, "__call__")
        self._patched, self._groups = {}, {}


def is_capturing(torch: Any) -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _shuffler_in(sampler: Any) -> Any:
    for _ in range(8):
        if getattr(sampler, "shuffle", None) is True or type(sampler).__name__ in SHUFFLING:
            return sampler
        sampler = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    return None


class Orders:
    def __init__(self) -> None:
        self.trainer = 0  # Another optimizer begins another training, as in the next fold.
        self._latest: dict[tuple[int, int], batches.Pass] = {}
        self._earlier: list[Any] | None = None
        self._current: batches.Pass | None = None

    def on_batch(self, iterator: Any, this: batches.Pass) -> None:
        if this is not self._current:
            self._current, key = this, (id(iterator._dataset), self.trainer)
            before = self._latest.get(key)
            self._earlier = before.order if before is not None and before is not this else None
            self._latest = {**dict([*self._latest.items()][-8:]), key: this}
        earlier = self._earlier
        this.is_judged = earlier is None or len(this.order) >= len(earlier)
        if earlier is None or not this.is_judged:
            return
        self._earlier = None
        is_repeated = repr(this.order[: len(earlier)]) == repr(earlier)
        sampler = _shuffler_in(iterator._index_sampler)
        if not is_repeated or sampler is None or len({*map(repr, earlier)}) < FEWEST_INDICES:
            return
        remedy = "Do not seed its generator anew for each epoch"
        if hasattr(sampler, "set_epoch"):
            remedy = "Call its set_epoch(epoch) before each pass, with that pass's number"
        findings.report(
            "same_order",
            f"The {type(sampler).__name__} over the {type(iterator._dataset).__name__} shuffles, "
            f"but gave the same order in two passes in a row. {remedy}",
        )
