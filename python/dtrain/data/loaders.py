"""Data loaders: PyTorch's, torchdata's, and either of them inside Accelerate's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from dtrain import _private
from dtrain._errors import CheckpointError, warn
from dtrain._ranks import place_in_job
from dtrain.capture import tree
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved
from dtrain.data.plain_loader import PlainLoader, length_of

if TYPE_CHECKING:
    from dtrain.data.stateful_loader import StatefulLoader


def can_follow(loader: Any) -> bool:
    if is_of_class(loader, "DataLoaderShard"):
        loader = loader.base_dataloader
    # Accelerate's loaders pass for a DataLoader with `isinstance`.
    kind: Any = type(loader)
    if not issubclass(kind, DataLoader):
        return False
    maker = _private.make_iterator(kind).__qualname__.partition(".")[0]
    return maker in ("DataLoader", "StatefulDataLoader")


class LoaderPart(Part):
    kind = "loader"

    def __init__(
        self,
        name: str,
        loader: Any = None,
        reads_ahead: int = 0,
        count_unused: Callable[[], int] = lambda: 0,
        ends_passes: bool = True,
    ) -> None:
        """A framework may `follow` the loader later, even after the restore.

        It may hold up to `reads_ahead` batches that it has not trained on, and `count_unused` says
        how many those are now.
        """
        super().__init__(name, None)
        self._reads_ahead, self._count_unused = reads_ahead, count_unused
        self._ends_passes = ends_passes
        self.follower: PlainLoader | StatefulLoader | None = None
        self._shard: Any = None
        self._waiting: dict[str, Any] | None = None
        self.resumes_exactly = False
        self._warns_if_idle = loader is not None and not reads_ahead
        if loader is not None:
            self.follow(loader)

    def follow(self, loader: Any) -> None:
        self._shard = loader if is_of_class(loader, "DataLoaderShard") else None
        self.owner = loader if self._shard is None else loader.base_dataloader
        # Accelerate's loader stays one batch ahead of what it gives.
        reads_ahead = self._reads_ahead + (self._shard is not None)
        if is_of_class(self.owner, "StatefulDataLoader"):
            from dtrain.data.stateful_loader import StatefulLoader

            self.follower = StatefulLoader(self.owner, reads_ahead)
        else:
            self.follower = PlainLoader(self.name, self.owner, reads_ahead, self._ends_passes)
        if self._waiting is not None:
            self._load(self._waiting)
            self.begin()

    def forget_place(self) -> None:
        """The framework finds its own way through this pass, with another loader."""
        self.follow(self.owner if self._shard is None else self._shard)

    def _settings(self) -> dict[str, Any]:
        is_stateful = not isinstance(self.follower, PlainLoader)
        return {"stateful_workers": self.owner.num_workers if is_stateful else None}

    def capture(self, capture: Capture) -> dict[str, Any]:
        if self.follower is None:
            return {"state": None}
        if self._warns_if_idle and not self.follower.has_begun:
            warn(
                f"'{self.name}' has given no batch since the Checkpointer began to track it, so "
                "its place is not saved; make the Checkpointer before you iterate over the loader"
            )
        self._warns_if_idle = False
        unused, shard = self._count_unused(), self._shard
        state: dict[str, Any] = {"length": length_of(self.owner), **self._settings()}
        if shard is not None:
            is_open = shard in shard.gradient_state.dataloader_references
            unused += is_open and not shard.end_of_dataloader
            state["next_epoch"] = shard.iteration + (is_open and not unused)
        state["place"] = self.follower.state(unused)
        return {"state": capture.encode(self.name, state)}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        self._waiting = tree.decode(entry["state"], saved.fetch)
        if self._waiting is not None and saved.world_size != place_in_job()[1]:
            # Each rank now has other samples of a batch, which is no sign of another order.
            self._waiting["place"].pop("first_indices", None)
        if self._waiting is not None and self.follower is not None:
            self._load(self._waiting)

    def _load(self, state: dict[str, Any]) -> None:
        assert self.follower is not None
        self._waiting = None
        workers = state["stateful_workers"], self._settings()["stateful_workers"]
        if workers[0] != workers[1]:
            was, now = (
                "a plain DataLoader"
                if count is None
                else f"a StatefulDataLoader of {count} workers"
                for count in workers
            )
            raise CheckpointError(f"'{self.name}' was saved as {was}, and cannot resume as {now}")
        if state["length"] != length_of(self.owner):
            warn(
                f"'{self.name}' had {state['length']} batches in an epoch and now has "
                f"{length_of(self.owner)}, so it does not go on with the same ones. With a "
                "dtrain.ShardedSampler they would be the same on any number of ranks"
            )
        self.follower.load(state["place"], state["length"])
        self.resumes_exactly = self.follower.is_resuming and state["length"] == length_of(
            self.owner
        )
        if self._shard is not None and "next_epoch" in state:
            self._shard.iteration = state["next_epoch"]

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        """The ranks' seeds may differ, and `read` has compared what matters."""

    def begin(self) -> None:
        if self.follower is not None:
            self.follower.begin()

    def bookmark(self) -> Callable[[], object]:
        return lambda: None
