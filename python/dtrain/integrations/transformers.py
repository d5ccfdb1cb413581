"""Exact recovery for Transformers' Trainer."""

from __future__ import annotations

import collections
import functools
import json
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import transformers
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._identity import length_of
from dtrain.capture.modules import ModulePart
from dtrain.capture.part import FrameworkPart
from dtrain.capture.settings import Settings, note_settings, unwrapped
from dtrain.data import loaders
from dtrain.integrations import _loop

if TYPE_CHECKING:
    from typing_extensions import Unpack

OLDEST, OLDEST_TRL = "5.25", "1.20"
# The other fields of a TrainerState follow from the arguments, which may have changed.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)


def attach(
    trainer: Any, state: Mapping[str, Any] | None = None, **options: Unpack[_loop.Options]
) -> None:
    """Makes `trainer.train()` go on from the last snapshot, and sends its metrics to `dtrain.log`.

    `state` is more to track. It and the options are as for `dtrain.Checkpointer`.
    """
    attachment = _loop.Attachment(options)
    _loop.require("Transformers", transformers.__version__, OLDEST)
    if _is_of_trl(trainer):
        _loop.require("TRL", sys.modules["trl"].__version__, OLDEST_TRL)
    # The other callbacks are to find the restored step when the training begins.
    trainer.callback_handler.callbacks.insert(0, _Callback(trainer, dict(state or {}), attachment))


class _Progress:
    """Where the Trainer is, and what it and its callbacks have added up so far."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.stopped_with: int | None = None  # The `max_steps` of a training that has ended.
        self._first_step = trainer.state.global_step
        self.is_under_way = False
        self._history: tuple[int, bytes] = (0, b"")
        # The epoch under way or next, and the step at which it began. Format 1 has neither.
        self.epoch: int | None = None
        self.epoch_began = 0
        self.skipped = 0  # The batches that the Trainer's own resume has left out of this epoch.

    def _callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [one for one in callbacks if isinstance(one, ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        # The history only grows, so only its new lines are encoded.
        count, text = self._history
        fresh = trainer.state.log_history[count:]
        lines = "".join(json.dumps(line, default=float) + "\n" for line in fresh)
        self._history = count + len(fresh), text + lines.encode()
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "log_history": self._history[1],
            "callbacks": {
                type(one).__name__: one.state()["attributes"] for one in self._callbacks()
            },
            "first_step": self._first_step,
            "loss_until_log": _private.loss_until_log(trainer),
            "loss_since_log": _private.loss_since_log(trainer),
            "last_logged_step": _private.last_logged_step(trainer),
            "flos_since_log": trainer.current_flos,
            "stopped_with": self.stopped_with,
            "epoch": [self.epoch, self.epoch_began, self.skipped],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        vars(trainer.state).update(state["state"])
        trainer.state.log_history = [json.loads(line) for line in state["log_history"].splitlines()]
        self._history = len(trainer.state.log_history), state["log_history"]
        for callback in self._callbacks():
            vars(callback).update(state["callbacks"].get(type(callback).__name__, {}))
        self._first_step = state["first_step"]
        _private.loss_until_log.set(trainer, state["loss_until_log"])
        _private.loss_since_log(trainer).copy_(state["loss_since_log"])
        _private.last_logged_step.set(trainer, state["last_logged_step"])
        trainer.current_flos = state["flos_since_log"]
        _private.initial_step.set(trainer, trainer.state.global_step)
        _private.initial_tokens.set(trainer, trainer.state.num_input_tokens_seen)
        if not self.is_under_way:
            self.stopped_with = state["stopped_with"]
            self.epoch, self.epoch_began, self.skipped = state.get("epoch", [None, 0, 0])

    def rescale_loss(self) -> None:
        """The Trainer divides the sum by this attempt's steps, but ours is of all attempts."""
        trainer = self._trainer
        if _private.initial_step(trainer) != self._first_step:
            step, unlogged = trainer.state.global_step, _private.loss_since_log(trainer).item()
            mean = (_private.loss_until_log(trainer) + unlogged) / (step - self._first_step)
            divisor = max(step - _private.initial_step(trainer), 0.001)
            _private.loss_until_log.set(trainer, mean * divisor - unlogged)


def _is_of_trl(trainer: Any) -> bool:
    return any(one.__module__.startswith("trl.") for one in type(trainer).__mro__)


class _Subclass:
    """What a trainer of TRL keeps beside the model."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._names = _private.TRL_STATE if _is_of_trl(trainer) else ()

    def state_dict(self) -> dict[str, Any]:
        fields = vars(self._trainer)
        return {name: _as_plain(fields[name]) for name in self._names if name in fields}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self._trainer).update(state)


def _as_plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_as_plain(one) for one in value]
    return dict(value) if isinstance(value, collections.UserDict) else value


def _changing_reference(trainer: Any) -> Any:
    is_synced = getattr(trainer.args, "sync_ref_model", False)
    return getattr(trainer, "ref_model", None) if is_synced else None


class _Callback(TrainerCallback):
    def __init__(self, trainer: Any, state: dict[str, Any], attachment: _loop.Attachment) -> None:
        self._trainer, self._state, self._attachment = trainer, state, attachment
        self._settings: list[Settings] | None = None
        self._loop: _loop.Loop | None = None
        self._is_in_epoch = False
        self._is_as_planned = True  # Every epoch so far has had as many steps as the next will.
        # No callback can say at which epoch and batch the loop is to begin, so these do.
        self._own_run_epoch = _private.run_epoch(trainer)
        self._own_resumed_dataloader = trainer.get_resumed_dataloader
        self._own_load_rng_state = _private.load_rng_state(trainer)
        _private.run_epoch.set(trainer, self._run_epoch)
        trainer.get_resumed_dataloader = self._get_resumed_dataloader
        _private.load_rng_state.set(trainer, self._load_rng_state)
        self._own_load_optimizer = _private.load_optimizer(trainer)
        _private.load_optimizer.set(trainer, self._load_optimizer)
        self._own_batch_samples = trainer.get_batch_samples
        trainer.get_batch_samples = self._get_batch_samples
        self._own_eval_dataloader = trainer.get_eval_dataloader
        trainer.get_eval_dataloader = self._get_eval_dataloader

    def on_train_begin(self, args: Any, state: Any, _control: Any, **parts: Any) -> None:
        trainer, loader = self._trainer, parts["train_dataloader"]
        if state.is_hyper_param_search:
            raise CheckpointError("each trial of a search would resume the last; leave dtrain out")
        if not loaders.can_follow(loader):
            raise CheckpointError(
                f"dtrain cannot keep the place in a {type(loader).__name__}; let "
                "get_train_dataloader give a DataLoader"
            )
        self._progress, self._data = _Progress(trainer), loaders.LoaderPart("data")
        self._data.owner, self._limit = loader, state.max_steps
        own_step = state.global_step
        tracked = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": self._data,
            "trainer": FrameworkPart("trainer", self._progress),
            "dtrain/subclass": FrameworkPart("subclass", _Subclass(trainer), is_optional=True),
        }
        if (reference := _changing_reference(trainer)) is not None:
            tracked["reference"] = part = ModulePart("reference", reference)
            part.is_optional = True
        settings, self._settings = self._settings, None
        self._loop = self._attachment.restore(
            {**tracked, **self._state}, own_step, "resume_from_checkpoint", settings
        )
        self._progress.is_under_way = True
        self._evaluates_on_start = args.eval_on_start
        args.eval_on_start = args.eval_on_start and not self._loop.restored_step

    def _get_eval_dataloader(self, *given: Any, **more: Any) -> Any:
        loader = self._own_eval_dataloader(*given, **more)
        if self._loop is not None and self._trainer.args.dataloader_persistent_workers:
            self._loop.state.untracked.meet_evaluation(loader)
        return loader

    def _load_optimizer(self, checkpoint: str | None) -> None:
        """The settings are to be those that the arguments gave, and not the checkpoint's."""
        if checkpoint:
            built = {"optimizer": self._trainer.optimizer, "scheduler": self._trainer.lr_scheduler}
            self._settings = note_settings({**built, **self._state})
        self._own_load_optimizer(checkpoint)

    def _run_epoch(self, **arguments: Any) -> None:
        trainer, loop, progress = self._trainer, self._loop, self._progress
        assert loop is not None
        trainer.args.eval_on_start = self._evaluates_on_start
        try:
            self._run_next_epoch(arguments)
            # On another number of ranks there may be more epochs than the Trainer has counted.
            while arguments["epoch"] + 1 >= trainer.state.num_train_epochs and not self._is_over():
                handler, given = trainer.callback_handler, (trainer.args, trainer.state)
                trainer.control = handler.on_epoch_begin(*given, trainer.control)
                self._run_next_epoch(arguments)
        except BaseException:
            loop.abandon()
            raise
        if self._is_over():
            # This is before the best model may be loaded over the last.
            trainer.control.should_training_stop = True
            progress.stopped_with = self._limit
            loop.finish(trainer.state.global_step)
            progress.rescale_loss()

    def _is_over(self) -> bool:
        trainer, state = self._trainer, self._trainer.state
        has_all_epochs = (self._progress.epoch or 0) >= state.num_train_epochs
        is_counted_out = has_all_epochs and (trainer.args.max_steps <= 0 or self._is_as_planned)
        return bool(trainer.control.should_training_stop or is_counted_out)

    def _run_next_epoch(self, arguments: dict[str, Any]) -> None:
        trainer, progress, state = self._trainer, self._progress, self._trainer.state
        assert self._loop is not None
        if self._loop.restored_step and not self._loop.has_begun:
            arguments = {**arguments, **self._find_place(arguments)}
        else:
            if progress.epoch is None:
                self._is_as_planned = True
                done = arguments["steps_trained_in_current_epoch"]
                progress.epoch, progress.skipped = arguments["epoch"], done
            else:
                arguments = {**arguments, "epoch": progress.epoch, "resume_from_checkpoint": None}
            done = progress.skipped // trainer.args.gradient_accumulation_steps
            progress.epoch_began = state.global_step - done
            self._follow(arguments["train_dataloader"])
        if progress.stopped_with == self._limit or state.global_step >= state.max_steps:
            trainer.control.should_training_stop = True
            return
        progress.stopped_with, self._is_in_epoch = None, True
        try:
            self._own_run_epoch(**arguments)
        finally:
            self._is_in_epoch = False
        is_whole = (
            state.global_step - progress.epoch_began >= arguments["num_update_steps_per_epoch"]
        )
        is_sized = self._data.follower and length_of(self._data.owner) is not None
        if (is_whole and is_sized) or not trainer.control.should_training_stop:
            progress.epoch, progress.epoch_began = arguments["epoch"] + 1, state.global_step
            progress.skipped = 0
            self._data.close_pass()

    def _follow(self, loader: Any) -> None:
        if self._progress.skipped:
            loader = self._own_resumed_dataloader(loader, self._progress.skipped)
        self._data.follow(loader)
        assert self._data.follower is not None
        self._data.follower.set_reads_ahead(0)

    def _find_place(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The Trainer would work it out from the step, as if every epoch had been like this one."""
        trainer, progress, state = self._trainer, self._progress, self._trainer.state
        each, accumulated = (
            arguments["num_update_steps_per_epoch"],
            trainer.args.gradient_accumulation_steps,
        )
        if progress.epoch is None:
            progress.epoch, done = divmod(state.global_step, each)
            progress.epoch_began = state.global_step - done
        self._follow(arguments["train_dataloader"])
        done, batches = state.global_step - progress.epoch_began, arguments["steps_in_epoch"]
        self._data.goes_on = done > 0 or bool(progress.skipped)
        position, steps = self._data.position(), each
        is_sized = length_of(arguments["train_dataloader"]) == batches
        if is_sized and position and position[1] is not None and (done or position[0] == 0):
            self._data.goes_on, left = True, position[1] - position[0]
            done = max(each - math.ceil(left / accumulated), 0)
            steps, batches = done + math.ceil(left / accumulated), done * accumulated + left
            progress.epoch_began = state.global_step - done
        elif position is not None and position[0] == 0:
            done, progress.epoch_began = 0, state.global_step
        lead = progress.epoch_began + steps - (progress.epoch + 1) * each if is_sized else 0
        self._is_as_planned = lead == 0
        if trainer.args.max_steps <= 0:
            state.max_steps += lead
        return {
            "epoch": progress.epoch,
            "epochs_trained": progress.epoch,
            "steps_in_epoch": batches,
            "num_update_steps_per_epoch": steps,
            "steps_trained_in_current_epoch": done * accumulated,
            "resume_from_checkpoint": "",
        }

    def _get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        if self._is_in_epoch:
            return self._data.owner
        return self._own_resumed_dataloader(loader, batches)

    def _get_batch_samples(self, *given: Any, **more: Any) -> Any:
        if self._is_in_epoch and self._loop is not None:
            is_first = not self._loop.has_begun
            self._loop.before_step(self._trainer.state.global_step)
            if is_first and self._trainer.state.max_steps != self._limit:
                self._stretch_schedule()
        return self._own_batch_samples(*given, **more)

    def _stretch_schedule(self) -> None:
        """The Trainer has built it for epochs that all have this one's number of steps."""
        assert self._loop is not None
        scheduler, steps = unwrapped(self._trainer.lr_scheduler), self._trainer.state.max_steps
        functions = getattr(scheduler, "lr_lambdas", [])
        for function in functions:
            if (
                isinstance(function, functools.partial)
                and "num_training_steps" in function.keywords
            ):
                function.keywords["num_training_steps"] = steps
        for group, function in zip(scheduler.optimizer.param_groups, functions):
            group["lr"] = group["initial_lr"] * function(scheduler.last_epoch)
        self._loop.say(
            f"the epochs end after step {steps}, and so does the Trainer's schedule; its rate goes "
            f"on at {float(scheduler.optimizer.param_groups[0]['lr']):.6g}"
        )

    def _load_rng_state(self, checkpoint: str) -> None:
        if checkpoint:
            self._own_load_rng_state(checkpoint)

    def on_train_end(self, args: Any, state: Any, _control: Any, **_: Any) -> None:
        if self._loop is not None and args.load_best_model_at_end and state.best_model_checkpoint:
            self._loop.save_result()

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
        splits: dict[str, dict[str, Any]] = {}
        for name, value in logs.items():
            prefix, rest = name.partition("_")[::2]
            split, name_there = (prefix, rest) if prefix in ("eval", "test") else ("train", name)
            splits.setdefault(split, {})[name_there] = value
        for split, values in splits.items():
            if values.keys() != {"epoch"}:
                _loop.log(values, split, state.global_step)
