"""The global generators of Python, NumPy and PyTorch."""

from __future__ import annotations

import array
import random
import sys
from typing import Any

import torch

from dtrain.capture import xla
from dtrain.capture.part import Part
from dtrain.capture.saved import Saved


def get_state() -> dict[str, Any]:
    """Of the generators on the CPU."""
    version, words, gaussian = random.getstate()
    state = {
        "python": [version, array.array("I", words).tobytes(), gaussian],
        "torch": torch.get_rng_state(),
    }
    if "numpy.random" in sys.modules:
        state["numpy"] = sys.modules["numpy.random"].get_state(legacy=False)
    return state


def set_state(state: dict[str, Any]) -> None:
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(array.array("I", words)), gaussian))
    torch.set_rng_state(state["torch"])
    if "numpy" in state:
        import numpy

        numpy.random.set_state(state["numpy"])


class _Generators:
    def state_dict(self) -> dict[str, Any]:
        state = get_state()
        if torch.cuda.is_initialized():
            state["cuda"] = torch.cuda.get_rng_state()
        if torch_xla := xla.running():
            state["xla"] = torch_xla.core.xla_model.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        set_state(state)
        if "cuda" in state and torch.cuda.is_available():
            torch.cuda.set_rng_state(state["cuda"])
        if "xla" in state and (torch_xla := xla.running()):
            torch_xla.core.xla_model.set_rng_state(state["xla"])


class RandomStates(Part):
    kind = "random"

    def __init__(self) -> None:
        super().__init__("dtrain/random", _Generators())

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """They are meant to differ."""
