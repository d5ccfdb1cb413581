"""One thing that a Checkpointer tracks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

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
    is_optional = False  # The program has not named it, and an earlier checkpoint may lack it.
    may_be_large = True  # Its bookmark may not have all of its tensors.

    def __init__(self, name: str, owner: Any) -> None:
        self.name = name
        self.owner = owner

    def note_first(self) -> None:
        """It is as the program has built it, and the first restore comes next."""

    def state(self) -> Any:
        return self.owner.state_dict()

    def put(self, state: Any) -> None:
        self.owner.load_state_dict(state)

    def capture(self, capture: Capture) -> dict[str, Any]:
        """Returns its entry in the tree. `dtrain.load` gives what that has under "state"."""
        return {"state": capture.encode_shared(self.name, self.state())}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        """Refuses an entry that does not fit, as far as that shows without changing anything."""

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        """It must make no collective, since other ranks may have met an error by now."""
        state = tree.decode(entry["state"], saved.fetch_in_place, self.state())
        try:
            self.put(state)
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
        """Returns what undoes the small changes that a program makes on its way to a step."""
        state = copy_small(self.state())
        return lambda: self.put(state())

    def let_go(self) -> None:
        """The program has come back to where the restored snapshot was taken."""


def copy_small(value: Any) -> Callable[[], Any]:
    """Returns what gives the value as it is now. Large tensors are not copied."""
    kept: list[torch.Tensor] = []

    def keep(_path: str, tensor: torch.Tensor) -> str:
        kept.append(tensor.detach().clone() if is_small(tensor) else tensor)
        return f"{tree.TAG}{len(kept) - 1}"

    node = tree.encode(value, "", keep)
    return lambda: tree.decode(node, lambda name, _: kept[int(name[1:])])


def is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= 1 << 16)


class FrameworkPart(Part):
    """A framework's own counters. An `is_optional` one is stored apart from the program's names."""

    may_be_large = False

    def __init__(self, name: str, owner: Any, is_optional: bool = False) -> None:
        super().__init__(f"dtrain/{name}" if is_optional else name, owner)
        self.is_optional = is_optional

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """Each rank has its own sums of the loss."""


class Accessors:
    """Gives `state_dict` to what has its state under other names."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object]) -> None:
        self.state_dict = get
        self.load_state_dict = put
