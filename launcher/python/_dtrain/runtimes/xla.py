"""Runs torch_xla's own ways of starting processes on the job's ranks.

With a rank for each chip, `torch_xla.launch` and `xmp.spawn` start nothing: the rank is the process
that they would have started. With one rank on a node of several chips, they spawn as usual.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from _dtrain import harmless, rank
from _dtrain.probe import world

COLLECTIVES = ("all_gather", "all_reduce", "all_to_all", "reduce_gradients", "reduce_scatter")
ON_THE_CPU = (
    "XLA's CPU runtime has no collectives between processes. Start one rank and use SPMD with "
    "--env CPU_NUM_DEVICES=N, or sum over a Gloo group"
)
ON_A_TPU = (
    "Give --nproc-per-node auto and every host of the slice, and use torch_xla.launch, xmp.spawn "
    "or SPMD before any device"
)


def _look(xla: Any) -> None:
    if xla._XLAC._xla_runtime_is_initialized():
        remedy = ON_THE_CPU if xla.runtime.device_type() == "CPU" else ON_A_TPU
        world.check("torch_xla", xla.runtime.process_count(), remedy)


def _watch_collectives(xla: Any) -> None:
    """Each is put back at the first call of any, so that torch.compile meets nothing of ours."""
    model = xla.core.xla_model
    originals = {name: getattr(model, name) for name in COLLECTIVES}

    def watched(original: Any) -> Any:
        @functools.wraps(original)
        def collective(*arguments: object, **options: object) -> object:
            if not sys.modules["torch"].compiler.is_compiling() and originals:
                with harmless:
                    vars(model).update(
                        {k: v for k, v in originals.items() if getattr(model, k) is ours[k]}
                    )
                    originals.clear()
                    _look(xla)
            return original(*arguments, **options)

        return collective

    ours = {name: watched(original) for name, original in originals.items()}
    vars(model).update(ours)


@contextlib.contextmanager
def _as_under_python() -> Iterator[None]:
    """With this variable, a spawned process would take itself for its node's only one."""
    run_id = os.environ.pop("TORCHELASTIC_RUN_ID", None)
    try:
        yield
    finally:
        if run_id is not None:
            os.environ["TORCHELASTIC_RUN_ID"] = run_id


def _run_here(xla: Any, function: Callable[[], object]) -> Any:
    pjrt = xla._internal.pjrt
    place = [int(rank.launch_variables[name]) for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    pjrt.initialize_multiprocess(*place)
    if xla.runtime.addressable_device_count() > 1:
        return pjrt._run_thread_per_device(*place, function, lambda *_: None)
    # torch_xla would take a thread even for one device, and then signals would not reach it.
    xla.runtime._init_world_size_ordinal()
    return {xla.runtime.global_ordinal(): function()}


def _watch_starters(xla: Any) -> None:
    pjrt, launch = xla._internal.pjrt, xla.launch
    spawn_processes = pjrt.run_multiprocess
    is_only_rank = rank.launch_variables["LOCAL_WORLD_SIZE"] == "1"

    @functools.wraps(spawn_processes)
    def run_multiprocess(
        fn: Any, *arguments: object, start_method: str = "spawn", **options: object
    ) -> object:
        if not is_only_rank:
            return _run_here(xla, functools.partial(fn, *arguments, **options))
        with _as_under_python():
            return spawn_processes(fn, *arguments, start_method=start_method, **options)

    @functools.wraps(launch)
    def launch_on_ranks(
        fn: Any, args: Any = (), start_method: str = "spawn", debug_single_process: bool = False
    ) -> None:
        # On the CPU there is nothing to arrange, and torch_xla already calls the function in place.
        if debug_single_process or xla.runtime.is_spmd() or xla.runtime.device_type() == "CPU":
            launch(fn, args, start_method, debug_single_process)
        else:
            pjrt.spawn(fn, None, start_method, args)

    pjrt.run_multiprocess = run_multiprocess
    xla.launch = xla.torch_xla.launch = launch_on_ranks


def install(xla: Any) -> None:
    world.doubt(lambda: _look(xla))
    if world.job_size() > 1:
        _watch_collectives(xla)
    if world.framework() != "torch":
        _watch_starters(xla)
