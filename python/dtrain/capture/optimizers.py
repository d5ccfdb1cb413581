"""Optimizers. Their state is stored by the parameters' names, so it fits any way of sharding."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture import tensors, tree
from dtrain.capture.modules import list_some
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import OWN, Capture, Holders, Rules
from dtrain.capture.saved import Saved
from dtrain.capture.settings import unwrapped


def state_of_all_ranks(name: str, saved: Saved) -> dict[str, Any]:
    """Under ZeRO each rank's tree has only the parameters that it updated."""
    trees = (saved.entries(rank) or {} for rank in range(saved.world_size))
    states = (one[name]["state"]["state"] for one in trees if name in one)
    return {key: node for state in states for key, node in state.items()}


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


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
        state = {}
        for key, values in local["state"].items():
            name, rules = f"{key}", OWN
            if key in parameters:
                name, rules = self.names[id(parameters[key])], self.rules[id(parameters[key])]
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
        return {"state": whole, "class": self._class, "is_shared_out": is_shared_out}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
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
        if entry["class"] != self._class:
            raise saved.refusal(f"'{self.name}' is {entry['class']} there and {self._class} here")

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        stored = dict(entry["state"])
        nodes, stored_groups = stored.pop("state"), stored.pop("param_groups")
        local = self._local.state_dict()
        parameters = self._numbered(local)
        wanted = {self.names[id(one)] for one in parameters.values()}
        if entry["is_shared_out"] and not wanted <= nodes.keys():
            nodes = state_of_all_ranks(self.name, saved)

        state = {
            key: tree.decode(nodes[name], _fetcher(saved, parameter))
            for key, parameter in parameters.items()
            if (name := self.names[id(parameter)]) in nodes
        }
        # Some optimizers keep state under keys that are not parameters.
        for key in nodes.keys() - self.names.values():
            state[key] = tree.decode(nodes[key], saved.fetch)
        settings = [tree.decode(_settings_of(one), saved.fetch) for one in stored_groups]
        groups = [{**ours, **theirs} for ours, theirs in zip(local["param_groups"], settings)]
        others = tree.decode(stored, saved.fetch, local)
        self._local.load_state_dict({"state": state, "param_groups": groups, **others})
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
            group.update(values)

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        if (
            not entry["is_shared_out"]
            and entry["state"]["state"].keys() != first["state"]["state"].keys()
        ):
            raise saved.refusal(
                f"each of the {saved.world_size} ranks that saved '{self.name}' had state for "
                "other parameters, so resume it on as many"
            )

    def bookmark(self) -> Callable[[], object]:
        settings = copy.deepcopy([_settings_of(one) for one in self.owner.param_groups])
        return lambda: self._put_settings(settings)


def _fetcher(saved: Saved, parameter: torch.Tensor) -> tree.Fetch:
    """A fresh optimizer has no state to load into, so its tensors are modelled on the parameter."""

    def fetch(node: Any, _live: Any) -> torch.Tensor:
        stored = saved.stored(node)
        if stored.shape == parameter.shape and stored.shape:
            return saved.fetch(node, parameter.detach())
        cuts = node.get("cuts") if type(node) is dict else None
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
