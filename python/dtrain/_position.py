"""Where a loop of the program's own is, beyond its step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtrain._ranks import place_in_job
from dtrain.capture import tree
from dtrain.capture.part import Part
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved


class Position(Part):
    kind = "position"
    is_optional = True

    def __init__(self) -> None:
        super().__init__("dtrain/position", None)
        self.epoch: int | None = None  # That of `epochs` which is under way, or else the next.
        # The loader whose `for` the snapshot is in. A restart gets there through the epoch's top.
        self.loader: str | None = None
        self.random: Any = None  # The generators at that top.
        self.sets_rates = False  # The code between that pass and the last has changed a setting.

    def capture(self, capture: Capture) -> dict[str, Any]:
        state = {key: getattr(self, key) for key in ("epoch", "loader", "random", "sets_rates")}
        return {"state": capture.encode(self.name, state)}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        vars(self).update(tree.decode(entry["state"], saved.fetch))
        if place_in_job()[0] >= saved.world_size:
            self.random = None

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """Only the generators differ."""

    def bookmark(self) -> Callable[[], object]:
        return lambda: None
