"""Exact recovery for Lightning's Trainer, from `lightning` or from `pytorch_lightning`."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._identity import length_of
from dtrain.capture.part import FrameworkPart, Part, is_of_class
from dtrain.capture.settings import note_settings
from dtrain.data import loaders
from dtrain.integrations import _lightning_state as kept
from dtrain.integrations import _loop
from dtrain.integrations._requeue import Requeuer

if TYPE_CHECKING:
    from typing_extensions import Unpack

OLDEST = "2.5"


def attach(
    trainer: Any, state: Mapping[str, Any] | None = None, **options: Unpack[_loop.Options]
) -> None:
    """Makes `trainer.fit` go on from the last snapshot, and sends its metrics to `dtrain.log`.

    `state` is more to track. It and the options are as for `dtrain.Checkpointer`.
    """
    attachment = _loop.Attachment(options)
    package = importlib.import_module(kept.package_of(trainer))
    _loop.require("Lightning", package.__version__, OLDEST)
    if any(is_of_class(trainer.strategy, name) for name in ("DeepSpeedStrategy", "FSDPStrategy")):
        raise CheckpointError(
            f"dtrain cannot save the state of {type(trainer.strategy).__name__}; use DDP, or FSDP2 "
            "through ModelParallelStrategy"
        )
    callback = type("DtrainCallback", (_Hooks, package.Callback), {})
    # The other callbacks are to find the restored state when the fit starts.
    trainer.callbacks.insert(0, callback(trainer, dict(state or {}), attachment))


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{at}" if at else name: value for at, value in enumerate(values)}


class _Hooks:
    def __init__(self, trainer: Any, state: dict[str, Any], attachment: _loop.Attachment) -> None:
        self._trainer, self._state, self._attachment = trainer, state, attachment
        self._loop: _loop.Loop | None = None
        self._callbacks = kept.Callbacks(trainer)

    def setup(self, trainer: Any, _module: Any, stage: str) -> None:
        self._callbacks.savers_without_folder += [
            one for one in kept.savers_of(trainer) if one.dirpath is None
        ]

    def on_fit_start(self, trainer: Any, _module: Any) -> None:
        self._progress = kept.Progress(trainer)
        self._data = loaders.LoaderPart("data", None, self._count_unused)
        self._further = kept.FurtherLoaders(self._count_unused)
        self._followed: list[loaders.LoaderPart] = []
        self._is_setting_up = self._is_within_epoch = False
        optimizing = {
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [one.scheduler for one in trainer.lr_scheduler_configs]),
        }
        settings = note_settings({**optimizing, **self._state})
        # With a `ckpt_path`, Lightning would next load that one's optimizers over ours.
        connector = _private.checkpoint_connector(trainer)
        connector.restore_training_state()
        connector.resume_end()
        own_step = self._step()
        parts: list[Part] = [
            FrameworkPart("callbacks", self._callbacks),
            self._data,
            FrameworkPart("trainer", self._progress),
            self._further,
            kept.Hooks(trainer),
            FrameworkPart("savers", kept.Savers(trainer), is_optional=True),
            FrameworkPart("sums", kept.Sums(trainer), is_optional=True),
        ]
        tracked = {
            "model": trainer.strategy.model,
            **optimizing,
            "precision": trainer.precision_plugin,
            "datamodule": trainer.datamodule,
            **{part.name: part for part in parts},
        }
        self._loop = self._attachment.restore(
            {**tracked, **self._state}, own_step, "ckpt_path", settings
        )
        self._progress.is_under_way = True
        self._requeuer = Requeuer(trainer)
        self._has_ended = self._progress.stopped_with == self._progress.limits()
        if self._loop.restored_step and not self._has_ended:
            self._find_place()
        self._wrap()

    def _wrap(self) -> None:
        """No callback comes before a batch is fetched, or knows the loaders before they begin."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        self._wrapped = [
            (trainer.strategy, "process_dataloader", self._follow),
            (loop, "run", self._run),
            (loop, "setup_data", self._setup_data),
            (loop.epoch_loop, "advance", self._advance),
        ]
        self._own = {name: getattr(owner, name) for owner, name, _ in self._wrapped}
        for owner, name, method in self._wrapped:
            setattr(owner, name, method)

    def _step(self) -> int:
        """Lightning does not count the updates of an optimizer that the module steps directly."""
        trainer = self._trainer
        if trainer.lightning_module.automatic_optimization:
            return int(trainer.global_step)
        return int(
            max(trainer.global_step, trainer.fit_loop.epoch_loop.batch_progress.total.completed)
        )

    def _find_place(self) -> None:
        loop = self._trainer.fit_loop
        epochs = loop.epoch_progress
        if epochs.total.started == epochs.total.processed:
            if loop.epoch_loop.batch_progress.is_last_batch:
                return
            # Its limit has cut the epoch short, and has since been raised.
            for counters in (epochs.total, epochs.current):
                counters.processed = counters.completed = counters.started - 1
        self._is_within_epoch = True
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def _run(self) -> None:
        """A training that had ended must end again, as by putting averaged weights in place."""
        loop = self._trainer.fit_loop
        assert self._loop is not None
        loop.setup_data()
        if self._has_ended or (self._loop.restored_step and loop.done):
            loop.on_run_start()
            loop.on_run_end()
        else:
            self._own["run"]()
            self._loop.save_result()

    def _setup_data(self) -> None:
        followed, self._followed, self._is_setting_up = self._followed, [], True
        try:
            self._own["setup_data"]()
        finally:
            self._followed, self._is_setting_up = self._followed or followed, False

    def _follow(self, loader: Any) -> Any:
        loader = self._own["process_dataloader"](loader)
        assert self._loop is not None
        if not self._is_setting_up:
            if loaders.can_follow(loader):
                self._loop.state.untracked.meet_evaluation(loader)
            return loader
        if not loaders.can_follow(loader):
            if hasattr(loader, "state_dict"):
                self._progress.follows_loaders = False
                return loader
            raise CheckpointError(
                f"dtrain cannot keep the place in a {type(loader).__name__}; train on a "
                "DataLoader, or give it state_dict and load_state_dict"
            )
        part = self._further.part(len(self._followed) - 1) if self._followed else self._data
        self._followed.append(part)
        if part not in self._loop.state.loaders:
            self._loop.state.loaders.append(part)
        part.follow(loader)
        part.goes_on = self._is_within_epoch
        assert part.follower is not None
        part.follower.set_reads_ahead(1)  # Lightning fetches ahead from a stream.
        return loader

    def _count_unused(self) -> int:
        return len(getattr(_private.data_fetcher(self._trainer), "batches", ()))

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        assert self._loop is not None
        if not self._loop.restored_step or self._has_ended:
            return
        if not self._is_within_epoch:
            self._end_restart()
            return
        # On another number of ranks, another number of batches may remain.
        used, length = self._data.position() or (0, None)
        if len(self._followed) == 1 and length is not None:
            done = (length_of(self._data.owner) or 0) - (length - used)
            current = trainer.fit_loop.epoch_loop.batch_progress.current
            current.ready = current.started = current.processed = current.completed = done

    def _end_restart(self) -> None:
        """While it counts as restarting, Lightning skips validations and plateau schedulers."""
        loop = self._trainer.fit_loop
        for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            each.on_iteration_done()

    def on_train_epoch_start(self, *_: Any) -> None:
        assert self._loop is not None
        if not self._is_within_epoch:
            self._loop.arrive()

    def _advance(self, fetcher: Any) -> None:
        trainer, loop = self._trainer, self._loop
        assert loop is not None
        if self._is_within_epoch:
            self._end_restart()
            # They may set what nothing tracks. What they do to the rest is undone next.
            _private.call_lightning_hooks(kept.package_of(trainer), trainer, "on_train_epoch_start")
            self._is_within_epoch = False
            # Lightning clears the sums in what it takes for an epoch's first batch.
            if trainer.fit_loop.epoch_loop.batch_progress.current.completed:
                _private.first_loop_iteration.set(trainer, False)
        self._progress.stopped_with = None
        try:
            loop.before_step(self._step())
        except SystemExit:
            self._requeuer.after_stop()
            raise
        self._requeuer.take_signal()
        self._own["advance"](fetcher)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        is_accumulating = _private.should_accumulate(trainer)()
        if not is_accumulating and trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:
            self._log("train", on_step=True)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._log("train", on_step=False)

    def on_validation_end(self, trainer: Any, _module: Any) -> None:
        if not trainer.sanity_checking:
            self._log("val", on_step=False)

    def on_test_end(self, *_: Any) -> None:
        self._log("test", on_step=False)

    def _log(self, split: str, on_step: bool) -> None:
        results = _private.logged_results(self._trainer)
        if results is not None:
            step = self._trainer.global_step or self._step() + on_step
            _loop.log(results.metrics(on_step)["log"], split, step)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        assert self._loop is not None
        for part in (
            self._followed if trainer.fit_loop.epoch_loop.batch_progress.is_last_batch else ()
        ):
            part.close_pass()
        self._progress.stopped_with = self._progress.limits()
        self._loop.finish(self._step())
        self._requeuer.give_signal_back()

    def on_fit_end(self, *_: Any) -> None:
        loop, self._loop = self._loop, None
        if loop is not None:
            for owner, name, _method in self._wrapped:
                setattr(owner, name, self._own[name])
            loop.close()

    def on_exception(self, *_: Any) -> None:
        if self._loop is not None:
            self._loop.abandon()
            self.on_fit_end()
