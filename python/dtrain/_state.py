"""All that a Checkpointer tracks, and the order in which it is restored."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import CheckpointError, warn
from dtrain.capture import xla
from dtrain.capture.generators import RandomStates
from dtrain.capture.modules import ModulePart, list_some
from dtrain.capture.optimizers import OptimizerPart
from dtrain.capture.part import Accessors, Part, is_of_class
from dtrain.capture.pieces import Capture, Holders, Rules
from dtrain.capture.saved import Saved
from dtrain.capture.settings import Settings, note_settings
from dtrain.data import loaders

_RESERVED = ("dtrain", "ranks")


def _replace_items(values: dict[Any, Any], state: dict[Any, Any]) -> None:
    values.clear()
    values.update(state)


def _owner_for(value: Any) -> Any:
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value
    if isinstance(value, dict):
        return Accessors(lambda: dict(value), functools.partial(_replace_items, value))
    if isinstance(value, torch.Tensor):
        return Accessors(value.detach, value.detach().copy_)
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if hasattr(value, "bit_generator"):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def _part_for(name: Any, value: Any) -> Part:
    if not isinstance(name, str) or not name or "/" in name or name in _RESERVED:
        raise ValueError(
            f"cannot track anything as {name!r}; a name is text without '/', other than "
            "'dtrain' and 'ranks'"
        )
    if isinstance(value, Part):
        return value
    if isinstance(value, torch.nn.Module):
        return ModulePart(name, value)
    if isinstance(value, torch.optim.Optimizer):
        return OptimizerPart(name, value)
    if loaders.can_follow(value):
        return loaders.LoaderPart(name, value)
    if is_of_class(value, "ShardedSampler"):
        value.is_tracked = True
    owner = _owner_for(value)
    is_dispatcher = is_of_class(value, "DataLoaderDispatcher") and not value.use_stateful_dataloader
    if owner is None or is_dispatcher:
        raise TypeError(
            f"cannot track '{name}', a {type(value).__name__}: it needs the methods state_dict and "
            "load_state_dict. Put plain values into a dict, and track that"
        )
    return Part(name, owner)


class TrackedState:
    def __init__(self, tracked: Mapping[str, Any], settings: list[Settings] | None = None) -> None:
        """`settings` are for a framework that has since loaded a checkpoint of its own."""
        if not isinstance(tracked, Mapping):
            raise TypeError(
                'a Checkpointer takes a dict such as {"model": model, "optimizer": optimizer}, '
                f"not a {type(tracked).__name__}"
            )
        # A loader's place includes that of its sampler, which runs ahead of the training.
        implied = [one.batch_sampler for one in tracked.values() if loaders.can_follow(one)]
        parts = [
            _part_for(name, value)
            for name, value in tracked.items()
            if value is not None and not any(value is sampler for sampler in implied)
        ]
        self._modules = [part for part in parts if isinstance(part, ModulePart)]
        self.optimizers = [part for part in parts if isinstance(part, OptimizerPart)]
        first: list[Part] = [*self._modules, *self.optimizers]
        self._random = RandomStates()
        # Whatever else is restored may draw random numbers, so their generators come last.
        self._parts = [*first, *(part for part in parts if part not in first), self._random]
        self._surveyed: list[int] | None = None
        self._tracked, self._settings = dict(tracked), settings
        self.is_as_built = True  # The program has not loaded a checkpoint of its own.
        self.notes: list[str] = []  # What the last restore has to tell the user.

    def _built(self) -> dict[str, Settings]:
        """They are noted before the first restore, and are by the optimizers' names."""
        if self._settings is None:
            self._settings = note_settings(self._tracked)
        return {
            part.name: one
            for part in self.optimizers
            for one in self._settings
            if one.optimizer is part.owner
        }

    def hookable_optimizers(self) -> list[Any]:
        owners = (part.owner for part in self.optimizers)
        return [one for one in owners if _private.step_hooks.get(one) is not None]

    def describe(self) -> tuple[dict[str, Any], dict[str, Any], list[Any], bool]:
        """Its settings, its modules' tensors, its loaders, and whether those tensors are new."""
        settings: dict[str, Any] = {"set of tracked names": sorted(one.name for one in self._parts)}
        for part in self.optimizers:
            settings[part.name] = type(part.owner).__name__
        for one in self._built().values():
            settings.update(one.comparable())
        tensors = {
            f"{part.name}/{key}": value
            for part in self._modules
            for key, value in part.state().items()
            if isinstance(value, torch.Tensor)
        }
        followed = (part.owner for part in self._parts if isinstance(part, loaders.LoaderPart))
        return settings, tensors, [one for one in followed if one is not None], self.is_as_built

    def _survey(self) -> None:
        """Names the optimizers' parameters, and finds those that all ranks hold alike."""
        updated = [one for part in self.optimizers for one in part.parameters()]
        ids = [id(one) for one in updated]
        if ids == self._surveyed:
            return
        self._surveyed = ids
        alike = {id(one) for part in self._modules for one in part.replicated_parameters()}
        if any(is_of_class(part.owner, "PostLocalSGDOptimizer") for part in self.optimizers):
            alike = set()
        # An update replayed from a CUDA graph calls no hook, so it cannot wait for a copy.
        resting = {
            id(one)
            for part in self.optimizers
            for group in part.owner.param_groups
            for one in group["params"]
            if not group.get("capturable")
        }
        rules = {
            key: Rules(
                Holders.ALL_ALIKE if key in alike else Holders.EACH_ITS_OWN, True, key in resting
            )
            for key in {*alike, *ids}
        }
        states = [(part.name, part.state()) for part in self._modules]
        for module in self._modules:
            module.rules = rules
        for optimizer in self.optimizers:
            optimizer.rules, optimizer.names = (
                rules,
                _name_parameters(optimizer.parameters(), states),
            )

    def capture(self, rank: int, divides: bool) -> Capture:
        xla.end_step()
        self._survey()
        capture = Capture(rank, divides)
        entries = {part.name: {"kind": part.kind, **part.capture(capture)} for part in self._parts}
        for name, settings in self._built().items():
            entries[name]["settings"] = settings.record()
        capture.add_tree(entries)
        return capture

    def check(self, saved: Saved, rank: int) -> dict[str, Any]:
        """Returns what that rank saved, unless it does not fit. Nothing is changed."""
        self._survey()
        entries = saved.entries(rank)
        if entries is None:
            raise CheckpointError(
                f"{saved.name} was written by a C++ program, which a Python program cannot resume; "
                "dtrain.load gives its tensors"
            )
        names = [part.name for part in self._parts]
        if missing := [name for name in names if name not in entries]:
            raise saved.refusal(
                f"it has no {list_some(missing)}; track what the run tracked, or use another folder"
            )
        for part in self._parts:
            if entries[part.name]["kind"] != part.kind:
                kinds = entries[part.name]["kind"], part.kind
                raise saved.refusal(
                    "the kind of '{}' is {} there and {} here".format(part.name, *kinds)
                )
            part.check(entries[part.name], saved)
        return entries

    def read(self, saved: Saved, rank: int, size: int) -> None:
        built, is_new = self._built(), rank >= saved.world_size
        entries = self.check(saved, 0 if is_new else rank)
        names = [part.name for part in self._parts]
        if rank == 0 and (extra := [name for name in entries if name not in names]):
            warn(f"{saved.name} also has {list_some(extra)}, which nothing here tracks")
        if size != saved.world_size:
            self._compare_ranks(saved, range(rank or size, saved.world_size, size))
        for part in self._parts[:-1]:
            part.read(entries[part.name], saved)
        self.notes = [
            note for name, one in built.items() for note in one.apply(entries[name].get("settings"))
        ]
        # A new rank keeps its own generators, or it would draw just what rank 0 draws.
        if not is_new:
            self._random.read(entries[self._random.name], saved)

    def _compare_ranks(self, saved: Saved, ranks: range) -> None:
        for rank in ranks:
            entries, first = saved.entries(rank) or {}, saved.entries(0) or {}
            for part in self._parts:
                if part.name in entries.keys() & first.keys():
                    part.compare(entries[part.name], first[part.name], saved)

    def begin(self) -> None:
        """A collective, which follows `read`."""
        self._built()
        put_back = self._random.bookmark()
        for part in self._parts:
            part.begin()
        put_back()
        xla.end_step()

    def bookmark(self) -> Callable[[], object]:
        bookmarks = [part.bookmark() for part in self._parts]
        return lambda: [put_back() for put_back in bookmarks]


def _name_parameters(
    parameters: list[torch.Tensor], modules: list[tuple[str, dict[str, Any]]]
) -> dict[int, str]:
    """A name begins with its module's only if the parameters come from several modules."""
    found: dict[int, tuple[str, str]] = {}
    for module, state in modules:
        for key, value in state.items():
            found.setdefault(id(value), (module, key))
    places = [found.get(id(one)) for one in parameters]
    are_several = len({place[0] for place in places if place}) > 1
    return {
        id(one): ".".join(place[not are_several :]) if place else f"{number}"
        for number, (one, place) in enumerate(zip(parameters, places))
    }
