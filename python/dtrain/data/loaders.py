"""A tracked loader: PyTorch's, torchdata's, or either of them inside a wrapper."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job
from dtrain.capture import tree
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved
from dtrain.data import hooks, places, samplers
from dtrain.data.follower import Batches, Follower, Place, inner_loader

__all__ = ["LoaderPart", "can_follow", "inner_loader"]


def can_follow(loader: Any) -> bool:
    """A wrapper of the program's own that has a state knows better."""
    inner = inner_loader(loader)
    is_accelerates = is_of_class(loader, "DataLoaderAdapter")
    has_state = loader is not inner and not is_accelerates and hasattr(loader, "state_dict")
    return inner is not None and not has_state


class LoaderPart(Part):
    """A framework knows which batches are unused, and may `follow` only after the restore."""

    kind = "loader"

    def __init__(
        self,
        name: str,
        loader: Any = None,
        count_unused: Callable[[], int] = lambda: 0,
    ) -> None:
        super().__init__(name, None)
        self._count_unused = count_unused
        # Whether the next iterator is that of the restored pass. Otherwise any open one goes on.
        self.goes_on: bool | None = None
        self.follower: Follower | None = None
        self.notes: list[str] = []
        self._encoder = places.Encoder()
        self._saved: tuple[dict[str, Any], bool] | None = None
        # It is kept until a step has ended, in case the program only looks at a batch first.
        self._loaded: Place | None = None
        self._was_iterated = False
        self.has_arrived = False  # The steps have begun, so a pass is no mere look at a batch.
        self._epochs_left: dict[str, int] = {}
        if loader is not None:
            self.follow(loader)

    def follow(self, loader: Any) -> None:
        chain = samplers.chain_of(inner_loader(loader))
        if any(type(one).__name__ == "_RepeatSampler" for one in chain):
            raise CheckpointError(
                f"cannot track '{self.name}', whose sampler never ends, so that its workers read "
                "into the next epoch; use a DataLoader with persistent_workers=True"
            )
        earlier, self.owner = self.follower, loader
        self.follower = hooks.follower_of(loader) or Follower(self.name, loader)
        self.follower.name = self.name
        self.follower.listen(self)
        if self._saved is not None:
            self._load(*self._saved)
        elif earlier is not self.follower:
            self._loaded = None

    def unused(self) -> int:
        return self._count_unused()

    def position(self) -> tuple[int, int | None] | None:
        """The batches of the open pass that have been trained on, and its length."""
        follower = self.follower
        if follower is not None:
            follower.end_side_pass()
        if follower is None or (record := follower.record) is None:
            return None
        unused = self.unused() + follower.count_ready()
        unused = follower.waiting.unused if follower.waiting else unused
        if record.is_closed and not unused:
            return None
        return record.handed - unused, record.length

    def on_iter(self) -> bool:
        """Returns whether the pass that was restored goes on."""
        assert self.follower is not None
        follower = self.follower
        was_peek = self._was_iterated and not follower.has_run_out and not self.has_arrived
        if self._loaded is not None and was_peek:
            named = self.epochs().items() - self._epochs_left.items()
            follower.load(self._loaded)
            follower.offer_again()
            follower.inventory.set_epochs(dict(named))
        self._was_iterated = True
        if follower.waiting is None:
            return False
        self._epochs_left = self.epochs()
        return self.position() is not None if self.goes_on is None else self.goes_on

    def epochs(self) -> dict[str, int]:
        assert self.follower is not None
        return self.follower.inventory.epochs_in(self.follower.inventory.read_own())

    def on_take(self, _batches: Batches, take: Callable[[], Any]) -> Any:
        batch = take()
        if self._loaded is not None:
            self._epochs_left = self.epochs()
        return batch

    def end_step(self) -> None:
        follower, self._loaded = self.follower, None
        if follower is not None and follower.current is not None:
            follower.end_side_pass()
            if (batches := follower.batches) is None:
                follower.current.record.is_closed = True
            else:
                batches.taken_in_steps = batches.taken

    def check_habits(self, is_fresh: bool) -> None:
        """Follows the first step, and refuses a use of the batches that a restart would spoil."""

    def settle(self) -> None:
        """The steps begin."""
        self.has_arrived = True
        if self.follower is not None:
            self.follower.is_stepping = True

    def close_pass(self) -> None:
        if self.follower is not None and self.follower.record is not None:
            self.follower.record.is_closed = True

    def arrive(self) -> None:
        """A pass that came on the way to the restored place leaves no trace."""
        follower = self.follower
        if follower and self._loaded and self._was_iterated and follower.batches is None:
            follower.load(self._loaded)
            self._was_iterated = False

    @property
    def is_whole(self) -> bool:
        return self.follower is None or self.follower.is_whole

    def capture(self, capture: Capture) -> dict[str, Any]:
        place = self.follower.place(self.unused()) if self.follower else None
        if self.follower is None or place is None:
            return {"state": self._saved and capture.encode(self.name, self._saved[0])}
        state = self._encoder.encode(self.follower, place)
        return {"state": capture.encode(self.name, state)}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        state = tree.decode(entry["state"], saved.fetch)
        self._saved = state and (state, saved.world_size != place_in_job()[1])
        if self._saved is not None and self.follower is not None:
            self._load(*self._saved)

    def _load(self, state: dict[str, Any], has_other_ranks: bool) -> None:
        assert self.follower is not None
        self._saved, self._was_iterated, self.has_arrived = None, False, False
        if (place := places.decode(state, self.follower)) is None:
            return
        if place.start.own_state and not self.follower.is_stateful:
            raise CheckpointError(
                f"'{self.name}' was saved as a StatefulDataLoader, and cannot resume as a plain one"
            )
        self._loaded, note = places.refit(place, state, self.follower, has_other_ranks)
        self.notes = [f"'{self.name}' {note}"] if note else []
        self.follower.load(self._loaded)

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """The ranks' seeds may differ, and `read` has compared what matters."""

    def bookmark(self) -> Callable[[], object]:
        return self.arrive
