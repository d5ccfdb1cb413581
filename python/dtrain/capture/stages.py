"""Ranks that hold different layers of one model, as the stages of a pipeline do."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from dtrain.capture.saved import Saved

Entries = dict[str, dict[str, Any]]


def _keys_of(entries: Entries) -> frozenset[tuple[str, str]]:
    modules = ((name, one) for name, one in entries.items() if one["kind"] == "module")
    return frozenset((name, key) for name, one in modules for key in one["state"])


def find(saved: Saved, rank: int) -> list[Entries]:
    """The entries of one rank for each stage, beginning with those of `rank`."""
    own = saved.entries(rank) or {}
    # An earlier release did not say.
    if not any(one.get("is_stage", True) for one in own.values() if one["kind"] == "module"):
        return [own]
    stages = {_keys_of(own): own}
    for other in range(saved.world_size):
        entries = saved.entries(other, keeps=False) or {}
        stages.setdefault(_keys_of(entries), entries)
    return list(stages.values())


def join(stages: list[Entries], saved: Saved) -> Entries | None:
    """None if the stages use one name for different tensors, and so not the whole model's names."""
    whole = dict(stages[0])
    for name, entry in (each for stage in stages[1:] for each in stage.items()):
        ours = whole.setdefault(name, entry)
        if ours is entry or ours["kind"] != entry["kind"]:
            continue
        first, second = ours["state"], entry["state"]
        if entry["kind"] == "module":
            if not all(saved.are_equal(first[key], second[key]) for key in first.keys() & second):
                return None
            grown = [*ours.get("grown", []), *entry.get("grown", [])]
            whole[name] = {**ours, "state": {**first, **second, **first}, "grown": grown}
        elif entry["kind"] == "optimizer":
            whole[name] = {**ours, "state": _join_optimizers(first, second)}
    return whole


def _join_optimizers(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    groups = [dict(one) for one in first["param_groups"]]
    for ours, theirs in zip(groups, second["param_groups"]):
        ours["params"] = list(dict.fromkeys([*ours["params"], *theirs["params"]]))
    groups += second["param_groups"][len(groups) :]
    return {**first, "state": {**second["state"], **first["state"]}, "param_groups": groups}


def cut_module(entry: dict[str, Any], others: Collection[str]) -> dict[str, Any]:
    """Without the keys that only other ranks have now. What went by a layer's number is dropped."""
    state = {key: node for key, node in entry["state"].items() if key not in others}
    grown = [key for key in entry.get("grown", []) if key in state]
    return {"kind": "module", "state": state, "grown": grown, "ddp": []}


def cut_optimizer(entry: dict[str, Any], own: Collection[str]) -> dict[str, Any]:
    whole = entry["state"]
    groups = [
        {**group, "params": [name for name in group["params"] if name in own]}
        for group in whole["param_groups"]
    ]
    state = {name: node for name, node in whole["state"].items() if name in own}
    return {**entry, "state": {**whole, "state": state, "param_groups": groups}, "first_count": -1}
