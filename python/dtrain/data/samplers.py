"""What is known of a loader's samplers, and the rest of an epoch for another number of ranks."""

from __future__ import annotations

import copy
from typing import Any

from dtrain import _private

# These draw only for a pass's first batch, unless they are given a generator.
_QUIET = {
    *("BatchSampler", "SequentialSampler", "RandomSampler", "SubsetRandomSampler"),
    *("WeightedRandomSampler", "DistributedSampler", "ShardedSampler", "BatchSamplerShard"),
}
_STRIDED = {"DistributedSampler", "DistributedSamplerWrapper", "StatefulDistributedSampler"}
_LIBRARIES = {
    *("torch", "torchdata", "accelerate", "transformers"),
    *("lightning", "pytorch_lightning", "dtrain"),
}


def chain_of(loader: Any) -> list[Any]:
    """The sampler that gives the loader's indices, and those within that."""
    samplers: list[Any] = []
    waiting = [_private.index_sampler(loader)]
    while waiting:
        samplers.append(sampler := waiting.pop())
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        # Lightning hides a sampler in the dataset of a distributed one.
        inner.append(_private.wrapped_sampler.get(getattr(sampler, "dataset", None)))
        known = {*map(id, samplers)}
        waiting += [one for one in inner if one is not None and id(one) not in known]
    return samplers


def known_name(sampler: Any) -> str:
    """The name of a library's class. A program's own class, even a subclass, has none."""
    kind = type(sampler)
    return kind.__name__ if kind.__module__.partition(".")[0] in _LIBRARIES else ""


def may_draw_later(chain: list[Any]) -> bool:
    return any(
        known_name(one) not in _QUIET or getattr(one, "generator", None) is not None
        for one in chain
    )


def _parts(chain: list[Any]) -> tuple[Any, int, int] | None:
    """The batch sampler, the rank and the rank count, if the ranks divide one order."""
    batches, rank, ranks = chain[0], 0, 1
    if known_name(batches) == "BatchSamplerShard" and not batches.split_batches:
        batches, rank, ranks = batches.batch_sampler, batches.process_index, batches.num_processes
    if known_name(batches) != "BatchSampler":
        return None
    if known_name(batches.sampler) in _STRIDED:
        return (batches, batches.sampler.rank, batches.sampler.num_replicas) if ranks == 1 else None
    # Nothing says which part of the samples a sampler of the program's own gives to a rank.
    return (batches, rank, ranks) if known_name(batches.sampler) else None


def sizes_of(chain: list[Any]) -> list[int] | None:
    """The samples of an epoch, and those of a batch on all ranks together."""
    if (parts := _parts(chain)) is None:
        return None
    batches, _, ranks = parts
    sampler = batches.sampler
    if not hasattr(sampler, "__len__"):
        return None
    samples = len(sampler.dataset if known_name(sampler) in _STRIDED else sampler)
    return [samples, batches.batch_size * ranks]


def _rounds(chain: list[Any], used: int) -> list[tuple[int, int]]:
    """Where each remaining batch of all ranks begins and ends in the epoch's order."""
    parts, sizes = _parts(chain), sizes_of(chain)
    assert parts is not None and sizes is not None
    samples, size = sizes
    rounds = [(at, min(at + size, samples)) for at in range(used, samples, size)]
    rest = rounds[-1][1] - rounds[-1][0] if rounds else size
    if rest < size and parts[0].drop_last:
        rounds.pop()
    elif rest < parts[2] and len(rounds) > 1:
        # A rest that would leave some rank without a sample joins the batch before it.
        rounds[-2:] = [(rounds[-2][0], samples)]
    return rounds


def count_remaining(chain: list[Any], used: int) -> int:
    return len(_rounds(chain, used))


def remaining_batches(chain: list[Any], used: int) -> list[list[Any]]:
    """This rank's part of what follows the first `used` samples of the epoch."""
    parts = _parts(chain)
    assert parts is not None
    batches, rank, ranks = parts
    sampler = batches.sampler
    if known_name(sampler) in _STRIDED:
        sampler = copy.copy(sampler)
        sampler.rank, sampler.num_replicas = 0, 1
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
    order = list(sampler)
    # With fewer samples left than ranks, the others repeat one, as a DistributedSampler would.
    return [
        order[begin + rank : end : ranks] or [order[rank % len(order)]]
        for begin, end in _rounds(chain, used)
    ]
