"""Optimizers. Their state is stored by the parameters' names, so it fits any way of sharding."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job
from dtrain.capture import tensors, tree
from dtrain.capture.modules import list_some
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import OWN, Capture, Holders, Rules
from dtrain.capture.saved import Saved, is_wrapper
from dtrain.capture.settings import unwrapped


def state_of_all_ranks(name: str, saved: Saved) -> dict[str, Any]:
    """Under ZeRO each rank's tree has only the parameters that it updated."""
    trees = (saved.entries(rank) or {} for rank in range(saved.world_size))
    states = (one[name]["state"]["state"] for one in trees if name in one)
    return {key: node for state in states for key, node in state.items()}


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _has_plain_tensors(values: Any) -> bool:
    if isinstance(values, (dict, list, tuple)):
        return any(map(_has_plain_tensors, values.values() if isinstance(values, dict) else values))
    return (
        isinstance(values, torch.Tensor) and values.dim() > 0 and not tensors.is_distributed(values)
    )


class OptimizerPart(Part):
    kind = "optimizer"

    def __init__(self, name: str, optimizer: Any) -> None:
        optimizer = unwrapped(optimizer)
        super().__init__(name, optimizer)
        self._is_zero = is_of_class(optimizer, "ZeroRedundancyOptimizer")
        if self._is_zero and _private.overlaps_with_ddp(optimizer):
            raise CheckpointError(f"cannot track '{name}', which has overlap_with_ddp=True")
        self._local = optimizer.optim if self._is_zero else optimizer
        self._class = type(self._local).__name__
        # The Checkpointer sets these, by the parameters' ids.
        self.names: dict[int, str] = {}
        self.rules: dict[int, Rules] = {}
        self._known: dict[str, torch.Tensor] = {}  # All that could join, by the name it would get.
        self.loose: list[torch.Tensor] = []  # Those that only an optimizer has.
        self._first_count = 0
        self._first: set[int] = set()
        self._has_gained = False

    def note_first(self) -> None:
        self._first_count = len(self.parameters())
        self._first = {*map(id, self.parameters())}

    def survey(self, rules: dict[int, Rules], places: dict[int, tuple[str, str, Any]]) -> None:
        """`places` has the module and the key of each tensor of a module, by its id.

        A name begins with its module's only if the parameters come from several modules.
        """
        parameters = self.parameters()
        modules = {places[id(one)][0] for one in parameters if id(one) in places}
        self.rules, self.loose = rules, [one for one in parameters if id(one) not in places]
        self.names = {
            id(one): ".".join(places[id(one)][len(modules) < 2 : 2])
            if id(one) in places
            else f"{at}"
            for at, one in enumerate(parameters)
        }
        self._known = {f"{module}.{key}": one for module, key, one in places.values()}
        self._known.update(
            (key, one) for module, key, one in places.values() if {module} == modules
        )
        self._known.update((self.names[id(one)], one) for one in parameters)

    def tensors(self) -> list[torch.Tensor]:
        states = (one for one in self._local.state.values() if isinstance(one, dict))
        return [one for state in states for one in state.values() if isinstance(one, torch.Tensor)]

    def parameters(self) -> list[torch.Tensor]:
        return [one for group in self.owner.param_groups for one in group["params"]]

    def _numbered(self, state: dict[str, Any]) -> dict[Any, torch.Tensor]:
        """The parameters, by the keys that the local optimizer's state_dict has for them."""
        return {
            key: parameter
            for packed, group in zip(state["param_groups"], self._local.param_groups)
            for key, parameter in zip(packed["params"], group["params"])
        }

    def _is_shared_out(self) -> bool:
        return self._is_zero and self.owner.world_size == torch.distributed.get_world_size()

    def capture(self, capture: Capture) -> dict[str, Any]:
        local = self._local.state_dict()
        parameters = self._numbered(local)
        is_shared_out = self._is_shared_out()
        state, unsharded = {}, []
        for key, values in local["state"].items():
            name, rules = f"{key}", OWN
            if key in parameters:
                name, rules = self.names[id(parameters[key])], self.rules[id(parameters[key])]
                if tensors.is_distributed(parameters[key]) and _has_plain_tensors(values):
                    unsharded.append(name)
            if self._is_zero:
                holders = Holders.ONE_RANK if is_shared_out else Holders.EACH_ITS_OWN
                rules = rules._replace(holders=holders)
            state[name] = capture.encode(f"{self.name}/state/{name}", values, rules)

        packed = self.owner.param_groups if self._is_zero else local["param_groups"]
        groups = capture.encode(f"{self.name}/param_groups", [_settings_of(one) for one in packed])
        for encoded, group in zip(groups, self.owner.param_groups):
            encoded["params"] = [self.names[id(one)] for one in group["params"]]
        others = {
            key: value for key, value in local.items() if key not in ("state", "param_groups")
        }
        whole = {"state": state, "param_groups": groups, **capture.encode(self.name, others)}
        if any(id(one) not in self._first for one in self.loose):
            raise CheckpointError(
                f"a parameter of no tracked module has joined '{self.name}', and a restart could "
                "not find it; make its module before the Checkpointer, and track that"
            )
        loose = {
            (name := self.names[id(one)]): capture.add_shared(
                f"{self.name}/parameters/{name}", one, self.rules[id(one)]
            )
            for one in self.loose
        }
        return {
            "state": whole,
            "class": self._class,
            "is_shared_out": is_shared_out,
            "parameters": loose,
            "first_count": self._first_count,
            "unsharded": unsharded,
        }

    def _joined(self, entry: dict[str, Any]) -> list[list[torch.Tensor]] | None:
        """The saved groups, if they are the program's with parameters that joined in mid-run."""
        own = self.parameters()
        names = [group["params"] for group in entry["state"]["param_groups"]]
        if not 0 <= entry.get("first_count", -1) <= len(own) < sum(map(len, names)):
            return None
        if len(own) != entry["first_count"] and self._first_count != entry["first_count"]:
            return None
        known = self._known
        if not all(name in known for group in names for name in group):
            return None
        groups = [[known[name] for name in group] for group in names]
        for ours, theirs in zip(self.owner.param_groups, groups):
            if not {*map(id, ours["params"])} <= {*map(id, theirs)}:
                return None
        return groups if len(groups) >= len(self.owner.param_groups) else None

    def join_parameters(self, entry: dict[str, Any], saved: Saved) -> None:
        for at, parameters in enumerate(self._joined(entry) or ()):
            self._has_gained = True
            self.owner.add_param_group = self._add_new_group
            if at < len(self.owner.param_groups):
                self.owner.param_groups[at]["params"][:] = parameters
            else:
                stored = _settings_of(entry["state"]["param_groups"][at])
                self.owner.add_param_group(
                    {**tree.decode(stored, saved.fetch), "params": parameters}
                )

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        if entry["class"] != self._class:
            raise saved.refusal(f"'{self.name}' is {entry['class']} there and {self._class} here")
        self._check_cut(entry, saved)
        if self._joined(entry) is not None:
            return
        groups = entry["state"]["param_groups"]
        if len(groups) != len(self.owner.param_groups):
            raise saved.refusal(
                f"'{self.name}' has {len(groups)} parameter groups there and "
                f"{len(self.owner.param_groups)} here"
            )
        for number, (theirs, ours) in enumerate(zip(groups, self.owner.param_groups)):
            there, here = set(theirs["params"]), {self.names[id(one)] for one in ours["params"]}
            if odd := sorted(there - here) or sorted(here - there):
                raise saved.refusal(
                    f"group {number} of '{self.name}' has {list_some(odd)} only "
                    f"{'there' if there - here else 'here'}"
                )
        for parameter in self.loose:
            if node := entry.get("parameters", {}).get(name := self.names[id(parameter)]):
                saved.check(node, parameter, f"{self.name}/parameters/{name}")

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        stored = dict(entry["state"])
        nodes, stored_groups = stored.pop("state"), stored.pop("param_groups")
        local = self._local.state_dict()
        parameters = self._numbered(local)
        wanted = {self.names[id(one)] for one in parameters.values()}
        if entry["is_shared_out"] and not wanted <= nodes.keys():
            nodes = state_of_all_ranks(self.name, saved)

        for parameter in self.loose:
            if node := entry.get("parameters", {}).get(name := self.names[id(parameter)]):
                saved.fill(node, parameter, f"{self.name}/parameters/{name}")
        unsharded = set(entry.get("unsharded", ()))
        state = {
            key: tree.decode(
                nodes[name], _fetcher(saved, parameter, name in unsharded), local["state"].get(key)
            )
            for key, parameter in parameters.items()
            if (name := self.names[id(parameter)]) in nodes
        }
        # Some optimizers keep state under keys that are not parameters.
        for key in nodes.keys() - self.names.values():
            state[key] = tree.decode(nodes[key], saved.fetch)
        settings = [tree.decode(_settings_of(one), saved.fetch) for one in stored_groups]
        groups = [{**ours, **theirs} for ours, theirs in zip(local["param_groups"], settings)]
        others = tree.decode(stored, saved.fetch, local)
        inner = [
            one for one in vars(self._local).values() if isinstance(one, torch.optim.Optimizer)
        ]
        live = [(one, one.state, one.param_groups) for one in (self._local, *inner)]
        self._local.load_state_dict({"state": state, "param_groups": groups, **others})
        for each in live:
            _keep_objects(*each)
        if self._is_zero:
            self._put_settings(settings)
        self._undo_conversions({parameters[key]: state[key] for key in state.keys() & parameters})

    def _undo_conversions(self, loaded: dict[torch.Tensor, Any]) -> None:
        """PyTorch casts state to its parameter's type, which would round a float32 moment."""
        for parameter, values in loaded.items():
            kept = self._local.state[parameter]
            for key, value in values.items() if isinstance(values, dict) else ():
                is_pair = isinstance(value, torch.Tensor) and torch.is_tensor(kept.get(key))
                if is_pair and kept[key].dtype != value.dtype:
                    kept[key] = value.to(kept[key].device)

    def _put_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, values in zip(self.owner.param_groups, settings):
            _update(group, {**group, **values})

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        if (
            not entry["is_shared_out"]
            and entry["state"]["state"].keys() != first["state"]["state"].keys()
        ):
            raise saved.refusal(
                f"each of the {saved.world_size} ranks that saved '{self.name}' had state for "
                "other parameters, so resume it on as many"
            )

    def _check_cut(self, entry: dict[str, Any], saved: Saved) -> None:
        if entry.get("unsharded") and saved.world_size != place_in_job()[1]:
            raise saved.refusal(
                f"each of the {saved.world_size} ranks that saved '{self.name}' had state of its "
                f"own for its shard of {list_some(entry['unsharded'])}, so resume it on as many"
            )

    def bookmark(self) -> Callable[[], object]:
        settings = copy.deepcopy([_settings_of(one) for one in self.owner.param_groups])
        return lambda: self._put_settings(settings)

    def _add_new_group(self, group: dict[str, Any]) -> None:
        """The code that added a group may run again on the way to the restored step."""
        given = group["params"]
        parameters = [given] if isinstance(given, torch.Tensor) else list(given)
        if not {*map(id, parameters)} <= {*map(id, self.parameters())}:
            type(self.owner).add_param_group(self.owner, {**group, "params": parameters})

    def let_go(self) -> None:
        if self._has_gained:
            self._has_gained = False
            vars(self.owner).pop("add_param_group", None)


def has_usual_state(optimizer: Any) -> bool:
    """One that holds others may lay out its state in its own way."""
    optimizer = unwrapped(optimizer)
    is_own = type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
    if not is_own or is_of_class(optimizer, "ZeroRedundancyOptimizer"):
        return True
    return {"state", "param_groups"} <= set(optimizer.state_dict())


def _keep_objects(local: Any, state: Any, groups: list[dict[str, Any]]) -> None:
    """PyTorch makes these anew, while a wrapper or a CUDA graph may hold the old ones."""
    if local.param_groups is not groups:
        for group, loaded in zip(groups, local.param_groups):
            _update(group, loaded)
        local.param_groups = groups
    if local.state is not state:
        for key in state.keys() - local.state.keys():
            del state[key]
        for key, loaded in local.state.items():
            is_pair = isinstance(state.get(key), dict) and isinstance(loaded, dict)
            state[key] = _update(state[key], loaded) if is_pair else loaded
        local.state = state


def _update(live: dict[Any, Any], loaded: dict[Any, Any]) -> dict[Any, Any]:
    """Gives `live` the values of `loaded`, in the tensors that it has where those fit."""
    values = dict(loaded)
    for key, value in loaded.items():
        old: Any = live.get(key)
        is_pair = isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)
        if is_pair and not old.is_sparse and (old.shape, old.dtype) == (value.shape, value.dtype):
            values[key] = old
            if old is not value:
                old.detach().copy_(value)
    live.clear()
    live.update(values)
    return live


def _fetcher(saved: Saved, parameter: torch.Tensor, has_plain_tensors: bool) -> tree.Fetch:
    """A fresh optimizer has no state to load into, so its tensors are modelled on the parameter."""

    def fetch(node: Any, live: Any) -> torch.Tensor:
        stored = saved.stored(node)
        is_there = isinstance(live, torch.Tensor) and not live.is_sparse and not live.is_xla
        if is_there and (live.shape, live.dtype) == (stored.shape, stored.dtype):
            saved.fill(node, live, stored.name)
            return live
        cuts = node.get("cuts") if type(node) is dict else None
        if has_plain_tensors and cuts is None:
            return saved.fetch(node)
        if (stored.shape == parameter.shape and stored.shape) or is_wrapper(node):
            return saved.fetch(node, parameter.detach())
        if not tensors.is_distributed(parameter) or (cuts is None and not stored.shape):
            return saved.fetch(node)
        from torch.distributed.tensor import Replicate, Shard, empty

        mesh = parameter.device_mesh
        if cuts is None or len(cuts) != mesh.ndim:
            cuts = [None] * mesh.ndim
        placements = [Replicate() if cut is None else Shard(cut) for cut in cuts]
        tensor = empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)
        saved.fill(node, tensor, stored.name)
        return tensor

    return fetch
