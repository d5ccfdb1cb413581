"""What Lightning's own checkpoint would keep, and the sums that it would lose."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from dtrain import _private
from dtrain.capture.part import FrameworkPart, Part, is_of_class
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved
from dtrain.data.loaders import LoaderPart

_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")
_SUMS = ("value", "cumulated_batch_size", "has_reset")


def package_of(trainer: Any) -> str:
    return str(type(trainer.fit_loop).__module__.partition(".loops")[0])


class Progress:
    """The counters of Lightning's loops, and the metrics that schedulers and callbacks watch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.is_under_way = False
        self.follows_loaders = True  # Otherwise they have a state, which Lightning's loop keeps.
        self.stopped_with: list[int] | None = None  # The limits of a training that has ended.

    def limits(self) -> list[int]:
        return [self._trainer.max_epochs, self._trainer.max_steps]

    def state_dict(self) -> dict[str, Any]:
        loops = self._trainer.fit_loop.state_dict()
        if self.follows_loaders:
            loops["state_dict"].pop("combined_loader", None)
        metrics = dict(_private.callback_metrics(self._trainer))
        return {"loops": loops, "metrics": metrics, "stopped_with": self.stopped_with}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _private.callback_metrics(self._trainer).update(state["metrics"])
        if not self.is_under_way:
            self.stopped_with = state["stopped_with"]
            self._trainer.fit_loop.load_state_dict(state["loops"])


class Callbacks:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # Their folder has the logger's version in it, which is another after a restart.
        self.savers_without_folder: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        states = ((one.state_key, one.state_dict()) for one in self._trainer.callbacks)
        return {key: state for key, state in states if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for callback in self._trainer.callbacks:
            if callback.state_key in state:
                if callback in self.savers_without_folder:
                    callback.dirpath = state[callback.state_key]["dirpath"]
                callback.load_state_dict(state[callback.state_key])


def savers_of(trainer: Any) -> list[Any]:
    return [one for one in trainer.callbacks if is_of_class(one, "ModelCheckpoint")]


def _files_in(folder: Any) -> list[str]:
    with contextlib.suppress(OSError):
        return sorted(os.listdir(folder))
    return []


class Savers:
    """A ModelCheckpoint is to write the file of a repeated step again, and no "-v1" beside it."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._listings: dict[str, tuple[int, list[str]]] = {}

    def state_dict(self) -> dict[str, Any]:
        for saver in savers_of(self._trainer):
            step = _private.last_saved_step(saver)
            if self._listings.get(saver.state_key, [None])[0] != step:
                self._listings[saver.state_key] = step, _files_in(saver.dirpath)
        return dict(self._listings)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for saver in (one for one in savers_of(self._trainer) if one.state_key in state):
            step, files = self._listings[saver.state_key] = state[saver.state_key]
            _private.last_saved_step.set(saver, step)
            saver.file_exists = _overlooking(saver, {*_files_in(saver.dirpath)} - {*files})


def _overlooking(saver: Any, later: set[str]) -> Callable[[str, Any], bool]:
    def file_exists(path: str, trainer: Any) -> bool:
        exists, name = type(saver).file_exists(saver, path, trainer), os.path.basename(path)
        is_later = name in later
        later.discard(name)
        return bool(trainer.strategy.broadcast(exists and not is_later))

    return file_exists


class Hooks(FrameworkPart):
    """What the module and the callbacks add to a checkpoint in `on_save_checkpoint`."""

    def __init__(self, trainer: Any) -> None:
        super().__init__("on_save_checkpoint", None, is_optional=True)
        self._trainer, self._module = trainer, trainer.lightning_module
        self._package = package = importlib.import_module(package_of(trainer))
        self._callbacks = [one for one in trainer.callbacks if _overrides(one, package.Callback)]
        self._is_used = bool(self._callbacks) or _overrides(self._module, package.LightningModule)

    def _checkpoint(self) -> dict[str, Any]:
        """It refers to the live tensors, and gathers nothing from other ranks."""
        trainer = self._trainer
        whole = (one for one in trainer.optimizers if not hasattr(one, "consolidate_state_dict"))
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._package.__version__,
            "state_dict": self._module.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": Callbacks(trainer).state_dict(),
            "optimizer_states": [one.state_dict() for one in whole],
            "lr_schedulers": [one.scheduler.state_dict() for one in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(self._module.hparams),
        }

    def state(self) -> dict[str, Any]:
        if not self._is_used:
            return {}
        checkpoint = self._checkpoint()
        given, weights = dict(checkpoint), dict(checkpoint["state_dict"])
        for callback in self._callbacks:
            callback.on_save_checkpoint(self._trainer, self._module, checkpoint)
        self._module.on_save_checkpoint(checkpoint)
        added: dict[str, Any] = {}
        shared: dict[str, list[str]] = {}  # Of each dict, the keys that have the module's tensors.
        for key, value in checkpoint.items():
            if key != "state_dict" and key in given and value is given[key]:
                continue
            items = value.items() if isinstance(value, Mapping) else ()
            added[key] = value
            if names := [name for name, one in items if name in weights and one is weights[name]]:
                shared[key] = names
                added[key] = {name: one for name, one in items if weights.get(name) is not one}
        return {"added": added, "shared": shared}

    def put(self, state: dict[str, Any]) -> None:
        if not state or not self._is_used:
            return
        checkpoint = self._checkpoint()
        weights = checkpoint["state_dict"]
        checkpoint.update(state["added"])
        for key, names in state["shared"].items():
            checkpoint[key] = {**{name: weights[name] for name in names}, **checkpoint[key]}
        self._module.on_load_checkpoint(checkpoint)
        for callback in self._callbacks:
            callback.on_load_checkpoint(self._trainer, self._module, checkpoint)

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        # Asking for the live state would call a hook that may write files.
        self.put(saved.decode(entry["state"]))

    def bookmark(self) -> Callable[[], object]:
        return lambda: None


def _overrides(owner: Any, base: type) -> bool:
    return any(getattr(type(owner), name) is not getattr(base, name) for name in _HOOKS)


class Sums:
    """Those of `self.log(on_epoch=True)` in the epoch under way."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for key, result in _private.training_results(self._trainer).items():
            meta = result.meta
            if result.is_tensor and meta.on_epoch and meta.sync.group is None:
                names = (one.name for one in dataclasses.fields(meta) if one.name[0] != "_")
                fields = {name: getattr(meta, name) for name in names}
                state[key] = {
                    "fields": {**fields, "reduce_fx": meta.reduce_fx.__name__},
                    "sync": {
                        "should": meta.sync.should,
                        "rank_zero_only": meta.sync.rank_zero_only,
                    },
                    "sums": {
                        name: getattr(result, name) for name in _SUMS if hasattr(result, name)
                    },
                }
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for key, one in state.items():
            sync = {**one["sync"], "fn": trainer.strategy.reduce}
            result = _private.make_logged_sum(package_of(trainer), one["fields"], sync)
            result.to(trainer.strategy.root_device)
            vars(result).update(one["sums"])
            _private.metric_updates.set(result, 1)
            _private.training_results(trainer)[key] = result


class FurtherLoaders(Part):
    """The training loaders after the first, which are known only after the restore."""

    kind = "loaders"
    is_optional = True

    def __init__(self, count_unused: Callable[[], int]) -> None:
        super().__init__("dtrain/more_data", None)
        self._count_unused = count_unused
        self.parts: list[LoaderPart] = []

    def part(self, number: int) -> LoaderPart:
        while len(self.parts) <= number:
            self.parts.append(LoaderPart(f"data_{len(self.parts) + 1}", None, self._count_unused))
        return self.parts[number]

    def capture(self, capture: Capture) -> dict[str, Any]:
        return {"state": [one.capture(capture) for one in self.parts]}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        for number, one in enumerate(entry["state"]):
            self.part(number).read(one, saved)

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """The ranks' seeds may differ."""

    def bookmark(self) -> Callable[[], object]:
        return lambda: None
