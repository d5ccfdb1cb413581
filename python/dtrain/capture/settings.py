"""The settings of an optimizer and its schedulers, as the program first built them.

A checkpoint records them. One that the program now builds otherwise takes effect on a resume,
while one that it builds as before keeps whatever value the training has given it since.
"""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from dtrain import _identity, _private
from dtrain._errors import CheckpointError
from dtrain.capture.part import is_of_class

# These choose a kernel, and the saved state is laid out for the one that they chose then.
_NOT_SETTINGS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_DECIDE_THE_STATE = ("amsgrad", "centered")
_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer", "DeepSpeedOptimizer", "EngineOptimizer")
_BASE_RATES = ("base_lrs", "base_values")
_PROGRESS = ("last_epoch", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter")


def unwrapped(value: Any) -> Any:
    """Accelerate, Lightning and DeepSpeed wrap the optimizer or scheduler that does the work."""
    while any(is_of_class(value, name) for name in _WRAPPERS) and hasattr(value, "optimizer"):
        value = value.optimizer
    return value.scheduler if is_of_class(value, "AcceleratedScheduler") else value


def _plain(value: Any) -> Any:
    """As JSON has it. None for what is no setting."""
    if hasattr(value, "tolist") and getattr(value, "ndim", 2) == 0:
        value = value.tolist()
    if isinstance(value, (list, tuple)):
        items = [_plain(item) for item in value]
        return None if None in items else items
    if isinstance(value, Mapping):
        return _plain(list(value.items()))
    return value if isinstance(value, (bool, int, float, str)) else None


def _numbers_of(function: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """What a schedule's function goes by. Calling it to find out might change something."""
    if isinstance(function, functools.partial):
        yield from [*function.keywords.items(), ("arguments", function.args)]
        function = function.func
    owner = getattr(function, "__self__", None)
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function):
        return
    code, used = function.__code__, inspect.getclosurevars(function)
    yield "function", function.__name__
    yield "constants", [one for one in code.co_consts if isinstance(one, (int, float))]
    yield "defaults", function.__defaults__
    for name, value in {**used.globals, **used.nonlocals, "self": owner}.items():
        if inspect.isfunction(value) and value.__module__ == function.__module__ and depth < 2:
            yield from ((f"{name}.{k}", v) for k, v in _numbers_of(value, depth + 1))
        elif isinstance(value, (int, float, list, tuple)):
            yield name, value
        elif not inspect.ismodule(value):
            # These are options such as `args.steps` or `config["steps"]`.
            fields = value if type(value) is dict else getattr(value, "__dict__", {})
            for key in (*code.co_names, *code.co_consts):
                if isinstance(key, str) and isinstance(fields.get(key), (int, float)):
                    yield f"{name}.{key}", fields[key]


def _settings_of(scheduler: Any) -> Iterator[tuple[str, Any]]:
    yield "class", type(scheduler).__name__
    for key, value in scheduler.state_dict().items():
        is_private = str(key).startswith("_") and key != _private.MILESTONES
        if not is_private and key not in (*_PROGRESS, *_BASE_RATES):
            yield key, value
    for at, function in enumerate(dict.fromkeys(getattr(scheduler, "lr_lambdas", ()))):
        yield from ((f"{at}.{k}" if at else k, v) for k, v in _numbers_of(function))
        fields = getattr(function, "__dict__", {})
        yield from ((f"{at}.{k}" if at else k, v) for k, v in fields.items())
    for at, inner in enumerate(_private.inner_schedulers.get(scheduler, ())):
        yield from ((f"{at}.{key}", value) for key, value in _settings_of(inner))


def _can_be_stepped(scheduler: Any) -> bool:
    """One that is given a metric cannot find its way to a step by itself."""
    if not isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        return False
    arguments = inspect.signature(scheduler.step).parameters.values()
    return all(one.default is not one.empty or one.name in ("args", "kwargs") for one in arguments)


def _put(group: dict[str, Any], key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


class Settings:
    def __init__(self, name: str, optimizer: Any, schedulers: Mapping[str, Any]) -> None:
        self.optimizer, self._name, self._schedulers = optimizer, name, schedulers
        self._groups = [
            copy.deepcopy({k: v for k, v in group.items() if k not in _NOT_SETTINGS})
            for group in optimizer.param_groups
        ]
        self._states = {k: copy.deepcopy(one.state_dict()) for k, one in schedulers.items()}
        # A program that loads a checkpoint of its own first gets its rate from there.
        self._loaded = _identity.digest(_identity.sample(next(iter(optimizer.state.values()), 0)))
        found = {
            f"{key}.{field}": value
            for key, scheduler in schedulers.items()
            for field, value in _settings_of(scheduler)
        }
        for at, group in enumerate(self._groups):
            first = {**group, "lr": group.get("initial_lr", group.get("lr")), "initial_lr": None}
            found.update((self._key(at, key), value) for key, value in first.items())
        self.values = {k: v for k, one in found.items() if (v := _plain(one)) is not None}
        # Whether the optimizer's values have come from these, and not from an earlier release.
        self._are_in_use = True

    def _key(self, group: int, key: str) -> str:
        return f"{self._name}{f'[{group}]' if group else ''}.{key}"

    def progress(self) -> list[Any]:
        return [getattr(one, "last_epoch", None) for one in self._schedulers.values()]

    def record(self) -> dict[str, Any]:
        return {"values": self.values, "loaded": self._loaded, "are_in_use": self._are_in_use}

    def comparable(self) -> dict[str, Any]:
        """Those that would be the same if the program had loaded a checkpoint of its own."""
        unsure = self._unscheduled_rates() if self.optimizer.state else set()
        return {name: value for name, value in self.values.items() if name not in unsure}

    def _unscheduled_rates(self) -> set[str]:
        return {
            self._key(at, "lr") for at, one in enumerate(self._groups) if "initial_lr" not in one
        }

    def apply(self, record: dict[str, Any] | None) -> list[str]:
        """Follows a restore. Returns what to tell the user."""
        if record is None:
            self._are_in_use = False
            return [
                f"this checkpoint is from an earlier dtrain and does not record how '{self._name}' "
                "was built, so its saved rate, decay and schedule stay, whatever the program sets"
            ]
        before = record["values"]
        changed = {k for k, v in self.values.items() if k in before and repr(before[k]) != repr(v)}
        if record["loaded"] != self._loaded:
            changed -= self._unscheduled_rates()
        self._are_in_use = record["are_in_use"]
        notes = [f"{k} was {before[k]} and is now {self.values[k]}" for k in sorted(changed)]
        for at, (group, built) in enumerate(zip(self.optimizer.param_groups, self._groups)):
            for key in (key for key in built if key != "lr" and self._key(at, key) in changed):
                if key in _DECIDE_THE_STATE:
                    raise CheckpointError(f"{self._key(at, key)} cannot change on a resume")
                _put(group, key, built[key])
        rates = {self._key(at, "lr") for at in range(len(self._groups))}
        if not any(k in rates or k.partition(".")[0] in self._schedulers for k in changed):
            return notes
        if self._schedulers and all(map(_can_be_stepped, self._schedulers.values())):
            self._step_anew()
        else:
            self._scale(before, changed)
        self._are_in_use = True
        return [*notes, f"the rate goes on at {float(self.optimizer.param_groups[0]['lr']):.6g}"]

    def _step_anew(self) -> None:
        places = {name: one.last_epoch for name, one in self._schedulers.items()}
        for name, scheduler in self._schedulers.items():
            scheduler.load_state_dict(copy.deepcopy(self._states[name]))
            places[name] -= scheduler.last_epoch
        for group, built in zip(self.optimizer.param_groups, self._groups):
            for key in (key for key in built if key.endswith("lr")):
                _put(group, key, built[key])
        # Schedulers that have come equally far are stepped together, and others in their turn.
        together = len(set(places.values())) == 1
        turns = [[*places]] if together else [[name] for name in places]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The optimizer has taken no step in this process.
            for names in turns:
                for name in names * places[names[0]]:
                    try:
                        self._schedulers[name].step()
                    except ValueError as error:
                        raise CheckpointError(
                            f"'{name}' is now too short for the {places[name]} steps that it has "
                            f"taken: {error}"
                        ) from None

    def _scale(self, before: dict[str, Any], changed: set[str]) -> None:
        for at, (group, built) in enumerate(zip(self.optimizer.param_groups, self._groups)):
            if (key := self._key(at, "lr")) in changed:
                is_scaled = self._are_in_use and before[key]
                _put(
                    group, "lr", self.values[key] * (group["lr"] / before[key] if is_scaled else 1)
                )
                if "initial_lr" in built:
                    _put(group, "initial_lr", built["initial_lr"])
        for name, scheduler in self._schedulers.items():
            state = scheduler.state_dict()
            for key, value in self._states[name].items():
                if key in _BASE_RATES or f"{name}.{key}" in changed:
                    state[key] = copy.deepcopy(value)
            scheduler.load_state_dict(state)


def note_settings(tracked: Mapping[str, Any]) -> list[Settings]:
    """For each optimizer among what is tracked."""
    objects = {name: unwrapped(value) for name, value in tracked.items()}
    return [
        Settings(
            name,
            optimizer,
            {
                key: one
                for key, one in objects.items()
                if hasattr(one, "state_dict")
                and not isinstance(one, (torch.optim.Optimizer, torch.nn.Module))
                and unwrapped(getattr(one, "optimizer", None)) is optimizer
            },
        )
        for name, optimizer in objects.items()
        if isinstance(optimizer, torch.optim.Optimizer)
    ]
