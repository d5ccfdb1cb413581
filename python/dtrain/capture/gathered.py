"""FSDP2 keeps some parameters gathered after an evaluation, and `state_dict` shards them again.

A program can tell, since `model.zero_grad()` then misses their gradients. So they are gathered
anew.
"""

from __future__ import annotations

from typing import Any

import torch

from dtrain.capture.part import is_of_class


class Gathered:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.units: list[Any] = []
        self.numbers: set[int] = set()  # Of the units that the program had left gathered.

    def find_units(self) -> None:
        self.units = [one for one in self._module.modules() if is_of_class(one, "FSDPModule")]

    def state_dict(self) -> dict[str, Any]:
        """The module's own, with its shards."""
        before = {*self._module.parameters()} if self.units else set()
        state: dict[str, Any] = self._module.state_dict(keep_vars=True)
        swapped = {*self._module.parameters()} - before if self.units else set()
        # An inner unit comes after the one that holds it, and has the first claim to a parameter.
        for number in reversed(range(len(self.units))) if swapped else ():
            if own := swapped.intersection(self.units[number].parameters()):
                swapped -= own
                self.numbers.add(number)
        return state

    def gather(self) -> None:
        """A collective of each unit's ranks."""
        for number in sorted(self.numbers.intersection(range(len(self.units)))):
            self.units[number].unshard()
        self.numbers = set()
