"""Exact, quick recovery for PyTorch training. docs/python/package.md is the manual.

Each name is loaded when it is first used, so importing this package does not import PyTorch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from dtrain._errors import CheckpointError, LostRankError, NonFiniteError

if TYPE_CHECKING:
    from dtrain import integrations
    from dtrain._checkpointer import Checkpointer
    from dtrain._dcp import StorageReader
    from dtrain._load import load
    from dtrain._metrics import log
    from dtrain._sampler import ShardedSampler
    from dtrain.capture.values import variables

__all__ = [
    "CheckpointError",
    "Checkpointer",
    "LostRankError",
    "NonFiniteError",
    "ShardedSampler",
    "StorageReader",
    "integrations",
    "load",
    "log",
    "variables",
]

_MODULES = {
    "Checkpointer": "_checkpointer",
    "ShardedSampler": "_sampler",
    "StorageReader": "_dcp",
    "load": "_load",
    "log": "_metrics",
    "variables": "capture.values",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "integrations":
            return importlib.import_module("dtrain.integrations")
        if name not in _MODULES:
            raise AttributeError(f"module 'dtrain' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"dtrain.{_MODULES[name]}"), name)
        return value
