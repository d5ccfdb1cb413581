"""The course of a replay, which the launcher asks for in DTRAIN_REPLAY.

After a restart the steps up to `until` are watched, and the training goes on if they pass.
`dtrain replay` also gives a `folder` for stand-ins, and then the process ends after that step.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import pdb
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import NonFiniteError, tell
from dtrain._state import TrackedState
from dtrain.capture import subclasses
from dtrain.replay.origins import PEER, Origin, Tracer, worst_in

_PLACES = {
    "data": "in the data",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer's update",
}
_request: dict[str, Any] = json.loads(os.environ["DTRAIN_REPLAY"])
is_trial = "folder" in _request


def stand_in_for(folder: str) -> str:
    """A copy of a folder that the program has named, with links to its checkpoints' files."""
    if not is_trial or folder.startswith(_request["folder"]) or not os.path.isdir(folder):
        return folder

    def copy(source: str, target: str) -> None:
        if os.path.basename(os.path.dirname(source)).startswith("step-"):
            os.symlink(source, target)
        elif os.path.getsize(source) < 1 << 20:
            shutil.copyfile(source, target)

    name = hashlib.blake2b(os.fsencode(folder), digest_size=8).hexdigest()
    draft, place = tempfile.mkdtemp(dir=_request["folder"]), os.path.join(_request["folder"], name)
    shutil.copytree(folder, draft, copy_function=copy, dirs_exist_ok=True)
    # Another rank may have been first.
    with contextlib.suppress(OSError):
        os.rename(draft, place)
    return place


def _batches() -> list[list[int]]:
    probe = sys.modules.get("_dtrain.probe.batches")
    return probe.seen.of_step() if probe else []


def _describe(origin: Origin) -> str:
    verb = "made by" if origin.is_made else "first given to"
    text = f"{origin.value} {_PLACES[origin.part]}, {verb} {origin.operator} at {origin.line}"
    count, rows = origin.rows
    if len(origin.batches) == 1 and 0 < len(rows) < count == len(origin.batches[0]):
        samples = ", ".join(str(origin.batches[0][row]) for row in rows[:8])
        text += f"; it is in the row{'s' * (len(rows) > 1)} of sample {samples}"
    return text


class Replay:
    def __init__(self, state: TrackedState, say: Callable[[str], None]) -> None:
        self._state, self._say = state, say
        self._tracer: Tracer | None = None
        self._step = 0  # The last that has ended.
        self._batches: list[list[int]] | None = None  # As of the step's last backward pass.
        self._meant: set[str] = set()
        self._was_bad = False

    def _tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, whole in self._state.live_tensors():
            if not torch.nn.parameter.is_lazy(whole):
                yield from ((name, one) for one in subclasses.leaves_of(whole))

    def _is_state(self, tensor: torch.Tensor) -> bool:
        """Gradients count too, which a program may change between backward() and step()."""
        gradients = (one.grad for _, one in self._state.live_tensors() if one.is_leaf)
        leaves = (
            leaf for one in gradients if one is not None for leaf in subclasses.leaves_of(one)
        )
        found = (*(one for _, one in self._tensors()), *leaves)
        own = tensor.untyped_storage().data_ptr()
        return any(not one.is_sparse and one.untyped_storage().data_ptr() == own for one in found)

    def begin(self, step: int) -> None:
        if self._tracer is not None or step >= _request["until"]:
            return
        self._step = step
        self._meant = {name for name, one in self._tensors() if worst_in(one)}
        tracer = self._tracer = Tracer(self._is_state)
        tracer.on_backward = self._note_batches
        if _request.get("debugs"):
            tracer.on_origin = self._debug
            sys.excepthook = _debug_exception
        # A loader's worker has nothing to report.
        os.register_at_fork(after_in_child=lambda: setattr(tracer, "is_on", False))
        tracer.__enter__()

    def _note_batches(self) -> None:
        self._batches = _batches()

    def _debug(self, origin: Origin, frame: FrameType | None) -> None:
        # Without a replay behind it, the verdict does not say which of them does the harm.
        is_suspect = origin.line in _request["cause"] and self._step + 1 == _request["until"]
        is_suspect |= "NonFiniteError" in _request["cause"] and not origin.is_meant
        if is_suspect and frame is not None:
            tell(_describe(origin))
            debugger = pdb.Pdb()
            debugger.reset()
            debugger.interaction(frame, None)
            sys.settrace(None)

    def end_step(self, step: int) -> None:
        """Raises NonFiniteError only on the rank where the trouble began."""
        tracer = self._tracer
        if tracer is None:
            return
        if step > _request["until"]:
            self.finish()
            return
        batches, self._batches = self._batches or _batches(), None
        for origin in tracer.fresh:
            origin.step, origin.batches = step, batches
        if tracer.sent is not None and tracer.sent.step < step - 1 and not self._was_bad:
            tracer.sent = None
        self._step, tracer.is_on = step, False
        self._judge(tracer, batches)
        tracer.is_on = True
        tracer.end_step()
        if is_trial and step == _request["until"] and not self._was_bad and tracer.sent is None:
            self._end_trial()

    def _judge(self, tracer: Tracer, batches: list[list[int]]) -> None:
        bad = [pair for pair in self._tensors() if pair[0] not in self._meant and worst_in(pair[1])]
        if not bad:
            return
        self._was_bad = True
        found = [tracer.origin_of(one) for _, one in bad]
        own = [one for one in (*found, tracer.sent) if one is not None and one is not PEER]
        if not own and PEER not in found:
            # Some operators write their statistics without saying so, and some code is no operator.
            unseen = Origin("optimizer", "code that is no operator of PyTorch's", f"'{bad[0][0]}'")
            unseen.step, unseen.batches = self._step, batches
            own = [one for one in tracer.fresh if not one.is_meant] or [unseen]
        if own:
            raise self._error(min(own, key=lambda one: one.serial))

    def _error(self, origin: Origin) -> NonFiniteError:
        self.stop()
        text = _describe(origin)
        error = NonFiniteError(f"{text}, in step {origin.step}. That state was not saved")
        samples = [index for batch in origin.batches for index in batch]
        error.dtrain_incident = {"is_not_finite": True, "step": origin.step}
        error.dtrain_incident.update(origin=text, samples=samples)
        return error

    def explain(self) -> None:
        """The ranks have found state that is not finite, and this one may have sent it to them."""
        if self._tracer is not None and self._tracer.sent is not None:
            raise self._error(self._tracer.sent) from None

    def stop(self) -> None:
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            tracer.is_on = False
            if _private.innermost_dispatch_mode() is tracer:
                tracer.__exit__(None, None, None)

    def finish(self) -> None:
        if self._tracer is None or self._was_bad or self._step < _request["until"]:
            return
        self.stop()
        if is_trial:
            self._end_trial()
        self._say(
            f"the state is finite after step {_request['until']} this time, so the fault did not "
            "recur; the training goes on"
        )
        _request["until"] = 0

    @staticmethod
    def _end_trial() -> None:
        """The rest of the program would save and evaluate."""
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def _debug_exception(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    sys.__excepthook__(kind, error, traceback)
    if not isinstance(error, NonFiniteError) and os.environ.get("RANK") == str(_request["rank"]):
        pdb.post_mortem(traceback)
