"""Exact recovery for Lightning's Trainer, from `lightning` or from `pytorch_lightning`."""

from __future__ import annotations

import importlib
import os
import signal
import subprocess
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from dtrain import _private
from dtrain._errors import CheckpointError, warn
from dtrain.capture.part import is_of_class
from dtrain.capture.settings import note_settings
from dtrain.data import loaders
from dtrain.integrations import _loop

if TYPE_CHECKING:
    from typing_extensions import Unpack


def attach(
    trainer: Any, state: Mapping[str, Any] | None = None, **options: Unpack[_loop.Options]
) -> None:
    """Makes `trainer.fit` go on from the last snapshot, and sends its metrics to `dtrain.log`.

    `state` is more to track. It and the options are as for `dtrain.Checkpointer`.
    """
    attachment = _loop.Attachment(options)
    if any(is_of_class(trainer.strategy, name) for name in ("DeepSpeedStrategy", "FSDPStrategy")):
        raise CheckpointError(
            f"dtrain cannot save the state of {type(trainer.strategy).__name__}; use DDP, or FSDP2 "
            "through ModelParallelStrategy"
        )
    package = importlib.import_module(type(trainer.fit_loop).__module__.partition(".loops")[0])
    callback = type("DtrainCallback", (_Hooks, package.Callback), {})
    # A snapshot must come before any other callback has acted on the next batch.
    trainer.callbacks.insert(0, callback(trainer, dict(state or {}), attachment))


class _Progress:
    """The counters of Lightning's loops, and the metrics that schedulers and callbacks watch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.has_begun_batch = False
        self.stopped_with: list[int] | None = None  # The limits of a training that has ended.

    def limits(self) -> list[int]:
        return [self._trainer.max_epochs, self._trainer.max_steps]

    def state_dict(self) -> dict[str, Any]:
        loops = self._trainer.fit_loop.state_dict()
        # The place in the data is tracked apart, from before the batch that has been fetched.
        loops["state_dict"].pop("combined_loader", None)
        if self.has_begun_batch:
            batches = loops["epoch_loop.batch_progress"]
            batches["is_last_batch"] = False
            for counters in (batches["total"], batches["current"]):
                counters["ready"] -= 1
        metrics = dict(_private.callback_metrics(self._trainer))
        return {"loops": loops, "metrics": metrics, "stopped_with": self.stopped_with}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop
        _private.callback_metrics(trainer).update(state["metrics"])
        self.stopped_with = state["stopped_with"]
        if self.has_begun_batch:
            # Lightning has found its way to the batch, but may have counted a step on the way.
            loop.epoch_loop.on_load_checkpoint(state["loops"]["epoch_loop.state_dict"])
            # While it counts as restarting, it would skip this epoch's plateau schedulers.
            loop.on_iteration_done()
        else:
            loop.load_state_dict(state["loops"])


class _Callbacks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        states = ((one.state_key, one.state_dict()) for one in self._trainer.callbacks)
        return {key: state for key, state in states if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if callback.state_key in state:
                callback.load_state_dict(state[callback.state_key])


class _Requeuer:
    """Saves and requeues on SLURM's signal, where Lightning would have.

    Lightning's own handler saves wherever the signal finds each rank, which can hang them. Here the
    signal asks for a stop, so the ranks agree on a step first.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._environment = _private.cluster_environment(trainer)
        self._is_wanted = getattr(self._environment, "auto_requeue", False)
        self._is_warned = False
        self._lightnings_handler: Any = None

    def take_signal(self) -> None:
        """The Checkpointer sets its handlers at the first step, so this must follow that."""
        if self._is_wanted and self._lightnings_handler is None:
            number = self._environment.requeue_signal
            if is_of_class(signal.getsignal(number), _private.SIGNAL_HANDLERS):
                self._lightnings_handler = signal.signal(number, self._ask_to_stop)

    def give_signal_back(self) -> None:
        if self._lightnings_handler is not None:
            signal.signal(self._environment.requeue_signal, self._lightnings_handler)

    def _ask_to_stop(self, *_: object) -> None:
        if self._trainer.is_global_zero:
            self._is_warned = True
            signal.raise_signal(signal.SIGTERM)

    def after_stop(self) -> None:
        """All ranks call this, once they have saved."""
        if not self._is_wanted:
            return
        # The requeue brings a SIGTERM, on which Lightning's handler would wait for the other ranks.
        if self._lightnings_handler is not None:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if self._is_warned:
            _requeue()
        # A rank that left before the requeue would count as failed, and rank 0 be stopped.
        self._trainer.strategy.barrier()


def _requeue() -> None:
    job = os.environ.get("SLURM_JOB_ID", "")
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        warn(f"the state is saved, but SLURM's job {job} could not be requeued: {error}")


def _numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{at}" if at else name: value for at, value in enumerate(values)}


class _Hooks:
    def __init__(self, trainer: Any, state: dict[str, Any], attachment: _loop.Attachment) -> None:
        self._trainer, self._state, self._attachment = trainer, state, attachment
        self._loop: _loop.Loop | None = None

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        self._progress = _Progress(trainer)
        self._data = loaders.LoaderPart("data", None, 2, self._count_unused)
        self._process_dataloader = trainer.strategy.process_dataloader
        trainer.strategy.process_dataloader = self._follow
        if type(module).on_save_checkpoint.__qualname__ != "CheckpointHooks.on_save_checkpoint":
            self._warn("does not call the module's on_save_checkpoint; pass such state to attach")
        optimizing = {
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", [one.scheduler for one in trainer.lr_scheduler_configs]),
        }
        settings = note_settings({**optimizing, **self._state})
        # With a `ckpt_path`, Lightning would next load that one's optimizers over ours.
        connector = _private.checkpoint_connector(trainer)
        connector.restore_training_state()
        connector.resume_end()
        own_step = trainer.global_step
        tracked = {
            "model": trainer.strategy.model,
            **optimizing,
            "precision": trainer.precision_plugin,
            "datamodule": trainer.datamodule,
            "callbacks": _Callbacks(trainer),
            "data": self._data,
            "trainer": self._progress,
        }
        self._loop = self._attachment.restore(
            {**tracked, **self._state}, own_step, "ckpt_path", settings
        )
        self._requeuer = _Requeuer(trainer)
        trainer.should_stop |= self._progress.stopped_with == self._progress.limits()

    def _warn(self, problem: str) -> None:
        if self._trainer.is_global_zero:
            warn(f"dtrain {problem}")

    def _follow(self, loader: Any) -> Any:
        loader = self._process_dataloader(loader)
        if not self._trainer.training:
            return _loop.steady(loader)
        if loaders.can_follow(loader):
            if hasattr(loader, "state_dict") and is_of_class(
                loader.sampler, "DistributedSamplerWrapper"
            ):
                self._warn(
                    "cannot resume a StatefulDataLoader whose sampler Lightning has wrapped; give "
                    "it a DistributedSampler, or use a plain DataLoader"
                )
            self._data.follow(loader)
        return loader

    def _count_unused(self) -> int:
        if not self._progress.has_begun_batch:
            return 0
        return 1 + len(getattr(_private.data_fetcher(self._trainer), "batches", ()))

    def on_train_start(self, trainer: Any, _module: Any) -> None:
        if len(_private.training_loaders(trainer)) > 1 or self._data.follower is None:
            self._warn("knows the place in the data only of a single DataLoader")

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        assert self._loop is not None
        self._progress.has_begun_batch = True
        try:
            self._loop.before_step(trainer.global_step)
        except SystemExit:
            self._requeuer.after_stop()
            raise
        self._requeuer.take_signal()
        self._progress.has_begun_batch, self._progress.stopped_with = False, None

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
            _loop.log(results.metrics(on_step)["log"], split, self._trainer.global_step)

    def on_train_end(self, trainer: Any, _module: Any) -> None:
        assert self._loop is not None
        self._progress.stopped_with = self._progress.limits()
        self._loop.finish(trainer.global_step)
        self._requeuer.give_signal_back()

    def on_fit_end(self, trainer: Any, _module: Any) -> None:
        trainer.strategy.process_dataloader = self._process_dataloader
        if self._loop is not None:
            self._loop.close()

    def on_exception(self, trainer: Any, module: Any, _error: BaseException) -> None:
        if self._loop is not None:
            self._loop.abandon()
            self.on_fit_end(trainer, module)
