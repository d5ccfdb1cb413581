"""Batches that do not depend on the number of ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sized
from typing import Any

import torch

from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job


class ShardedSampler(torch.utils.data.Sampler[list[int]]):
    """Cuts each epoch into global batches, and gives this rank its part of each.

        loader = DataLoader(data, batch_sampler=dtrain.ShardedSampler(data, batch_size=256))

    `batch_size` is that of all ranks together. The batches depend only on the seed and the epoch.
    Each pass is the next epoch, unless `set_epoch` names another. A last batch that is not full is
    dropped.

    With `evaluation=True` the samples come in order and each exactly once: none is dropped, and
    none is repeated to even out the ranks. All ranks still get as many batches.
    """

    def __init__(
        self,
        data: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        evaluation: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        own_rank, job_size = place_in_job()
        self.rank = own_rank if rank is None else rank
        self.world_size = job_size if world_size is None else world_size
        self.samples = data if isinstance(data, int) else len(data)
        # Frameworks take an attribute `batch_size` for a rank's own.
        self.global_batch_size = batch_size
        self.shuffle = shuffle and not evaluation
        self.seed = seed
        self.epoch = 0  # Of the next pass.
        self.is_tracked = False
        self._evaluation = evaluation
        self._place: list[int] | None = None  # The epoch and the next batch of the pass under way.
        self._resumes = False
        if not 0 <= self.rank < self.world_size:
            raise ValueError(f"there is no rank {self.rank} among {self.world_size}")
        if batch_size < self.world_size:
            raise ValueError(
                f"batch_size is that of all ranks together, so it must be at least "
                f"{self.world_size}, not {batch_size}"
            )
        if self.samples < (self.world_size if evaluation else batch_size):
            needed = f"{self.world_size} ranks" if evaluation else f"a batch of {batch_size}"
            raise ValueError(f"{self.samples} samples are too few for {needed}")

    def __len__(self) -> int:
        whole, rest = divmod(self.samples, self.global_batch_size)
        # A rest that would leave some rank without a sample joins the batch before it.
        return whole + (self._evaluation and rest >= self.world_size)

    def set_epoch(self, epoch: int) -> None:
        if not (self._resumes and self._place and self._place[0] == epoch):
            self.epoch, self._resumes = epoch, False

    def __iter__(self) -> Iterator[list[int]]:
        if self.is_tracked and "/utils/data/" in sys._getframe(1).f_code.co_filename:
            raise CheckpointError(
                "a DataLoader reads ahead of the training, so give the Checkpointer the DataLoader "
                "in place of its ShardedSampler"
            )
        if not self._resumes:
            self._place = None
        return self._batches()

    def _batches(self) -> Iterator[list[int]]:
        # A loader may ask for several iterators and use one, so the epoch begins only here.
        if self._place is None:
            self._place = [self.epoch, 0]
            self.epoch += 1
        self._resumes = False
        epoch, first = place = self._place
        order = torch.arange(self.samples, device="cpu")
        if self.shuffle:
            generator = torch.Generator().manual_seed(self.seed + epoch)
            order = torch.randperm(self.samples, generator=generator, device="cpu")
        for number in range(first, len(self)):
            begin = number * self.global_batch_size
            takes_rest = self._evaluation and number == len(self) - 1
            end = self.samples if takes_rest else begin + self.global_batch_size
            place[1] = number + 1
            yield order[begin + self.rank : end : self.world_size].tolist()
        self._place = None

    def _sizes(self) -> list[int]:
        return [self.samples, self.global_batch_size, self.seed]

    def state_dict(self) -> dict[str, Any]:
        return {
            "sizes": self._sizes(),
            "epoch": self.epoch,
            "place": self._place and [*self._place],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["sizes"] != self._sizes():
            raise CheckpointError(
                "the ShardedSampler's samples, batch size and seed were {}, {} and {}, and are now "
                "{}, {} and {}".format(*state["sizes"], *self._sizes())
            )
        self.epoch, self._place = state["epoch"], state["place"] and [*state["place"]]
        self._resumes = self._place is not None
