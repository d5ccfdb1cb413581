"""The updates of the tracked optimizers, and the gradients that will reach a later one."""

from __future__ import annotations

import collections
import enum
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from dtrain import _private
from dtrain.capture import tensors, tree
from dtrain.capture.gathered import Gathered
from dtrain.capture.part import Part
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved


class _Mark(str, enum.Enum):
    NONE = "-"
    ZERO = "0"  # Unless it is saved, it is zero, or the program will clear it before it counts.


def _parameters_of(optimizer: Any) -> Iterable[torch.Tensor]:
    return (one for group in optimizer.param_groups for one in group["params"])


def _are_zero(gradients: list[torch.Tensor]) -> bool:
    """It waits for a GPU once."""
    parts = [tensors.local_part(one) for one in gradients]
    if any(one.is_sparse or one.is_xla for one in parts):
        return False
    found: dict[torch.device, list[torch.Tensor]] = collections.defaultdict(list)
    for part in parts:
        found[part.device].append(part.any())
        if part.is_cpu and found[part.device][-1]:
            return False
    return not any(torch.stack(each).any() for each in found.values())


class _Watched:
    """One optimizer. `.grad` being set does not show whether an update has used it."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.updates = 0
        self.is_updating = False
        self._seen: dict[int, tuple[Any, int]] = {}
        self._was_cleared = self._has_updated = False
        self._clears = self.clears_itself = False
        self._carried: set[int] = set()  # The parameters whose gradients outlast an update.
        self._own_zero_grad: list[Any] = []
        self.remember()
        self._watch_clearing()

    def remember(self) -> None:
        self._seen = {
            id(one): (weakref.ref(gradient), _private.version_counter(gradient))
            for one in _parameters_of(self.optimizer)
            if (gradient := one.grad) is not None
        }

    def _watch_clearing(self) -> None:
        optimizer, own = self.optimizer, self.optimizer.zero_grad

        def zero_grad(*arguments: Any, **options: Any) -> Any:
            if not torch.compiler.is_compiling():
                self._was_cleared = self.clears_itself = True
                self.stop_watching()
            return own(*arguments, **options)

        if not self._own_zero_grad:
            self._own_zero_grad = [vars(optimizer).get("zero_grad")]
            optimizer.zero_grad = zero_grad

    def stop_watching(self) -> None:
        if self._own_zero_grad:
            if (own := self._own_zero_grad.pop()) is None:
                vars(self.optimizer).pop("zero_grad", None)
            else:
                self.optimizer.zero_grad = own

    def note_update(self) -> None:
        before = self._seen
        self.remember()
        # Python has one weak reference for each object, as long as that reference is held.
        same = [k for k, (one, _) in self._seen.items() if k in before and before[k][0] is one]
        if self._has_updated and not self._was_cleared:
            self._carried.update(same)
        self._clears = self._was_cleared or self._has_updated
        if same or not self._has_updated:
            self._watch_clearing()
        self._was_cleared, self._has_updated = False, True
        self.updates += 1

    def changed(self) -> list[torch.Tensor]:
        """The parameters whose gradients are not as the last update left them."""
        return [
            one
            for one in _parameters_of(self.optimizer)
            if (gradient := one.grad) is not None
            and not (
                (seen := self._seen.get(id(one)))
                and seen[0]() is gradient
                and seen[1] == _private.version_counter(gradient)
            )
        ]

    def spent(self) -> set[int]:
        """The parameters whose gradients an update has used, and which the program will clear."""
        if not self._clears:
            return set()
        return self._seen.keys() - self._carried - {*map(id, self.changed())}


class Updates:
    def __init__(self, optimizers: list[Any]) -> None:
        self.is_made = False  # Since the last step ended.
        self.is_expected = self.are_visible = bool(optimizers)
        self.is_compiled = False
        self.before_update: Callable[[int], object] | None = None
        self._watched = {id(one): _Watched(one) for one in optimizers}
        self._hooks = [one.register_step_post_hook(self._note) for one in optimizers]
        self._hooks += [one.register_step_pre_hook(self._announce) for one in optimizers]
        groups = [group for one in optimizers for group in one.param_groups]
        # An update that is replayed from a CUDA graph calls no hook.
        self._may_be_replayed = any(group.get("capturable") for group in groups)
        # FSDP2 accumulates where no parameter shows it.
        self._hides_gradients = any(
            tensors.is_distributed(one) for group in groups for one in group["params"][:1]
        ) or any(hasattr(one, "hides_gradients") for one in optimizers)

    def _announce(self, optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            watched = self._watched[id(optimizer)]
            if self.before_update is not None and not watched.is_updating:
                self.before_update(watched.updates)
            watched.is_updating = True

    def _note(self, optimizer: Any, *_: object) -> None:
        # torch.compile traces hooks, and must find nothing here that breaks its graph.
        self.is_made = True
        if torch.compiler.is_compiling():
            self.is_compiled = True
        elif (watched := self._watched[id(optimizer)]).is_updating:
            # Where `step` calls that of its base class, the hooks may run for both.
            watched.is_updating = False
            watched.note_update()

    @property
    def count(self) -> int:
        """Since the last step ended, of the optimizer that has made the most."""
        return max([self.is_made, *(one.updates for one in self._watched.values())])

    @property
    def clear_them(self) -> bool:
        """Whether the optimizers clear their gradients, and not the model."""
        return all(one.clears_itself for one in self._watched.values())

    @property
    def is_missing(self) -> bool:
        return self.is_expected and not self.is_made

    def are_pending(self) -> bool:
        """Whether the step under way has only added to gradients, for an update yet to come."""
        if self.is_made or not self._watched or self._may_be_replayed:
            return False
        changed = [one.grad for each in self._watched.values() for one in each.changed()]
        return self._hides_gradients or not _are_zero([one for one in changed if one is not None])

    def end_step(self) -> None:
        self.is_expected, self.is_made = self.is_made, False
        for one in self._watched.values():
            if self.is_compiled and self.is_expected:
                one.note_update()
            one.updates = 0

    def spent(self) -> set[int]:
        if self._may_be_replayed:
            return {
                id(one) for each in self._watched.values() for one in _parameters_of(each.optimizer)
            }
        return {key for one in self._watched.values() for key in one.spent()}

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for one in self._watched.values():
            one.stop_watching()
        self.before_update = None


class Gradients(Part):
    """Mostly there are none to save. A GAN has some, as has a loop that ends in an accumulation."""

    kind = "gradients"
    is_optional = True

    def __init__(self) -> None:
        super().__init__("dtrain/gradients", None)
        # The tracked state sets these three.
        self.parameters: dict[str, torch.Tensor] = {}
        self.updates = Updates([])
        self.gathered: list[Gathered] = []
        self._restored: list[tuple[torch.Tensor, str, torch.Tensor | None]] = []

    def capture(self, capture: Capture) -> dict[str, Any]:
        found = {k: one.grad for k, one in self.parameters.items() if one.grad is not None}
        may_be_missed = any(one.units for one in self.gathered) and not self.updates.clear_them
        spent = self.updates.spent() if found and not may_be_missed else set()
        kept = {k: one for k, one in found.items() if id(self.parameters[k]) not in spent}
        if kept and _are_zero([*kept.values()]):
            kept = {}
        # A sparse gradient must not be added to dense zeros.
        dense = {key for key, one in found.items() if not one.is_sparse}
        marks = (_Mark.ZERO if key in dense else _Mark.NONE for key in self.parameters)
        return {"state": capture.encode(self.name, kept), "marks": "".join(marks) if found else ""}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        marks = entry["marks"] or _Mark.NONE.value * len(self.parameters)
        self._restored = []
        if len(marks) != len(self.parameters):
            return
        for (key, parameter), mark in zip(self.parameters.items(), marks):
            node = entry["state"].get(key)
            gradient = node and tree.decode(node, saved.fetch, parameter.detach())
            # A CUDA graph may hold the address of one that is there already.
            is_held = parameter.grad is not None and parameter.grad.is_cuda
            self._restored.append((parameter, _Mark.ZERO if is_held else mark, gradient))

    def begin(self) -> None:
        for parameter, mark, gradient in self._restored:
            if gradient is not None:
                parameter.grad = (
                    gradient.clone() if parameter.grad is None else parameter.grad.copy_(gradient)
                )
            elif mark == _Mark.ZERO and parameter.grad is None:
                parameter.grad = self._zero_for(parameter)
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.zero_() if mark == _Mark.ZERO else None

    @staticmethod
    def _zero_for(parameter: torch.Tensor) -> torch.Tensor | None:
        return None if torch.nn.parameter.is_lazy(parameter) else torch.zeros_like(parameter)

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """They are meant to differ."""

    def bookmark(self) -> Callable[[], object]:
        return self.begin

    def let_go(self) -> None:
        self._restored = []
