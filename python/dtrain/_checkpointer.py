"""The Checkpointer: when the ranks check in with each other, and what they then do."""

from __future__ import annotations

import atexit
import json
import os
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any

from dtrain import _metrics, _native
from dtrain._errors import NonFiniteError
from dtrain._ranks import Ranks
from dtrain._state import TrackedState
from dtrain.capture import xla
from dtrain.capture.saved import Saved
from dtrain.capture.snapshots import Snapshots


class Checkpointer:
    """Saves and restores what it tracks, exactly, and has the ranks agree when to save or stop.

        checkpoints = dtrain.Checkpointer({"model": model, "optimizer": optimizer, "data": loader})
        for step in checkpoints.steps(10_000):
            ...

    `state` names modules, optimizers, data loaders, and anything with `state_dict` and
    `load_state_dict`. The random generators of Python, NumPy and PyTorch are always tracked.

    `folder` is by default `checkpoints` in the run directory, or else in the working directory. A
    checkpoint is written there every `every_steps` steps, and when the last is `every_seconds` old;
    for both, 0 is never. The last `keep` stay.

    Every rank must call the same methods in the same order. Between `restore` and `close`, SIGTERM,
    SIGINT and SIGHUP mean "save and stop", and SIGUSR1 "save and go on".
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        folder: str | os.PathLike[str] | None = None,
        every_steps: int | None = 0,
        every_seconds: float | None = 60,
        keep: int = 2,
    ) -> None:
        self._every_steps, self._every_seconds = every_steps or 0, every_seconds or 0
        for name, value, least in [
            ("every_steps", self._every_steps, 0),
            ("every_seconds", self._every_seconds, 0),
            ("keep", keep, 1),
        ]:
            is_whole = name == "every_seconds" or isinstance(value, int)
            if not isinstance(value, (int, float)) or not is_whole or not value >= least:
                kind = "a number" if name == "every_seconds" else "a whole number"
                raise ValueError(f"{name} must be {kind} of at least {least}, not {value!r}")
        run = os.environ.get("DTRAIN_RUN_DIR")
        self.folder = os.path.abspath(folder or os.path.join(run or ".", "checkpoints"))
        self._log_folder = run or (self.folder if folder else os.getcwd())
        self._keep = keep
        self._state = TrackedState(state)
        self._session: _native.Object | None = None
        self._is_closed = False
        self._stop_signal = 0
        self._check_in_seconds = 0.0
        self._counting_seconds = 0.0
        self._has_checked_in = False
        self._step = 0
        self._ended_step = 0

    @property
    def step(self) -> int:
        """The step that was restored, or the latest since."""
        return self._step

    @property
    def exit_status(self) -> int:
        """128 plus the signal once the ranks have agreed to stop, and 0 until then."""
        return self._stop_signal and 128 + self._stop_signal

    def steps(self, count: int) -> Iterator[int]:
        """Restores at once, and then gives the steps that remain of 1 to `count`.

        After the last one it saves and closes. On a stop it saves, and raises SystemExit.
        """
        if self._session is None:
            self._load()
        self._begin_steps()
        return self._count_to(count)

    def _count_to(self, count: int) -> Iterator[int]:
        for step in range(self._step + 1, count + 1):
            self._step = step
            try:
                yield step
            except GeneratorExit:
                self._pause()
                raise
            if not self.after_step(step):
                self._exit()
        self.save()
        self.close()

    def restore(self) -> int:
        """Loads the latest good state, from any number of ranks. Returns its step, or 0 for none.

        Raises CheckpointError on every rank if that state does not fit. No file has then changed.
        """
        self._load()
        self._begin_steps()
        return self._step

    def _open(self) -> None:
        self._ranks = Ranks()
        self._session = _native.Object.make(
            "session",
            rank=self._ranks.rank,
            size=self._ranks.size,
            folder=_native.encode_path(self.folder),
            keep=self._keep,
            every_seconds=self._every_seconds,
        )
        self._snapshots = Snapshots(self._session, self._ranks, self._state)
        self._is_closed = False
        _open_ones.append(self)

    @property
    def _open_session(self) -> _native.Object:
        if self._session is None:
            raise RuntimeError("the Checkpointer is closed; call restore() to use it again")
        return self._session

    def _callbacks(self) -> _native.Callbacks:
        ranks = self._ranks
        return _native.Callbacks(
            all_gather=lambda hex: [one.hex() for one in ranks.all_gather(bytes.fromhex(hex))],
            broadcast=lambda hex: ranks.broadcast(bytes.fromhex(hex)).hex(),
            load=lambda reader: self._state.read(
                Saved(_native.Object(reader)), ranks.rank, ranks.size
            ),
        )

    def _load(self) -> None:
        self.close()
        try:
            self._open()
            restored = self._open_session.call("restore", self._callbacks())
        except BaseException:
            self.close()
            raise
        self._step = self._ended_step = restored["step"]
        self._snapshots.saved_step = self._step if restored["is_saved"] else 0
        self._state.begin()
        _metrics.current.resume(self._log_folder, self._step)
        _metrics.current.step = self._step
        if self._step and self._ranks.rank == 0:
            print(f"resuming after step {self._step}", flush=True)

    def _begin_steps(self) -> None:
        self._open_session.call("begin_steps", step=self._step)
        _metrics.current.step, _metrics.current.is_gathered = self._step + 1, True

    def _pause(self) -> None:
        """The program has left its loop, so nothing would act on a signal or write the log."""
        if self._session is not None:
            self._session.call("release_signals")
            _metrics.current.is_gathered = False

    def after_step(self, step: int) -> bool:
        """Call this after every step, counting from 1, once all that is tracked has been updated.

        It returns False, on every rank and with the state saved, when the job is to stop. A loop
        that goes on regardless gets SystemExit at its next step.
        """
        began = time.perf_counter()
        if self._session is None:
            raise RuntimeError("call restore() before after_step()")
        if step <= self._ended_step:
            raise ValueError(
                f"step {step} cannot follow step {self._ended_step}; count from restore() + 1"
            )
        every, was_stopped = self._every_steps, self._stop_signal != 0
        must_save = was_stopped or (every > 0 and step // every > self._ended_step // every)
        is_due = self._end_step(step)
        self._counting_seconds += time.perf_counter() - began
        if is_due or must_save:
            self._guarded(self._check_in, must_save)
        if was_stopped:
            self._exit()
        return not self._stop_signal

    def _end_step(self, step: int) -> bool:
        """Returns whether the ranks are due to check in."""
        xla.end_step()
        self._step = self._ended_step = step
        _metrics.current.step = step + 1
        return bool(_native.library.dtrain_end_step(self._open_session.handle, step))

    def _check_in(self, must_save: bool) -> None:
        session = self._open_session
        self._snapshots.finish()
        began = time.perf_counter()
        lines = _metrics.read(_metrics.current.take_earlier())
        own = json.dumps([*session.call("vote"), self._check_in_seconds, lines]).encode()
        votes, signals, seconds, all_lines = zip(*map(json.loads, self._ranks.all_gather(own)))
        if self._ranks.rank == 0:
            _metrics.current.write(list(all_lines))
        # The rank that came last did not wait, so its time is what a check-in really costs.
        stops, saves, takes_snapshot = session.call(
            "decide",
            step=self._step,
            sums=[*map(sum, zip(*votes))],
            seconds=min(seconds),
            counting=self._counting_seconds,
        )
        self._counting_seconds = 0.0
        copying_began = time.perf_counter()
        if stops:
            self._save()
            self._note_stop(signals)
        elif saves or must_save or takes_snapshot:
            self._snapshots.take(self._step, saves or must_save)
        elif not self._has_checked_in:
            self._snapshots.try_out()
        self._has_checked_in = True
        # A snapshot counts its own time.
        began += time.perf_counter() - copying_began
        session.call("begin_steps", step=self._step)
        self._check_in_seconds = time.perf_counter() - began

    def _note_stop(self, signals: tuple[int, ...]) -> None:
        # The launcher's order to stop can be seen a moment before its signal.
        number = (
            next(filter(None, signals), 0) or self._open_session.call("vote")[1] or signal.SIGTERM
        )
        if not self._stop_signal and self._ranks.rank == 0:
            name = signal.Signals(number).name
            print(f"stopping after step {self._step} on {name}", flush=True)
        self._stop_signal = int(number)

    def _guarded(self, action: Any, *arguments: object) -> None:
        try:
            action(*arguments)
        except NonFiniteError:
            self.close()
            raise

    def save(self) -> None:
        """Saves the state as that of the latest step, and waits until it is on the disk.

        Within `steps`, call it at the end of the loop's body. A save that fails is a warning.
        """
        if self._session is not None:
            self._guarded(self._save)
        elif not self._is_closed or self._snapshots.saved_step < self._step:
            raise RuntimeError("call save() after restore() or steps(), and before close()")

    def _save(self) -> None:
        # A copy from a GPU can come to nothing, and the second try does not overlap.
        for _ in range(2):
            self._snapshots.finish()
            if self._step > self._snapshots.saved_step:
                self._snapshots.take(self._step, is_for_disk=True)
        self._snapshots.finish()
        # Lines that were logged since the snapshot still need all ranks' values.
        lines = json.dumps(_metrics.read(_metrics.current.take_all())).encode()
        self._open_session.call("wait_for_disk")
        gathered = self._ranks.all_gather(lines)
        if self._ranks.rank == 0:
            _metrics.current.write([json.loads(one) for one in gathered])

    def _exit(self) -> None:
        self.close()
        raise SystemExit(self.exit_status)

    def close(self) -> None:
        """Waits for the saves that are under way, and gives the signals back. It saves nothing."""
        self._close(is_done=True)

    def _close(self, is_done: bool) -> None:
        session, self._session = self._session, None
        if session is None:
            return
        _open_ones.remove(self)
        self._is_closed = True
        self._snapshots.close()
        _metrics.current.step, _metrics.current.is_gathered = self._step, False
        _metrics.current.flush()
        if is_done:
            self._ranks.close()
        else:
            session.call("leave_to_agent")
        session.close()


_open_ones: list[Checkpointer] = []


@atexit.register
def _close_at_exit() -> None:
    # The program may be failing, and a restart will then want its snapshots.
    for checkpointer in [*_open_ones]:
        checkpointer._close(is_done=False)


def _forget_in_child() -> None:
    """A forked child must not ignore SIGTERM, hide its parent's death, or close its session."""
    while _open_ones:
        checkpointer = _open_ones.pop()
        checkpointer._open_session.call("release_signals")
        checkpointer._ranks.close_sockets()


os.register_at_fork(after_in_child=_forget_in_child)
