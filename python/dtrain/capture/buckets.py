"""Gives a restarted DistributedDataParallel the buckets that it had.

DDP sums its first step in provisional buckets, and then forms them anew in the order in which the
gradients came. With three ranks or more, a number's place in its bucket decides in which order the
ranks' values are added. So the first step after a restart would round differently.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch

from dtrain import _private

_LAYOUT = "rebuilt_per_bucket_param_indices"


def _matters(ddp: Any, has_hook: bool) -> bool:
    # With that option the buckets stay.
    if (ddp.find_unused_parameters and not ddp.static_graph) or not hasattr(ddp, "reducer"):
        return False
    # A hook keeps its state by bucket.
    return has_hook or bool(ddp.process_group.size() > 2)


def are_unsettled(ddp: Any, has_hook: bool) -> bool:
    """A static graph forms its buckets after two steps, and a restart would count those anew."""
    is_static = ddp.static_graph and _matters(ddp, has_hook)
    return bool(is_static and not _private.has_rebuilt_buckets(ddp))


def _rebuild(ddp: Any) -> None:
    _private.has_rebuilt_buckets.set(
        ddp, _private.rebuild_buckets(ddp)() or _private.has_rebuilt_buckets(ddp)
    )


def find_layout(ddp: Any, has_hook: bool) -> list[list[int]] | None:
    """The parameters' numbers in each bucket, once a step has settled them. A collective."""
    if not _matters(ddp, has_hook):
        return None
    _rebuild(ddp)
    if not _private.has_rebuilt_buckets(ddp):
        return None
    # Its log is the one place that has them, short of allocating all the gradients once more.
    if not (text := _private.logging_data(ddp)().get(_LAYOUT)):
        ddp.logger.set_runtime_stats_and_log()
        text = _private.logging_data(ddp)().get(_LAYOUT)
    return [[int(one) for one in bucket.split()] for bucket in text.split(",")] if text else None


def impose(ddp: Any, order: list[int], sizes: list[int], has_hook: bool) -> list[list[int]] | None:
    """`sizes` count each bucket's parameters. A collective, which returns the layout if it can."""
    parameters, are_sparse = _private.reducer_parameters(ddp)()
    # An optimizer that runs within a backward pass would take ours for a real one.
    is_watched = any(_private.backward_optimizers.get(one) for one in parameters)
    is_possible = sorted(order) == list(range(len(parameters))) and not is_watched
    if not _matters(ddp, has_hook) or _private.has_rebuilt_buckets(ddp) or not is_possible:
        return None
    if not ddp.static_graph and not any(are_sparse):
        _show_backward_pass(ddp, parameters, order)
        return find_layout(ddp, has_hook)
    _reset_gradients(ddp, [one for one, is_sparse in zip(parameters, are_sparse) if not is_sparse])
    numbers = iter(order)
    layout = [list(itertools.islice(numbers, size)) for size in sizes]
    return layout if layout and _private.remake_reducer(ddp, layout) else None


def _show_backward_pass(ddp: Any, parameters: list[torch.Tensor], order: list[int]) -> None:
    """Its gradients are zero, and come in `order`."""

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
    _reset_gradients(ddp, parameters)
    _rebuild(ddp)


def _reset_gradients(ddp: Any, parameters: list[torch.Tensor]) -> None:
    """New buckets take in the gradients that exist, and DDP rounds those in another way."""
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter) if ddp.gradient_as_bucket_view else None
