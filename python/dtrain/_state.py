"""All that a Checkpointer tracks, and the order in which it is restored."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from dtrain import _native, _private
from dtrain._errors import CheckpointError, warn
from dtrain.capture import engines, reach, stages, subclasses, xla
from dtrain.capture.fingerprint import fingerprint
from dtrain.capture.generators import RandomStates
from dtrain.capture.gradients import Gradients, Updates
from dtrain.capture.modules import ModulePart, list_some
from dtrain.capture.optimizers import OptimizerPart, has_usual_state
from dtrain.capture.part import Accessors, Part, is_of_class, is_small
from dtrain.capture.pieces import Capture, Holders, Rules
from dtrain.capture.saved import Saved
from dtrain.capture.settings import Settings, note_settings, unwrapped
from dtrain.capture.values import ValuesPart, generator_accessors
from dtrain.data import loaders
from dtrain.data.own_loader import OwnLoader
from dtrain.data.untracked import UntrackedLoaders

_RESERVED = ("dtrain", "ranks")


def _has_state(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _flattened(name: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """A list or dict of modules or optimizers stands for each of them."""
    items = enumerate(value) if type(value) in (list, tuple) else ()
    pairs = list(value.items() if type(value) is dict else items)
    if not pairs or not all(_has_state(one) or loaders.can_follow(one) for _, one in pairs):
        yield name, value
        return
    yield from ((f"{name}_{key}", one) for key, one in pairs)


def _part_for(name: Any, value: Any) -> Part:
    if isinstance(value, Part):
        return value
    if not isinstance(name, str) or not name or "/" in name or name in _RESERVED:
        raise ValueError(
            f"cannot track anything as {name!r}; a name is text without '/', other than "
            "'dtrain' and 'ranks'"
        )
    if isinstance(value, torch.nn.Module):
        return ModulePart(name, value)
    if isinstance(value, torch.optim.Optimizer) and has_usual_state(value):
        return OptimizerPart(name, value)
    if loaders.can_follow(value):
        return OwnLoader(name, value)
    if is_of_class(value, "ShardedSampler"):
        value.is_tracked = True
    if _has_state(value):
        return Part(name, value)
    if isinstance(value, (dict, list)):
        return ValuesPart(name, value)
    if isinstance(value, torch.Tensor):
        return Part(name, Accessors(value.detach, value.detach().copy_))
    if (generator := generator_accessors(value)) is not None:
        return Part(name, generator)
    raise TypeError(
        f"cannot track '{name}', a {type(value).__name__}: it needs the methods state_dict and "
        "load_state_dict. Put plain values into a dict, and track that"
    )


def _optional(part: Part) -> Part:
    part.is_optional = True
    return part


class TrackedState:
    def __init__(self, tracked: Mapping[str, Any], settings: list[Settings] | None = None) -> None:
        """`settings` are for a framework that has since loaded a checkpoint of its own."""
        if not isinstance(tracked, Mapping):
            raise TypeError(
                'a Checkpointer takes a dict such as {"model": model, "optimizer": optimizer}, '
                f"not a {type(tracked).__name__}"
            )
        pairs = (pair for each in tracked.items() for pair in _flattened(*each))
        self._tracked = engines.with_parts(dict(pairs))
        # A loader's place includes that of its sampler, which runs ahead of the training.
        followed = (one for one in self._tracked.values() if loaders.can_follow(one))
        implied = [loaders.inner_loader(one).batch_sampler for one in followed]
        parts = [
            _part_for(name, value)
            for name, value in self._tracked.items()
            if value is not None and not any(value is sampler for sampler in implied)
        ]
        self._named = [part.name for part in parts if not part.is_optional]
        self._modules = [part for part in parts if isinstance(part, ModulePart)]
        self.optimizers = [part for part in parts if isinstance(part, OptimizerPart)]
        self.loaders = [part for part in parts if isinstance(part, loaders.LoaderPart)]
        self._others = [part for part in parts if part not in (*self._modules, *self.optimizers)]
        self._engines = [part for part in parts if isinstance(part, engines.EngineOptimizer)]
        self.untracked, self._gradients = UntrackedLoaders(), Gradients()
        self._gradients.gathered = [one.gathered for one in self._modules]
        self.random = RandomStates()
        self._surveyed: list[int] | None = None
        self._settings = settings
        self._all_optimizers: list[Any] = []
        self._is_prepared = False
        self.is_as_built = True  # The program has not loaded a checkpoint of its own.
        self.reads_only_tensors = False
        # The names of all ranks' module tensors, if the ranks hold different layers.
        self._all_layers: set[str] | None = None
        self.notes: list[str] = []  # What the last restore has to tell the user.

    @property
    def _parts(self) -> list[Part]:
        # Whatever else is restored may draw random numbers, so their generators come last.
        last = [self.untracked, self._gradients, self.random]
        return [*self._modules, *self.optimizers, *self._others, *last]

    def add(self, part: Part) -> None:
        self._others.append(part)
        if isinstance(part, loaders.LoaderPart):
            self.loaders.append(part)

    @property
    def updates(self) -> Updates:
        return self._gradients.updates

    @property
    def is_whole(self) -> bool:
        """Whether a restart could go on from here."""
        return all(one.is_whole for one in self.loaders) and self.are_modules_whole

    @property
    def are_modules_whole(self) -> bool:
        return all(one.is_whole for one in self._modules)

    def watch_updates(self) -> None:
        self.updates.remove()
        hookable = [one for one in self._all_optimizers if _private.step_hooks.get(one) is not None]
        self._gradients.updates = Updates(hookable)

    def prepare(self) -> reach.Found | None:
        """Comes before the first restore, when all is as the program has built it."""
        if self._is_prepared:
            return None
        self._is_prepared = True
        found = reach.find_all()
        named = {name: unwrapped(one) for name, one in self._tracked.items()}
        optimizers = {k: one for k, one in named.items() if isinstance(one, torch.optim.Optimizer)}
        for name, outer in [*optimizers.items()]:
            for key, inner in reach.inner_optimizers(outer):
                if not any(inner is one for one in optimizers.values()):
                    optimizers[f"{name}_{key}"] = inner
                    self.optimizers.append(OptimizerPart(f"dtrain/{name}_{key}", inner))
                    self.optimizers[-1].is_optional = True
        stand_ins = {id(part.optimizer): part.updates for part in self._engines}
        self._all_optimizers = [stand_ins.get(id(one), one) for one in optimizers.values()]
        for name, optimizer in optimizers.items():
            tracked = list(self._tracked.values())
            for key, one in reach.schedulers_of(name, optimizer, found.schedulers, tracked).items():
                self._tracked[key] = one
                self._others.insert(0, _optional(Part(f"dtrain/{key}", reach.Scheduler(one))))
        for module in self._modules:
            module.find_wrappers(found.wrappers)
        for loader in found.loaders:
            self.untracked.meet(loader, is_lasting=True)
        if self._settings is None:
            self._settings = note_settings(self._tracked)
        for part in self._parts:
            part.note_first()
        return found

    def find_stages(self, unite: Callable[[list[str]], list[str] | None]) -> None:
        """`unite` is a collective, which gives all ranks' names unless they are the same."""
        united = unite([f"{part.name}/{key}" for part in self._modules for key in part.state()])
        self._all_layers = None if united is None else set(united)
        for module in self._modules:
            module.is_stage = united is not None

    def _built(self) -> dict[str, Settings]:
        """By the optimizers' names."""
        return {
            part.name: one
            for part in (*self.optimizers, *self._engines)
            for one in self._settings or ()
            if one.optimizer is unwrapped(part.owner)
        }

    def describe(self) -> tuple[dict[str, Any], dict[str, Any], list[Any], bool]:
        """Its settings, its modules' tensors, its loaders, and whether those tensors are new."""
        names = sorted([*self._named, self.random.name])
        settings: dict[str, Any] = {"set of tracked names": names}
        for part in self.optimizers:
            settings[part.name] = type(part.owner).__name__
        for one in self._built().values():
            settings.update(one.comparable())
        found = {
            f"{part.name}/{key}": value
            for part in self._modules
            for key, value in part.state().items()
            if isinstance(value, torch.Tensor)
        }
        inner = [
            loaders.inner_loader(part.owner) for part in self.loaders if part.owner is not None
        ]
        return settings, found, inner, self.is_as_built

    def _survey(self) -> None:
        """Names the optimizers' parameters, and finds those that all ranks should hold alike."""
        ids = [id(one) for part in self.optimizers for one in part.parameters()]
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
        places: dict[int, tuple[str, str, torch.Tensor]] = {}
        for module in self._modules:
            module.rules, module.optimized = rules, set(ids)
            for key, value in module.state().items():
                places.setdefault(id(value), (module.name, key, value))
        parameters = {
            f"{name}/{key}": one
            for name, key, one in places.values()
            if isinstance(one, torch.nn.Parameter)
        }
        for optimizer in self.optimizers:
            optimizer.survey(rules, places)
            parameters.update(
                (f"{optimizer.name}/{optimizer.names[id(one)]}", one) for one in optimizer.loose
            )
        self._gradients.parameters = parameters

    def capture(self, place: tuple[int, int], divides: bool) -> Capture:
        xla.end_step()
        self._survey()
        capture = Capture(*place, divides)
        entries = {part.name: {"kind": part.kind, **part.capture(capture)} for part in self._parts}
        for name, settings in self._built().items():
            entries[name]["settings"] = settings.record()
        capture.add_tree(entries)
        self.gather_again()
        return capture

    def gather_again(self) -> None:
        for module in self._modules:
            module.gathered.gather()

    def check(self, saved: Saved, rank: int) -> dict[str, Any]:
        """Returns what that rank saved, unless it does not fit. Nothing is changed."""
        self._survey()
        entries = saved.entries(rank)
        if entries is None:
            raise CheckpointError(
                f"{saved.name} was written by a C++ program, which a Python program cannot resume; "
                "dtrain.load gives its tensors"
            )
        entries = self._on_this_layout(saved, rank, entries)
        if missing := [name for name in self._named if name not in entries]:
            raise saved.refusal(
                f"it has no {list_some(missing)}; track what the run tracked, or use another folder"
            )
        for part in (part for part in self._parts if part.name in entries):
            if entries[part.name]["kind"] != part.kind:
                kinds = entries[part.name]["kind"], part.kind
                raise saved.refusal(
                    "the kind of '{}' is {} there and {} here".format(part.name, *kinds)
                )
            part.check(entries[part.name], saved)
        return entries

    def _on_this_layout(self, saved: Saved, rank: int, entries: dict[str, Any]) -> dict[str, Any]:
        """The layers may have been divided among the ranks in another way when they were saved."""
        keys = {part.name: set(part.state()) for part in self._modules}
        theirs = {name: set(entries.get(name, {}).get("state") or ()) for name in keys}
        if keys == theirs:
            return entries
        found = stages.find(saved, rank)
        is_staged = len(found) > 1 or self._all_layers is not None
        if not is_staged or (whole := stages.join(found, saved)) is None:
            return entries
        for name, own in keys.items():
            if whole.get(name, {}).get("kind") == "module":
                stored, layers = whole[name]["state"], self._all_layers or ()
                others = {key for key in stored.keys() - own if f"{name}/{key}" in layers}
                whole[name] = stages.cut_module(whole[name], others)
        for part in self.optimizers:
            if whole.get(part.name, {}).get("kind") == "optimizer":
                whole[part.name] = stages.cut_optimizer(whole[part.name], {*part.names.values()})
        return whole

    def read(self, saved: Saved, rank: int, size: int) -> None:
        is_new = rank >= saved.world_size
        entries = self.check(saved, 0 if is_new else rank)
        parts = [part for part in self._parts if part.name in entries]
        if self.reads_only_tensors:
            parts = [part for part in parts if part in self._with_tensors()]
        else:
            self._compare(saved, entries, rank, size)
        for optimizer in self.optimizers:
            if optimizer in parts:
                optimizer.join_parameters(entries[optimizer.name], saved)
        self._survey()
        for part in (part for part in parts if part is not self.random):
            part.read(entries[part.name], saved)
        if self.reads_only_tensors:
            return
        self.notes = [
            note
            for name, one in self._built().items()
            for note in one.apply(entries[name].get("settings"))
        ]
        # A new rank keeps its own generators, or it would draw just what rank 0 draws.
        if not is_new:
            self.random.read(entries[self.random.name], saved)

    def _compare(self, saved: Saved, entries: dict[str, Any], rank: int, size: int) -> None:
        names = [part.name for part in self._parts]
        extra = [name for name in entries if name not in names and not name.startswith("dtrain/")]
        if rank == 0 and extra:
            warn(f"{saved.name} also has {list_some(extra)}, which nothing here tracks")
        if size == saved.world_size:
            return
        found = stages.find(saved, 0)
        is_joined = len(found) > 1 and stages.join(found, saved) is not None
        parts = [
            one for one in self._parts if not (is_joined and one.kind in ("module", "optimizer"))
        ]
        for other in range(rank or size, saved.world_size, size):
            theirs, first = saved.entries(other, keeps=False) or {}, saved.entries(0) or {}
            for part in parts:
                if part.name in theirs.keys() & first.keys():
                    part.compare(theirs[part.name], first[part.name], saved)

    def begin(self) -> None:
        """A collective, which follows `read`."""
        put_back = self.random.bookmark()
        for part in self._parts:
            part.begin()
        put_back()
        xla.end_step()

    def bookmark(self, keeps_settings: bool = False) -> Callable[[], object]:
        """With `keeps_settings`, a new rate stays unless a scheduler has moved too."""
        bookmarks = [(part, part.bookmark()) for part in self._parts]
        progress = [one.progress() for one in self._built().values()]

        def put_back() -> None:
            has_moved = progress != [one.progress() for one in self._built().values()]
            for part, put_back_part in bookmarks:
                if (
                    has_moved
                    or not keeps_settings
                    or part not in (*self.optimizers, *self._engines)
                ):
                    put_back_part()

        return put_back

    def bookmark_draws(self) -> Callable[[], object]:
        """For the generators and the loaders alone."""
        bookmarks = [part.bookmark() for part in (*self.loaders, self.untracked, self.random)]
        return lambda: [put_back() for put_back in bookmarks]

    def let_go(self) -> None:
        for part in self._parts:
            part.let_go()

    def _with_tensors(self) -> list[Part]:
        plain = [part for part in self._others if part.kind == "object" and not part.is_optional]
        large = (one for one in plain if one.may_be_large)
        return [*self._modules, *self.optimizers, *self._engines, *large]

    def live_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Those that must stay finite, without a call that would move or gather them."""
        for module in self._modules:
            yield from ((f"{module.name}/{key}", one) for key, one in module.checked_tensors())
        for part in self.optimizers:
            found = (*part.parameters(), *part.tensors())
            yield from ((f"{part.name}/{at}", one) for at, one in enumerate(found))

    def fingerprints(self) -> list[int]:
        """Of the tensors that a bookmark does not put back."""
        found = [one for part in self._modules for one in part.state().values()]
        for optimizer in self.optimizers:
            found += [*optimizer.loose, *optimizer.tensors()]
        for part in self._with_tensors()[len(self._modules) + len(self.optimizers) :]:
            capture = Capture(0, 1, divides=False)
            part.capture(capture)
            found += [one for one in capture.tensors if not is_small(one)]
        whole = (one for one in found if isinstance(one, torch.Tensor))
        return [_fingerprint_of(leaf) for one in whole for leaf in subclasses.leaves_of(one)]


def _fingerprint_of(tensor: torch.Tensor) -> int:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_sparse:
        return 0
    part = tensor.detach()
    if part.is_cuda:
        return int(fingerprint(part))
    part = part.cpu().contiguous()
    return int(_native.library.dtrain_fingerprint(part.data_ptr(), part.nbytes))
