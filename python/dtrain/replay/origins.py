"""Follows each NaN and infinity from the operator that made it to the tensors that it reaches.

Many are harmless, as in a mask or in an update that a scaler skips. So none counts here; the
caller asks for the origin of those that have reached the state.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from dtrain import _frames, _private

# Their results are not there yet, or are partly uninitialised.
_TRANSPORT = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "fsdp")
_UNINITIALISED = ("empty", "new_empty", "resize", "set_", "record_stream")
_COPIES = ("_to_copy", "copy_", "clone", "_pin_memory")
_LOADERS = ("torch.utils.data", "torchdata", "accelerate.data_loader")
_OPTIMIZERS = ("torch.optim", "torch.nn.utils.clip_grad", "torch.amp.grad_scaler")
_serials = itertools.count()


@dataclasses.dataclass
class Origin:
    part: str  # "data", "forward", "backward" or "optimizer".
    operator: str
    line: str
    value: str = "NaN"
    is_made: bool = True  # Or the operator was only the first to be given it.
    is_meant: bool = False  # It is the -inf of a mask.
    rows: tuple[int, list[int]] = (0, [])  # How many the tensor has, and which of them are bad.
    step: int = 0
    batches: list[list[int]] = dataclasses.field(default_factory=list)
    serial: int = dataclasses.field(default_factory=lambda: next(_serials))


PEER = Origin("", "", "")  # It has come from another rank.


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, (list, tuple)):
        for one in value:
            yield from _tensors_in(one)
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_floating_point():
        is_plain = value.layout is torch.strided and not value.is_meta and not value.is_nested
        if is_plain and value.numel() and value.element_size() > 1:
            yield from [value] if value.untyped_storage().nbytes() else []


def worst_in(tensor: Any) -> str:
    """NaN, inf or -inf, or nothing if it is finite or cannot be read."""
    for one in _tensors_in(tensor):
        least, most = float(one.detach().amin()), float(one.detach().amax())
        if math.isnan(most) or most == math.inf or least == -math.inf:
            return "NaN" if math.isnan(most) else "inf" if most == math.inf else "-inf"
    return ""


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _own_frame(frames: Any) -> FrameType | None:
    return next((one for one in frames if _module_of(one).partition(".")[0] != "torch"), None)


def _line_of(frame: FrameType | None) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _rows_of(tensor: torch.Tensor) -> tuple[int, list[int]]:
    if not tensor.dim():
        return 0, []
    is_sound = tensor.isfinite().reshape(len(tensor), -1).all(1)
    return len(tensor), is_sound.logical_not().nonzero().flatten().tolist()


class Tracer(_private.dispatch_mode()):  # type: ignore[misc]
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled code is to give the bits that it gives unwatched."""
        return True

    def __init__(self, is_state: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self.is_on = True
        self.fresh: list[Origin] = []  # Those since the caller has last emptied this.
        self.sent: Origin | None = None  # It has gone to other ranks, and may harm only them.
        self.on_backward: Callable[[], object] = lambda: None
        self.on_origin: Callable[[Origin, FrameType | None], object] = lambda *_: None
        self._is_state = is_state
        self._origins: dict[StorageWeakRef, Origin] = {}
        self._lines: dict[int, str] = {}  # Of the forward pass, by the number of autograd's node.
        self._graph_task = -1

    def end_step(self) -> None:
        self._origins = {key: one for key, one in self._origins.items() if not key.expired()}
        self._lines, self.fresh = {}, []

    def origin_of(self, tensor: torch.Tensor) -> Origin | None:
        return self._origins.get(StorageWeakRef(tensor.untyped_storage()))

    def _mark(self, tensors: Any, origin: Origin) -> None:
        self._origins.update({StorageWeakRef(one.untyped_storage()): origin for one in tensors})

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or not hasattr(func, "overloadpacket"):
            return func(*args, **kwargs)
        # A subclass such as DTensor then comes back with its local tensors.
        if any(_private.is_dispatching_subclass(one) for one in types):
            return NotImplemented
        self._note_place()
        name = func.overloadpacket.__name__
        if (func.is_view and name != "lift_fresh") or name.startswith(_UNINITIALISED):
            return func(*args, **kwargs)
        given = [*args, *kwargs.values()]
        if func.namespace in _TRANSPORT:
            return self._transport(func, args, kwargs, [*_tensors_in(given)])
        written, overwritten = _private.written_arguments(func, args, kwargs)
        changed = [*_tensors_in(written)]
        ignored = {id(one) for one in _tensors_in(overwritten)}
        before = {id(one): "" if id(one) in ignored else worst_in(one) for one in changed}
        result = func(*args, **kwargs)
        if bad := [one for one in (*changed, *_tensors_in(result)) if worst_in(one)]:
            found = ((one, before.get(id(one))) for one in _tensors_in(given))
            inputs = [(one, worst_in(one) if worst is None else worst) for one, worst in found]
            self._trace(func, [] if name == "lift_fresh" else inputs, bad, given)
        return result

    def _note_place(self) -> None:
        task = _private.graph_task()
        if task < 0 and torch.is_grad_enabled():
            self._lines.setdefault(_private.latest_node(), _line_of(_own_frame(_frames.callers())))
        if task > self._graph_task:
            self._graph_task = task
            self.on_backward()

    def _transport(self, func: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        known = ((self.origin_of(one), one) for one in tensors)
        own = [origin for origin, one in known if origin not in (None, PEER) and worst_in(one)]
        origin = next((one for one in own if one is not None and not one.is_meant), PEER)
        if origin is not PEER:
            self.sent = origin
        result = func(*args, **kwargs)
        self._mark([*tensors, *_tensors_in(result)], origin)
        return result

    def _trace(self, func: Any, inputs: Any, bad: list[torch.Tensor], given: list[Any]) -> None:
        frames = [*_frames.callers()]
        # A batch is judged where it is first used, since a loader may be a step ahead.
        if any(_module_of(one).startswith(_LOADERS) for one in frames):
            return
        # Nor does a mere copy say much. Gloo also delivers a result by one, to a marked tensor.
        sources = [self.origin_of(one) for one, worst in inputs if worst]
        is_copy = func.overloadpacket.__name__ in _COPIES and sources == [None]
        if is_copy and (self.origin_of(bad[0]) or not self._is_state(bad[0])):
            return
        value, found = worst_in(bad[0]), []
        for tensor, worst in (pair for pair in inputs if pair[1]):
            origin = self.origin_of(tensor) or self._begin(func, tensor, worst, frames, False)
            # The -inf of a mask is not to blame for a NaN that an operator makes of it.
            if not (origin.is_meant and value == "NaN"):
                found.append(
                    (origin.is_meant, worst != "NaN", origin is PEER, origin.serial, origin)
                )
        if found:
            self._mark(bad, min(found, key=lambda one: one[:4])[-1])
            return
        is_asked_for = not inputs or any(
            isinstance(one, float) and one == -math.inf for one in given
        )
        origin = self._begin(func, bad[0], value, frames, True, is_asked_for)
        self._mark(bad, origin)

    def _begin(
        self,
        func: Any,
        tensor: torch.Tensor,
        value: str,
        frames: list[FrameType],
        is_made: bool,
        is_asked_for: bool = True,
    ) -> Origin:
        frame, operator = _own_frame(frames), str(func.overloadpacket)
        line = _line_of(frame)
        is_from_outside = not is_made or (operator.endswith("lift_fresh") and tensor.dim() > 0)
        part = "data" if is_from_outside else "forward"
        if (node := _private.running_node()) is not None:
            part, operator = "backward", f"{operator} of {node.name()}"
            inside = itertools.takewhile(
                lambda one: "torch.autograd" not in _module_of(one), frames
            )
            line = _line_of(_own_frame(inside)) or self._lines.get(_private.node_number(node), line)
        elif self._is_state(tensor) or any(
            _module_of(one).startswith(_OPTIMIZERS) for one in frames
        ):
            part = "optimizer"
        origin = Origin(part, operator, line, value, not is_from_outside)
        origin.is_meant = value == "-inf" and is_asked_for
        if part in ("data", "forward"):
            origin.rows = _rows_of(tensor)
        self._mark([tensor], origin)
        self.fresh.append(origin)
        self.on_origin(origin, frame)
        return origin
