"""One training's session in the library, for the Checkpointer and for the frameworks' loops."""

from __future__ import annotations

import atexit
import dataclasses
import enum
import functools
import importlib
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from dtrain import _frames, _identity, _metrics, _native, _ranks
from dtrain._errors import CheckpointError, NonFiniteError, tell
from dtrain._exchange import Exchange
from dtrain._state import TrackedState
from dtrain.capture import xla


class Place(enum.IntEnum):
    """As in runtime/session/check_in.h."""

    GOOD = 0
    END_OF_PASS = 1
    BAD = 2


@dataclasses.dataclass
class Options:
    """As for `dtrain.Checkpointer`. A bad one is refused at the line that has it."""

    folder: str | os.PathLike[str] | None = None
    every_steps: int | None = 0
    every_seconds: float | None = 60
    keep: int = 2
    snapshots: bool = True
    keep_every: int | None = 0

    def __post_init__(self) -> None:
        self.every_steps, self.every_seconds = self.every_steps or 0, self.every_seconds or 0
        self.keep_every = self.keep_every or 0
        for name, least in [
            ("every_steps", 0),
            ("keep_every", 0),
            ("every_seconds", 0),
            ("keep", 1),
        ]:
            value = getattr(self, name)
            is_whole = name == "every_seconds" or isinstance(value, int)
            if not isinstance(value, (int, float)) or not is_whole or not value >= least:
                kind = "a number" if name == "every_seconds" else "a whole number"
                raise ValueError(f"{name} must be {kind} of at least {least}, not {value!r}")
        self.likely_folder = _native.place_of_folder(self.folder or "")
        if self.folder and (verify := _verification()):
            self.folder = self.likely_folder = verify.stand_in_for(self.likely_folder)
        if self.folder and (replay := _replay()):
            self.folder = self.likely_folder = replay.stand_in_for(self.likely_folder)


def _replay() -> Any:
    return "DTRAIN_REPLAY" in os.environ and importlib.import_module("dtrain.replay.course")


def _verification() -> Any:
    """Under `dtrain verify` the probe chooses the one save, and the folders are its own."""
    return sys.modules.get("_dtrain.verify.course")


def _identify(state: TrackedState, site: _identity.Site, size: int) -> dict[str, Any]:
    return {**_identity.describe(site, *state.describe()), "world_size": size}


class Training:
    """runtime/session/session.h says what each call to the session does."""

    def __init__(self, state: TrackedState, options: Options, site: _identity.Site) -> None:
        self.state, self._options, self._site = state, options, site
        self.folder = options.likely_folder
        self.step = 0  # The last that has ended.
        self.stop_signal = 0
        self.has_restored = self.is_open = self.is_stepping = False
        self._session: _native.Object | None = None
        self._metrics_folder = ""
        self._has_breaks = False
        self._counting_seconds = 0.0
        self._rank = 0
        self.checks_in_at_next_pass = False
        self._put_back: Callable[[], object] | None = None
        self._fingerprints: list[int] = []
        self._restored_step = 0
        self._needs_letting_go = self._has_tried_out = False
        self._verify = _verification()
        self._replay = _replay() and _replay().Replay(state, _frames.weakly(self.say))
        self._saves = not self._verify and not (self._replay and _replay().is_trial)
        _metrics.current.expect_training()

    def _connect(self) -> _native.Object:
        self._rank, size = place = _ranks.place_in_job()
        identify = functools.partial(_identify, self.state, self._site, size)
        self._exchange = Exchange(self.state, place, identify, _ranks.make_broadcast(*place))
        _trainings.add(self)
        return _native.Object.make(
            "session",
            _native.Callbacks(self._exchange),
            rank=self._rank,
            size=size,
            timeout=_ranks.timeout_seconds(),
            folder=_native.encode_path(self.folder if self._options.folder else ""),
            keep=self._options.keep,
            keep_every=self._options.keep_every if self._saves else 0,
            every_steps=self._options.every_steps if self._saves else 0,
            every_seconds=self._options.every_seconds if self._saves else 0,
            snapshots=bool(self._options.snapshots) and self._saves,
        )

    def call(self, name: str, **arguments: object) -> Any:
        assert self._session is not None
        try:
            return self._session.call(name, **arguments)
        except NonFiniteError as error:
            advice = "a restart (--max-restarts) or `dtrain replay RUN` looks for its origin"
            error.dtrain_incident = {"is_not_finite": True, "step": self.step}
            error.dtrain_incident["advice"] = "" if self._replay else advice
            try:
                if self._replay:
                    self._replay.explain()
            finally:
                self.close(is_finished=False)
            raise
        finally:
            self._exchange.capture = None

    def say(self, message: str) -> None:
        if self._rank == 0:
            tell(message)

    def restore(self) -> int:
        for other in [*_trainings] if self._options.folder else ():
            # A notebook may still hold the last call's, even one that an exception has ended.
            if other is not self and other.folder == self.folder:
                other.close(is_finished=False)
        self.state.prepare()
        self._session = self._session or self._connect()
        self.is_open = True
        try:
            if not self.has_restored:
                self.state.find_stages(lambda names: self.call("unite", names=names))
            restored = self.call("restore")
        except BaseException:
            self.close(is_finished=False)
            raise
        self.step, self._has_breaks, self.stop_signal = restored["step"], restored["has_breaks"], 0
        self._restored_step, self._needs_letting_go, self._put_back = self.step, True, None
        self.folder = _native.decode_path(restored["folder"])
        self._metrics_folder = _native.decode_path(restored["metrics"])
        usual = self._options.likely_folder
        if moved_out_of.get(usual, "") is not None:
            moved_out_of[usual] = None if self.folder == usual else self.folder
        self.state.begin()
        _metrics.current.resume(self._metrics_folder, self.step)
        if self.step and self._rank == 0 and not self.has_restored:
            print(f"resuming after step {self.step}", flush=True)
            for note in self.state.notes:
                tell(note)
        self.has_restored = True
        self.tell_of_loaders()
        return self.step

    def tell_of_loaders(self) -> None:
        for loader in self.state.loaders:
            while loader.notes:
                self.say(loader.notes.pop())

    @property
    def is_on_the_way(self) -> bool:
        """Whether the program has yet to come back to where the restored snapshot was taken."""
        return self._put_back is not None

    def set_bookmark(self, keeps_settings: bool = False) -> None:
        """The code that runs from here to `arrive` ran before the snapshot too."""
        self._put_back = self.state.bookmark(keeps_settings)
        self._fingerprints = self.state.fingerprints()
        self.state.gather_again()
        _metrics.current.hold()

    def arrive(self) -> bool:
        """A collective. Undoes what that code has done, and returns whether there was any."""
        put_back, self._put_back = self._put_back, None
        if put_back is None:
            return False
        if self.call("any", condition=self.state.fingerprints() != self._fingerprints):
            self._restore_tensors()
        put_back()
        _metrics.current.drop_held()
        return True

    def _restore_tensors(self) -> None:
        self.state.reads_only_tensors = True
        try:
            step = self.call("restore")["step"]
        finally:
            self.state.reads_only_tensors = False
        if step != self._restored_step:
            raise CheckpointError(f"step {self._restored_step} has gone since it was restored")
        self.call("begin_steps", step=self.step)

    def settle(self) -> None:
        """The steps begin, and there is nothing more to undo."""
        self._put_back = None
        if self._needs_letting_go:
            self._needs_letting_go = False
            for loader in self.state.loaders:
                loader.settle()
            self.state.let_go()

    def repeats_break(self, place: str) -> int | None:
        step: int | None = self.call("repeats_break", place=place) if self._has_breaks else None
        return step

    def begin_steps(self, step: int) -> None:
        self.call("begin_steps", step=step)
        self.step, self.stop_signal = step, 0
        self.is_open = self.is_stepping = True
        self.state.watch_updates()
        if self._replay:
            self._replay.begin(step)
        _metrics.current.begin_steps(self._metrics_folder, step + 1)

    def pause(self) -> None:
        """The program has left its loop, so nothing would act on a signal or write the log."""
        self.is_stepping = False
        if self._replay:
            self._replay.stop()
        self.state.updates.remove()
        self.call("release_signals")
        _metrics.current.step, _metrics.current.is_gathered = self.step, False

    def end_step(self, step: int) -> bool:
        """Returns whether the ranks are due to check in."""
        assert self._session is not None
        xla.end_step()
        if self._replay:
            self._replay.end_step(step)
        self.state.updates.end_step()
        for loader in self.state.loaders:
            loader.end_step()
        if not self._has_tried_out:
            self._has_tried_out = True
            for loader in self.state.loaders:
                loader.check_habits(is_fresh=self._restored_step == 0)
        self.step = step
        _metrics.current.step = step + 1
        return bool(_native.library.dtrain_end_step(self._session.handle, step))

    def after_step(self, step: int, must_save: bool = False, place: Place = Place.GOOD) -> bool:
        """Returns False, with the state saved, when the job is to stop."""
        began = time.perf_counter()
        has_updated = self.state.updates.is_made
        is_due = self.end_step(step)
        self._counting_seconds += time.perf_counter() - began
        self.checks_in_at_next_pass = False
        must_save = must_save or bool(self._verify and self._verify.wants_save())
        if not is_due and not must_save:
            return True
        if not self.state.is_whole or (not has_updated and self.state.updates.are_pending()):
            place = Place.BAD
        return self.check_in(must_save, place)

    def check_in(self, must_save: bool = False, place: Place = Place.GOOD) -> bool:
        return self._follow(self._vote(must_save, place, has_left=False))

    def meet(self, place: Place, must_save: bool = False) -> bool:
        """A check-in that waits for the ranks which have more data, and takes on their step."""
        must_save = must_save or bool(self._verify and self._verify.wants_save())
        while not (decision := self._vote(must_save, place, has_left=True))["all_have_left"]:
            pass
        self.step = decision["step"]
        _metrics.current.step = self.step + 1
        return self._follow(decision)

    def _vote(self, must_save: bool, place: Place, has_left: bool) -> Any:
        if must_save:
            self.call("owe_save")
        counting, self._counting_seconds = self._counting_seconds, 0.0
        return self.call("check_in", counting=counting, place=place, has_left=has_left)

    def _follow(self, decision: dict[str, Any]) -> bool:
        number, self.checks_in_at_next_pass = decision["signal"], decision["checks_in_at_next_pass"]
        if decision["is_saved"] and self._verify:
            self._verify.note_save()
        if number and not self.stop_signal and self._rank == 0:
            step = self.call("wait_for_disk") if decision["is_postponed"] else self.step
            print(f"stopping after step {step} on {signal.Signals(number).name}", flush=True)
        self.stop_signal = number
        return not number

    def note_own_save(self) -> None:
        if self._verify:
            self._verify.note_save()

    def exit(self) -> None:
        self.close()
        raise SystemExit(128 + self.stop_signal)

    def finish(self) -> None:
        self.call("finish")
        if self._replay:
            self._replay.finish()
        self._close("close", is_finished=True)

    def close(self, is_finished: bool = True) -> None:
        self._close("close", is_finished=is_finished)

    def leave(self) -> None:
        """The program may be failing, and a restart will then want its snapshots."""
        self._close("leave")

    def _close(self, how: str, **arguments: object) -> None:
        if self._session is None or not self.is_open:
            return
        self.is_open = False
        self._session.call(how, **arguments)
        self._exchange.close()
        if self.is_stepping:
            self.pause()
        _metrics.current.flush()

    def forget(self) -> None:
        """A forked child must not ignore SIGTERM, hide its parent's death, or close its session."""
        session, self._session, self.is_open = self._session, None, False
        if session is not None:
            session.call("forget")

    def end(self) -> None:
        self.leave()
        session, self._session = self._session, None
        if session is not None:
            session.close()

    __del__ = end


_trainings: weakref.WeakSet[Training] = weakref.WeakSet()
# For a default folder, where this process trains instead. It is None once a training has had it.
moved_out_of: dict[str, str | None] = {}


@atexit.register
def _end_all() -> None:
    for training in [*_trainings]:
        training.leave()


def _forget_all() -> None:
    for training in [*_trainings]:
        training.forget()


os.register_at_fork(after_in_child=_forget_all)
