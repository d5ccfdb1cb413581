"""A loader's batch sampler, and the samplers within that."""

from __future__ import annotations

from typing import Any

import torch

from dtrain import _private


class SamplerChain:
    def __init__(self, loader: Any) -> None:
        self._samplers: list[Any] = []
        waiting = [_private.index_sampler(loader)]
        while waiting:
            self._samplers.append(sampler := waiting.pop())
            inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
            # Lightning hides a sampler in the dataset of a distributed one.
            inner.append(_private.wrapped_sampler.get(getattr(sampler, "dataset", None)))
            waiting += [one for one in inner if one is not None and one not in self._samplers]

    def epochs(self) -> list[int | None]:
        epochs = (getattr(one, "epoch", None) for one in self._samplers)
        return [epoch if type(epoch) is int else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch, now in zip(self._samplers, epochs, self.epochs()):
            if epoch is not None and now is not None and epoch != now:
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
                else:
                    sampler.epoch = epoch

    def generators(self) -> list[torch.Generator]:
        found = (getattr(one, "generator", None) for one in self._samplers)
        return [one for one in found if isinstance(one, torch.Generator)]
