"""Gives each batch a seed of its own.

A loader's workers read ahead, so the state of their generators cannot be saved with a step. What a
dataset draws for a batch must follow from that batch's place alone.
"""

from __future__ import annotations

import hashlib
from typing import Any, NamedTuple

from dtrain import _native
from dtrain.capture import generators


def _arrive_in_worker(index: Any, seed: int) -> Any:
    _native.library.dtrain_outlive_stop_signals()
    generators.seed(seed)
    return index


class Seeded(NamedTuple):
    """A batch's indices. A worker that unpickles this seeds itself, and gets the plain indices."""

    indices: Any
    seed: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive_in_worker, (self.indices, self.seed)


def seeded(indices: Any, base_seed: int, passes: int, number: int) -> Seeded:
    """Ranks with one seed draw alike only for the same samples, as tensor parallelism needs."""
    text = repr((base_seed, passes, number, indices)).encode()
    return Seeded(indices, int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little"))


class SeedingFetcher:
    """Does the same for a loader without workers, and leaves the rank's generators as they were."""

    def __init__(self, fetcher: Any) -> None:
        vars(self)["_fetcher"] = fetcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetcher, name, value)

    def fetch(self, batch: Seeded) -> Any:
        with generators.undisturbed():
            generators.seed(batch.seed)
            return self._fetcher.fetch(batch.indices)
