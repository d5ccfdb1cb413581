"""The course of a verification. Rank 0 decides after each update, and the others wait for that.

They talk through files in the folder that the launcher has made, which reads `verdict.json` there.
The Python package calls the last three functions.
"""

from __future__ import annotations

import functools
import hashlib
import io
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from _dtrain import rank
from _dtrain.verify import judge
from _dtrain.verify.record import Recorder

_STEPS, _, _FOLDER = rank.launch_variables["DTRAIN_VERIFY"].partition(":")
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".pkl", ".npz", ".safetensors", ".metadata", ".tar")
_MOST_STEPS_WITHOUT_SAVE = 1000
_SECONDS_TO_WAIT = 60


def _wait_until(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_WAIT
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _write(name: str, value: object) -> None:
    Path(_FOLDER, f"{name}.new").write_text(json.dumps(value))
    os.replace(Path(_FOLDER, f"{name}.new"), Path(_FOLDER, name))


def _read(name: str, default: Any) -> Any:
    path = Path(_FOLDER, name)
    return json.loads(path.read_text()) if path.exists() else default


def _say(status: int, message: str) -> None:
    _write("verdict.json", {"status": status, "message": message})


def _end() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


class _Course:
    """A standby has this before its turn, so the rank and the attempt are read when needed."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.updates = 0
        self.saves: list[int] = []
        self.uses_package = False
        self._record: dict[str, Any] | None = None
        self._updating: Any = None
        self._keeps_step = True

    @property
    def attempt(self) -> int:
        return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))

    @property
    def steps(self) -> int:
        return self.updates // self.recorder.optimizer_count

    def note_save(self) -> None:
        if self.updates and self.updates not in self.saves:
            self.saves.append(self.updates)
            self.recorder.look_at_generators()

    def before_update(self, optimizer: Any) -> None:
        # One optimizer may step another.
        if self._updating is None:
            self._updating, self._record = optimizer, self.recorder.take(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if optimizer is not self._updating or self._record is None:
            return
        self._updating = None
        self.recorder.finish(self._record, optimizer)
        self.updates += 1
        own = int(os.environ.get("RANK", "0"))
        with Path(_FOLDER, f"{self.attempt}-{own}.jsonl").open("a") as file:
            file.write(json.dumps(self._record) + "\n")
        if own == 0:
            self._lead()
        elif self._keeps_step:
            self._follow()

    def _follow(self) -> None:
        """A rank that went on could save a step that rank 0 does not."""
        turn = f"turn-{self.attempt}"
        self._keeps_step = _wait_until(lambda: _read(turn, 0) >= self.updates or _read("over", 0))
        if _read("over", False):
            _end()

    def _records(self, attempt: int) -> list[list[dict[str, Any]]]:
        ranks = range(int(os.environ.get("WORLD_SIZE", "1")))
        files = (Path(_FOLDER, f"{attempt}-{one}.jsonl") for one in ranks)
        texts = (one.read_text() if one.exists() else "" for one in files)
        return [[json.loads(line) for line in text.split("\n")[:-1]] for text in texts]

    def _await_the_others(self) -> None:
        _wait_until(lambda: min(map(len, self._records(self.attempt))) >= self.updates)

    def _lead(self) -> None:
        kills, to_repeat = _read("kills", [0, 0])
        if kills != self.attempt:
            self._conclude(judge.CANNOT_TELL, "cannot tell: the program has failed by itself")
        if kills == 0:
            self._consider_kill()
        elif self.updates >= to_repeat:
            self._await_the_others()
            control = self._records(2) if kills == 2 else None
            count = self.recorder.optimizer_count
            verdict = judge.judge(self._records(0), self._records(1), control, count)
            if verdict.needs_control:
                self._kill(to_repeat, verdict.message)
            self._conclude(verdict.status, verdict.message)
        _write(f"turn-{self.attempt}", self.updates)

    def _consider_kill(self) -> None:
        count, wanted = self.recorder.optimizer_count, int(_STEPS)
        since = self.updates - (self.saves[-1] if self.saves else 0)
        is_enough = since >= judge.FEWEST_STEPS * count
        # The program may end at the step that was asked for, too soon after its next save.
        period = self.saves[-1] - [0, *self.saves][-2] if self.saves else 0
        is_last_chance = since == period and self.steps + judge.FEWEST_STEPS > wanted
        is_due = self.steps >= wanted or (is_last_chance and not self.uses_package)
        resumed = "cannot tell: the job did not come back and repeat its steps after the kill"
        if self.saves and is_enough and is_due:
            self._kill(since, resumed)
        if not self.saves and self.steps >= max(2 * wanted, _MOST_STEPS_WITHOUT_SAVE):
            self._kill(2 * judge.FEWEST_STEPS * count, resumed)
        longest = max((b - a for a, b in zip(self.saves, self.saves[1:])), default=0)
        is_too_often = len(self.saves) > 3 and max(longest, since) < judge.FEWEST_STEPS * count
        if self.steps >= 3 * wanted and is_too_often:
            self._conclude(judge.CANNOT_TELL, judge.too_few(period // count))
        why = f"it did not get {judge.FEWEST_STEPS} steps past a save, and to step {wanted}"
        _say(
            judge.CANNOT_TELL,
            f"cannot tell: the program ended after step {self.steps}, before verify could kill it\n"
            f"  {why.capitalize() if self.saves else 'It saved nothing that verify could see'}. "
            "Let it save sooner or train for longer, or lower --steps.",
        )

    def _kill(self, to_repeat: int, meanwhile: str) -> None:
        self._await_the_others()
        _say(judge.CANNOT_TELL, meanwhile)
        _write("kills", [self.attempt + 1, to_repeat])
        again = ", to see whether two resumes agree" if self.attempt else ""
        sys.stdout.flush()
        print(f"dtrain: verify kills rank 0 now{again}", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    def _conclude(self, status: int, message: str) -> None:
        self._await_the_others()
        _say(status, message)
        _write("over", True)
        _end()


_course = functools.cache(_Course)


def _note_own_save() -> None:
    if not _course().uses_package:
        _course().note_save()


def _watch_files(event: str, arguments: tuple[Any, ...]) -> None:
    writes = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and str(arguments[event == "os.rename"]).endswith(_CHECKPOINTS):
        _note_own_save()


def install(torch: Any) -> None:
    course, save, hooks = _course(), torch.save, sys.modules["torch.optim.optimizer"]

    @functools.wraps(save)
    def watched_save(*given: Any, **named: Any) -> None:
        save(*given, **named)
        # Pickling a tensor calls this too.
        if not isinstance(named["f"] if "f" in named else given[1], io.BytesIO):
            _note_own_save()

    def hook(action: Callable[[Any], None]) -> Callable[..., None]:
        def call(optimizer: Any, *_: object) -> None:
            if torch.compiler.is_compiling():
                torch.compiler.disable(action)(optimizer)
            else:
                action(optimizer)

        return call

    torch.save = watched_save
    sys.addaudithook(_watch_files)
    hooks.register_optimizer_step_pre_hook(hook(course.before_update))
    hooks.register_optimizer_step_post_hook(hook(course.after_update))


def stand_in_for(folder: str) -> str:
    name = hashlib.blake2b(os.fsencode(folder), digest_size=8).hexdigest()
    return folder if folder.startswith(_FOLDER) else os.path.join(_FOLDER, "folders", name)


def wants_save() -> bool:
    course = _course()
    if not course.uses_package:
        course.uses_package, course.saves = True, []
    is_time = course.steps >= max(min(int(_STEPS) // 2, int(_STEPS) - judge.FEWEST_STEPS), 1)
    return course.attempt == 0 and not course.saves and is_time


def note_save() -> None:
    _course().note_save()
