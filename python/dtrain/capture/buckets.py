"""Gives a restarted DistributedDataParallel the buckets that it had.

DDP sums its first step in provisional buckets, and then forms them anew in the order in which the
gradients came. With three ranks or more, a number's place in its bucket decides in which order the
ranks' values are added. So the first step after a restart would round differently.
"""

from __future__ import annotations

from typing import Any

import torch

from dtrain import _private


def _matters(ddp: Any, has_hook: bool) -> bool:
    # With either option the buckets stay, or cannot be formed without a real step.
    if ddp.find_unused_parameters or ddp.static_graph or not hasattr(ddp, "reducer"):
        return False
    # A hook keeps its state by bucket.
    return has_hook or bool(ddp.process_group.size() > 2)


def _rebuild(ddp: Any) -> None:
    _private.has_rebuilt_buckets.set(
        ddp, _private.rebuild_buckets(ddp)() or _private.has_rebuilt_buckets(ddp)
    )


def find_order(ddp: Any, has_hook: bool) -> list[int] | None:
    """The parameters' numbers, bucket by bucket, once a step has settled them. A collective."""
    if not _matters(ddp, has_hook):
        return None
    _rebuild(ddp)
    if not _private.has_rebuilt_buckets(ddp):
        return None
    numbers = {id(one): at for at, one in enumerate(_private.reducer_parameters(ddp)()[0])}
    buckets = _private.empty_buckets(ddp)()
    order = [numbers.get(id(one), -1) for bucket in buckets for one in bucket.parameters()]
    return None if -1 in order else order


def impose_order(ddp: Any, order: list[int], has_hook: bool) -> None:
    """Lets DDP see a backward pass whose gradients are zero and come in `order`. A collective."""
    parameters, are_sparse = _private.reducer_parameters(ddp)()
    # An optimizer that runs within the pass would take it for a real one.
    is_watched = any(_private.backward_optimizers.get(one) for one in parameters)
    is_possible = sorted(order) == list(range(len(parameters))) and not any(are_sparse)
    if (
        not _matters(ddp, has_hook)
        or _private.has_rebuilt_buckets(ddp)
        or is_watched
        or not is_possible
    ):
        return

    def announce_gradients(_: torch.Tensor) -> None:
        for number in order:
            _private.announce_gradient(ddp)(number)

    with torch.enable_grad():
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        # The reducer ends its work in a callback, which only a running backward pass can take.
        trigger = torch.zeros((), requires_grad=True, device="cpu")
        trigger.register_hook(announce_gradients)
        trigger.backward()
    for parameter in parameters:
        parameter.grad = None
    _rebuild(ddp)
