"""`dtrain.log`, and the way of its values to rank 0's files."""

from __future__ import annotations

import atexit
import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtrain import _identity, _native
from dtrain._errors import warn
from dtrain.capture import xla

_FIELDS = ("time", "split", "step", "logged_at")

# The split, the step, the training step during which it was logged, and the values by name.
Line = tuple[str, int, int, dict[str, Any]]


class _InFlight(NamedTuple):
    """A number on its way from a GPU, or one that XLA has yet to compute."""

    host: Any
    arrival: Any


def _value_of(name: str, value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if not hasattr(value, "item") or math.prod(value.shape) != 1:
        kind = f"of shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)[:40]
        raise TypeError(f"dtrain.log takes single numbers, but '{name}' is {kind}")
    if hasattr(value, "placements"):
        if not all(placement.is_replicate() for placement in value.placements):
            raise TypeError(f"each rank has only a part of '{name}'; log its full_tensor()")
        value = value.to_local()
    if getattr(value, "is_xla", False):
        kept = value.detach().clone()
        return _InFlight(kept, xla.Arrival(kept))
    if not getattr(value, "is_cuda", False):
        return _value_of(name, value.item())
    cuda = sys.modules["torch"].cuda
    in_flight = _InFlight(value.detach().to("cpu", non_blocking=True), cuda.Event())
    in_flight.arrival.record(cuda.current_stream(value.device))
    return in_flight


def _has_arrived(line: Line) -> bool:
    return all(one.arrival.query() for one in line[3].values() if isinstance(one, _InFlight))


def read(lines: list[Line]) -> list[Line]:
    """Waits for the values that are still on a GPU."""
    for *_, values in lines:
        for name, value in values.items():
            if isinstance(value, _InFlight):
                value.arrival.synchronize()
                values[name] = _value_of(name, value.host.item())
    return lines


def _mean(values: list[float]) -> float | str:
    mean = values[0] if values.count(values[0]) == len(values) else sum(values) / len(values)
    return mean if math.isfinite(mean) else repr(mean)


class Log:
    def __init__(self) -> None:
        # While a Checkpointer is at work it sets the step, and brings all ranks' lines together.
        self.step: int | None = None
        self.is_gathered = False
        self._lines: list[Line] = []
        self._marked = 0  # How many of those were there at the last check-in or snapshot.
        self.is_held = False  # It is not yet known where the lines belong, or whether they do.
        self._held_from = 0
        self._file: _native.Object | None = None
        self._folder = ""
        self._has_written = False
        self._guessed: dict[str, tuple[int, set[str]]] = {}
        self._renamed: set[str] = set()
        self._rank: int | None = None
        atexit.register(self.flush)
        os.register_at_fork(after_in_child=self.take_all)

    def _is_rank_0(self) -> bool:
        """The group's rank is remembered, since a program may log after destroying the group."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()
        return (int(os.environ.get("RANK", "0")) if self._rank is None else self._rank) == 0

    def _open(self, **where: object) -> _native.Object:
        if self._file:
            self._file.close()
        self._file = _native.Object.make("log", **where)
        self._folder, self._has_written = _native.decode_path(self._file.call("folder")), False
        return self._file

    def expect_training(self) -> None:
        """What comes now, such as the next fold's first evaluation, is not the last training's."""
        if self.step is not None and not self.is_gathered:
            self.flush()
            self.step, self.is_held = 0, True

    def resume(self, folder: str, step: int) -> None:
        """Drops the lines of the steps that will be repeated.

        That would cost what this process has already logged, so then each is replaced in its turn.
        """
        if not self.is_held:
            self.flush()
        if self._is_rank_0() and not (self._has_written and folder == self._folder):
            self._open(folder=_native.encode_path(folder), resumed=step)
        self.flush()
        self.step, self.is_held = step, False

    def begin_steps(self, folder: str, step: int) -> None:
        if self._is_rank_0() and folder != self._folder:
            self._open(folder=_native.encode_path(folder))
        self.step, self.is_gathered, self.is_held = step, True, False

    def hold(self) -> None:
        """What is logged from here on may have been logged before."""
        self._held_from = len(self._lines)

    def drop_held(self) -> None:
        del self._lines[self._held_from :]
        self._held_from = 0

    def _guess_step(self, split: str, names: set[str]) -> int:
        """The probe's count of optimizer steps, but never a step that already has these names."""
        last, logged = self._guessed.get(split, (1, set()))
        step: int = max(_native.library.dtrain_counted_step(), last + bool(names & logged))
        self._guessed[split] = step, names | logged if step == last else names
        return step

    def add(self, split: str, step: int | None, values: dict[str, Any]) -> None:
        for name in values.keys() & _FIELDS:
            values[f"{name}_"] = values.pop(name)
            if name not in self._renamed:
                self._renamed.add(name)
                warn(f"every line of metrics.jsonl has a '{name}', so yours is logged as '{name}_'")
        if step is None:
            step = self._guess_step(split, set(values)) if self.step is None else self.step
        self._lines.append((split, step, step if self.step is None else self.step, values))
        if not self.is_gathered and not self.is_held:
            waiting = (at for at, line in enumerate(self._lines) if not _has_arrived(line))
            self._write_own(self._take(next(waiting, len(self._lines))))

    def _take(self, count: int) -> list[Line]:
        """A snapshot's thread may call this while the program adds lines."""
        taken, self._marked = self._lines[:count], 0
        del self._lines[:count]
        return taken

    def take_all(self) -> list[Line]:
        return self._take(len(self._lines))

    def mark(self) -> None:
        self._marked = len(self._lines)

    def take_marked(self) -> list[Line]:
        """Those from before the last call or mark, whose values have had time to leave a GPU."""
        taken = self._take(self._marked)
        self.mark()
        return taken

    def write(self, lines_by_rank: list[list[Line]]) -> None:
        """Each value is the mean over the ranks that logged it."""
        merged: dict[tuple[str, int], tuple[int, dict[str, dict[int, float]]]] = {}
        for rank, lines in enumerate(lines_by_rank):
            for split, step, logged_at, values in lines:
                _, by_name = merged.setdefault((split, step), (logged_at, {}))
                for name, value in values.items():
                    by_name.setdefault(name, {})[rank] = value
        if not merged:
            return
        file = self._file or self._open(command=_identity.command())
        self._has_written = True
        whole = [
            (
                split,
                step,
                logged_at,
                {name: _mean([*ranks.values()]) for name, ranks in by_name.items()},
            )
            for (split, step), (logged_at, by_name) in merged.items()
        ]
        file.call("write", lines=sorted(whole, key=lambda line: line[2]))

    def _write_own(self, lines: list[Line]) -> None:
        if lines and self._is_rank_0():
            self.write([read(lines)])

    def flush(self) -> None:
        """Writes what rank 0 has, without waiting for the other ranks."""
        self._write_own(self.take_all())


current = Log()


def log(
    metrics: Mapping[str, Any] | None = None,
    /,
    *,
    step: int | None = None,
    split: str = "train",
    **named: Any,
) -> None:
    """Records numbers, or tensors of one element, for metrics.jsonl and TensorBoard.

    Names that are not identifiers go into the mapping. Values of one step and split share a line,
    and a later one replaces an earlier one of its name. Any rank may call this, and none waits for
    another or for its GPU. Within a Checkpointer's steps a line has the mean over the ranks that
    logged it, and elsewhere rank 0's value.
    """
    if not isinstance(metrics, (Mapping, type(None))):
        raise TypeError("dtrain.log needs a name for each value, as in dtrain.log(loss=loss)")
    if step is not None and int(step) != step:
        raise TypeError(f"the step of dtrain.log must be a whole number, not {step!r}")
    pairs = {**(metrics or {}), **named}.items()
    values = {str(name): _value_of(name, value) for name, value in pairs}
    if values:
        current.add(str(split), None if step is None else int(step), values)
