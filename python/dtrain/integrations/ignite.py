"""Exact recovery for an ignite Engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ignite
from ignite.engine import Events
from ignite.handlers import EarlyStopping
from ignite.metrics import Metric

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture.part import FrameworkPart
from dtrain.capture.values import Fields
from dtrain.data import loaders
from dtrain.integrations import _loop

if TYPE_CHECKING:
    from typing_extensions import Unpack

OLDEST = "0.5"
_LISTS = (list, tuple, range)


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
    _loop.require("ignite", ignite.__version__, OLDEST)
    named = {name: value for name, value in state.items() if value is not trainer}
    handlers = _Handlers(trainer, evaluator, named, _loop.Attachment(options))
    trainer.add_event_handler(Events.STARTED, handlers.restore)
    trainer.add_event_handler(Events.GET_BATCH_STARTED, handlers.before_batch)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, handlers.log_output)
    trainer.add_event_handler(Events.TERMINATE | Events.COMPLETED, handlers.finish)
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


def _helpers_of(engine: Any, kinds: Any) -> list[Any]:
    """The objects of those classes that handle its events."""
    each = (one for handlers in _private.event_handlers(engine).values() for one, *_ in handlers)
    unwrapped = (getattr(one, "__wrapped__", one) for one in each)
    owners = (getattr(one, "__self__", one) for one in unwrapped)
    return list({id(one): one for one in owners if isinstance(one, kinds)}.values())


class _Handlers:
    def __init__(
        self, trainer: Any, evaluator: Any, state: dict[str, Any], attachment: _loop.Attachment
    ) -> None:
        self._trainer, self._evaluator = trainer, evaluator
        self._state, self._attachment = state, attachment
        self._loop: _loop.Loop | None = None

    def _helpers(self) -> dict[str, FrameworkPart]:
        """A metric's own state_dict is a collective, though only one rank may have the metric."""
        found = _helpers_of(self._trainer, (Metric, EarlyStopping))
        found += _helpers_of(self._evaluator, EarlyStopping) if self._evaluator else []
        names = (f"{type(one).__name__}_{at}" for at, one in enumerate(found))
        return {
            f"dtrain/{name}": FrameworkPart(name, Fields(one), is_optional=True)
            for name, one in zip(names, found)
        }

    def restore(self, engine: Any) -> None:
        loader = data = engine.state.dataloader
        state = {name: value for name, value in self._state.items() if value is not loader}
        if loaders.can_follow(loader):
            data = loaders.LoaderPart("data", loader)
            assert data.follower is not None
            data.follower.set_reads_ahead(0)
        elif isinstance(loader, _LISTS):
            data = None
        elif loader is not None and not hasattr(loader, "state_dict"):
            raise CheckpointError(
                f"dtrain cannot keep the place in a {type(loader).__name__}; give run() a "
                "DataLoader, which may be one with batch_size=None around it"
            )
        self._progress, own_step = _Progress(engine), engine.state.iteration
        progress = FrameworkPart("trainer", self._progress)
        tracked = {**state, **self._helpers(), "data": data, "trainer": progress}
        self._loop = self._attachment.restore(tracked, own_step, "the engine's own state")
        if self._progress.stopped_with == engine.state.max_epochs:
            engine.terminate()

    def before_batch(self, engine: Any) -> None:
        assert self._loop is not None
        batches = engine.state.dataloader
        if self._loop.restored_step and not self._loop.has_begun and isinstance(batches, _LISTS):
            # ignite would begin it again, though its place follows from the iteration.
            _private.engine_iterator.set(
                engine, iter(batches[engine.state.iteration % len(batches) :])
            )
        self._progress.is_in_epoch = True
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
        self._progress.stopped_with = engine.state.max_epochs
        loop.finish(engine.state.iteration)
