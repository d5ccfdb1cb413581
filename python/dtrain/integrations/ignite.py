"""Exact recovery for an ignite Engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from ignite.engine import Events

from dtrain._errors import warn
from dtrain.data import loaders
from dtrain.integrations import _loop

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attach(
    trainer: Any,
    state: Mapping[str, Any],
    *,
    evaluator: Any = None,
    **options: Unpack[_loop.Options],
) -> None:
    """Makes `trainer.run` go on from the last snapshot, and sends its metrics to `dtrain.log`.

    An Engine does not know its model, so `state` names what to track, as ignite's `to_save` does.
    The engine and its data loader are tracked without being named. The metrics of `evaluator` are
    logged too. The options are as for `dtrain.Checkpointer`.
    """
    handlers = _Handlers(
        trainer, {k: v for k, v in state.items() if v is not trainer}, _loop.Attachment(options)
    )
    trainer.add_event_handler(Events.STARTED, handlers.restore)
    trainer.add_event_handler(Events.GET_BATCH_STARTED, handlers.before_batch)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handlers.log_output)
    trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, handlers.finish)
    if evaluator is not None:
        evaluator.add_event_handler(
            Events.STARTED, lambda: _loop.steady(evaluator.state.dataloader)
        )
    for engine, split in [(trainer, "train"), (evaluator, "test")]:
        if engine is not None:
            engine.add_event_handler(Events.EPOCH_COMPLETED, handlers.log_metrics, split)


class _Progress:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.is_in_epoch = False
        self.stopped_with: int | None = None  # The `max_epochs` of a run that has ended.

    def state_dict(self) -> dict[str, Any]:
        state = {**self._engine.state_dict(), "stopped_with": self.stopped_with}
        del state["max_epochs"]
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine, state = self._engine, dict(state)
        self.stopped_with = state.pop("stopped_with")
        epoch = engine.state.epoch
        engine.load_state_dict({**state, "max_epochs": engine.state.max_epochs})
        if self.is_in_epoch:
            engine.state.epoch = epoch


class _Handlers:
    def __init__(self, trainer: Any, state: dict[str, Any], attachment: _loop.Attachment) -> None:
        self._trainer, self._state, self._attachment = trainer, state, attachment
        self._loop: _loop.Loop | None = None
        # Gradients are not saved, so there is no snapshot while they are being accumulated.
        self._optimizers = [one for one in state.values() if isinstance(one, torch.optim.Optimizer)]
        self._has_updated = True
        self._hooks: list[Any] = []

    def _note_update(self, *_: object) -> None:
        self._has_updated = True

    def restore(self, engine: Any) -> None:
        loader, data = engine.state.dataloader, None
        state = {name: value for name, value in self._state.items() if value is not loader}
        if loaders.can_follow(loader):
            data = loaders.LoaderPart("data", loader, ends_passes=False)
        elif hasattr(loader, "state_dict"):
            data = loader
        else:
            warn(f"dtrain cannot know the place in a {type(loader).__name__}; use a DataLoader")
        self._progress, own_step = _Progress(engine), engine.state.iteration
        tracked = {**state, "data": data, "trainer": self._progress}
        self._loop = self._attachment.restore(tracked, own_step, "the engine's own state")
        self._has_updated = True
        self._hooks = [one.register_step_post_hook(self._note_update) for one in self._optimizers]
        if self._progress.stopped_with == engine.state.max_epochs:
            engine.terminate()

    def before_batch(self, engine: Any) -> None:
        assert self._loop is not None
        if self._has_updated or not self._optimizers:
            self._has_updated, self._progress.is_in_epoch = False, True
            self._loop.before_step(engine.state.iteration)
            self._progress.stopped_with = None

    def log_output(self, engine: Any) -> None:
        output = engine.state.output
        values = output if isinstance(output, Mapping) else {"loss": output}
        _loop.log(values, "train", engine.state.iteration)

    def log_metrics(self, engine: Any, split: str) -> None:
        _loop.log(engine.state.metrics, split, self._trainer.state.iteration)

    def finish(self, engine: Any) -> None:
        loop, self._loop = self._loop, None
        if loop is None:
            return
        for hook in self._hooks:
            hook.remove()
        self._progress.stopped_with = engine.state.max_epochs
        loop.finish(engine.state.iteration)
