"""One thing that a Checkpointer tracks."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from dtrain._errors import CheckpointError, warn
from dtrain.capture import tree
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved


def is_of_class(value: object, name: str) -> bool:
    """For classes whose modules are slow to import, or may not be installed."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


class Part:
    """Anything with `state_dict`, which each rank keeps for itself. Subclasses know more."""

    kind = "object"

    def __init__(self, name: str, owner: Any) -> None:
        self.name = name
        self.owner = owner

    def capture(self, capture: Capture) -> dict[str, Any]:
        """Returns its entry in the tree. `dtrain.load` gives what that has under "state"."""
        return {"state": capture.encode(self.name, self.owner.state_dict())}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        """Refuses an entry that does not fit, as far as that shows without changing anything."""

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        """It must make no collective, since other ranks may have met an error by now."""
        state = tree.decode(entry["state"], saved.fetch, self.owner.state_dict())
        try:
            self.owner.load_state_dict(state)
        except (KeyError, ValueError, RuntimeError) as error:
            if isinstance(error, CheckpointError):
                raise
            raise saved.refusal(
                f"'{self.name}' raised {error!r} when it loaded its state"
            ) from None

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """The rank count has changed, so it matters if a rank's entry differs from rank 0's."""
        if not saved.are_equal(entry["state"], first["state"]):
            warn(
                f"'{self.name}' differs among the {saved.world_size} ranks that saved it. Each "
                "rank takes its own, a new rank takes rank 0's, and any other is left out"
            )

    def begin(self) -> None:
        """Every rank has read its state, or has found that there is none."""

    def bookmark(self) -> Callable[[], object]:
        """Returns what undoes the small changes that a framework makes on its way to a step."""
        state = copy.deepcopy(self.owner.state_dict())
        return lambda: self.owner.load_state_dict(state)


class Accessors:
    """Gives `state_dict` to what has its state under other names."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.state_dict = get
        self.load_state_dict = put
