"""Exact recovery for Transformers' Trainer."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture.settings import Settings, note_settings
from dtrain.data import loaders
from dtrain.integrations import _loop

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    if _private.run_epoch.get(trainer) is None:
        raise CheckpointError("dtrain needs a later Trainer; upgrade to Transformers 5.27 or newer")
    if trainer.is_deepspeed_enabled:
        raise CheckpointError("dtrain cannot save the state of DeepSpeed; use DDP or FSDP2")
    # The other callbacks are to find the restored step when the training begins.
    trainer.callback_handler.callbacks.insert(0, _Callback(trainer, dict(state or {}), attachment))


class _Progress:
    """Where the Trainer is, and what it and its callbacks have added up so far."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.stopped_with: int | None = None  # The `max_steps` of a training that has ended.
        self._first_step = trainer.state.global_step
        self._history: tuple[int, bytes] = (0, b"")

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
        self.stopped_with = state["stopped_with"]

    def rescale_loss(self) -> None:
        """The Trainer divides the sum by this attempt's steps, but ours is of all attempts."""
        trainer = self._trainer
        if _private.initial_step(trainer) != self._first_step:
            step, unlogged = trainer.state.global_step, _private.loss_since_log(trainer).item()
            mean = (_private.loss_until_log(trainer) + unlogged) / (step - self._first_step)
            divisor = max(step - _private.initial_step(trainer), 0.001)
            _private.loss_until_log.set(trainer, mean * divisor - unlogged)


class _Callback(TrainerCallback):
    def __init__(self, trainer: Any, state: dict[str, Any], attachment: _loop.Attachment) -> None:
        self._trainer, self._state, self._attachment = trainer, state, attachment
        self._settings: list[Settings] | None = None
        self._loop: _loop.Loop | None = None
        self._data: loaders.LoaderPart | None = None
        self._batches_in_hand = 0
        self._first_epoch: tuple[int, int] | None = None
        # No callback can say at which epoch and batch the loop is to begin, so these do.
        self._own_run_epoch = _private.run_epoch(trainer)
        self._own_resumed_dataloader = trainer.get_resumed_dataloader
        self._own_load_rng_state = _private.load_rng_state(trainer)
        _private.run_epoch.set(trainer, self._run_epoch)
        trainer.get_resumed_dataloader = self._get_resumed_dataloader
        _private.load_rng_state.set(trainer, self._load_rng_state)
        self._own_load_optimizer = _private.load_optimizer(trainer)
        _private.load_optimizer.set(trainer, self._load_optimizer)
        make_loader = trainer.get_eval_dataloader
        trainer.get_eval_dataloader = lambda *given, **more: _loop.steady(
            make_loader(*given, **more)
        )

    def on_train_begin(self, args: Any, state: Any, _control: Any, **parts: Any) -> None:
        trainer, loader = self._trainer, parts["train_dataloader"]
        if state.is_hyper_param_search:
            raise CheckpointError("each trial of a search would resume the last; leave dtrain out")
        self._progress, self._data, self._first_epoch = _Progress(trainer), None, None
        if loaders.can_follow(loader):
            self._data = loaders.LoaderPart(
                "data", loader, args.gradient_accumulation_steps, lambda: self._batches_in_hand
            )
        own_step = state.global_step
        tracked = {
            "model": trainer.model_wrapped,
            "optimizer": trainer.optimizer,
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "data": self._data,
            "trainer": self._progress,
        }
        settings, self._settings = self._settings, None
        self._loop = self._attachment.restore(
            {**tracked, **self._state}, own_step, "resume_from_checkpoint", settings
        )

    def _load_optimizer(self, checkpoint: str | None) -> None:
        """The settings are to be those that the arguments gave, and not the checkpoint's."""
        if checkpoint:
            built = {"optimizer": self._trainer.optimizer, "scheduler": self._trainer.lr_scheduler}
            self._settings = note_settings({**built, **self._state})
        self._own_load_optimizer(checkpoint)

    def _run_epoch(self, **arguments: Any) -> None:
        trainer, loop = self._trainer, self._loop
        state = trainer.state
        assert loop is not None
        if self._progress.stopped_with == state.max_steps or state.global_step >= state.max_steps:
            trainer.control.should_training_stop = True
        else:
            self._progress.stopped_with = None
            if loop.restored_step:
                arguments.update(self._place(arguments))
            try:
                self._own_run_epoch(**arguments)
            except BaseException:
                loop.abandon()
                raise
        if trainer.control.should_training_stop or arguments["epoch"] + 1 >= state.num_train_epochs:
            # This is before the best model may be loaded over the last.
            trainer.control.should_training_stop = True
            self._progress.stopped_with = state.max_steps
            loop.finish(state.global_step)
            self._progress.rescale_loss()

    def _place(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The Trainer counts its epochs from where it thinks that it began."""
        if self._first_epoch is None:
            steps = arguments["num_update_steps_per_epoch"]
            self._first_epoch = divmod(self._trainer.state.global_step, steps)
        epoch, steps_done = self._first_epoch
        return {
            "epoch": epoch + arguments["epoch"] - arguments["epochs_trained"],
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": steps_done
            * self._trainer.args.gradient_accumulation_steps,
            "resume_from_checkpoint": "",
        }

    def _get_resumed_dataloader(self, loader: Any, batches: int) -> Any:
        if self._data is not None and self._data.resumes_exactly:
            return loader
        if self._data is not None:
            self._data.forget_place()
        return self._own_resumed_dataloader(loader, batches)

    def _load_rng_state(self, checkpoint: str) -> None:
        if checkpoint:
            self._own_load_rng_state(checkpoint)

    def on_step_begin(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        assert self._loop is not None
        self._batches_in_hand = self._trainer.current_gradient_accumulation_steps
        self._loop.before_step(state.global_step)
        self._batches_in_hand = 0

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, Any], **_: Any) -> None:
        splits: dict[str, dict[str, Any]] = {}
        for name, value in logs.items():
            prefix, rest = name.partition("_")[::2]
            split, name_there = (prefix, rest) if prefix in ("eval", "test") else ("train", name)
            splits.setdefault(split, {})[name_there] = value
        for split, values in splits.items():
            if values.keys() != {"epoch"}:
                _loop.log(values, split, state.global_step)
