"""Gives a restarted DistributedDataParallel the buckets that it had.

DDP sums its first step in provisional buckets, and then forms them anew in the order in which the
gradients came. With three ranks or more, a number's place in its bucket decides in which order the
ranks' values are added. So the first step after a restart would round differently.
"""

from __future__ import annotations

from typing import Any

import torch


def _matters(ddp: Any) -> bool:
    # With either option the buckets stay, or cannot be formed without a real step.
    if ddp.find_unused_parameters or ddp.static_graph or not hasattr(ddp, "reducer"):
        return False
    return bool(ddp.process_group.size() > 2)


def _rebuild(ddp: Any) -> None:
    ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets() or ddp._has_rebuilt_buckets


def find_order(ddp: Any) -> list[int] | None:
    """The parameters' numbers, bucket by bucket, once a step has settled them. A collective."""
    if not _matters(ddp):
        return None
    _rebuild(ddp)
    if not ddp._has_rebuilt_buckets:
        return None
    numbers = {id(one): at for at, one in enumerate(ddp._build_params_for_reducer()[0])}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    order = [numbers.get(id(one), -1) for bucket in buckets for one in bucket.parameters()]
    return None if -1 in order else order


def impose_order(ddp: Any, order: list[int]) -> None:
    """Lets DDP see a backward pass whose gradients are zero and come in `order`. A collective."""
    parameters, are_sparse = ddp._build_params_for_reducer()
    # A hook with state, or an optimizer that runs within the pass, would take it for a real one.
    is_watched = any(hasattr(one, "_in_backward_optimizers") for one in parameters) or any(
        state is not None and not isinstance(state, torch.distributed.ProcessGroup)
        for _, state in getattr(ddp, "_comm_hooks", [])
    )
    is_possible = sorted(order) == list(range(len(parameters))) and not any(are_sparse)
    if not _matters(ddp) or ddp._has_rebuilt_buckets or is_watched or not is_possible:
        return

    def announce_gradients(_: torch.Tensor) -> None:
        for number in order:
            ddp.reducer._autograd_hook(number)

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
