"""Every private name of another library that the package relies on.

Each is checked where it is first needed. A release that has dropped one is then refused, where it
would otherwise be saved or restored wrongly.
"""

from __future__ import annotations

import importlib
from typing import Any

from dtrain._errors import CheckpointError


def _refusal(library: str, name: str) -> CheckpointError:
    return CheckpointError(
        f"this release of {library} has no {name}, which dtrain relies on; use a release of "
        f"{library} that dtrain's manual names, or a later dtrain"
    )


class _Name:
    """Call it with an object to get that attribute of the object."""

    def __init__(self, library: str, path: str) -> None:
        self._library, self._path = library, path
        *self._parents, self._last = path.split(".")

    def _holder(self, owner: Any) -> Any:
        for parent in self._parents:
            owner = getattr(owner, parent)
        return owner

    def __call__(self, owner: Any) -> Any:
        try:
            return getattr(self._holder(owner) if self._parents else owner, self._last)
        except AttributeError:
            raise _refusal(self._library, self._path) from None

    def get(self, owner: Any, default: Any = None) -> Any:
        """For a name that only some objects have."""
        return getattr(owner, self._last, default)

    def set(self, owner: Any, value: Any) -> None:
        self(owner)
        setattr(self._holder(owner), self._last, value)


def _torch(path: str) -> _Name:
    return _Name("PyTorch", path)


local_tensor = _torch("_local_tensor")
dtensor_spec = _torch("_spec")
version_counter = _torch("_version")
sparse_indices = _torch("_indices")
sparse_values = _torch("_values")
foreach_norm = _torch("_foreach_norm")
submodules = _torch("_modules")
COMPILED_MODULE = "_orig_mod"
overlaps_with_ddp = _torch("_overlap_with_ddp")
default_store = _torch("distributed_c10d._get_default_store")
device_types = _torch("_device_types")
backend_of_device = _torch("_get_backend")
backend_timeout = _torch("options._timeout")
inner_schedulers = _torch("_schedulers")
MILESTONES = "_milestones"
step_hooks = _torch("_optimizer_step_post_hooks")

has_rebuilt_buckets = _torch("_has_rebuilt_buckets")
rebuild_buckets = _torch("reducer._rebuild_buckets")
empty_buckets = _torch("reducer._get_zeros_like_grad_buckets")
announce_gradient = _torch("reducer._autograd_hook")
reducer_parameters = _torch("_build_params_for_reducer")
communication_hooks = _torch("_comm_hooks")
backward_optimizers = _torch("_in_backward_optimizers")

loader_iterator = _torch("_iterator")
make_iterator = _torch("_get_iterator")
index_sampler = _torch("_index_sampler")
next_data = _torch("_next_data")
shut_down_workers = _torch("_shutdown_workers")
iterates_for_state = _Name("torchdata", "_initial_iter_for_state_dict")

xla_is_running = _Name("torch_xla", "_XLAC._xla_runtime_is_initialized")
xla_sharding_spec = _Name("torch_xla", "_XLAC._get_xla_sharding_spec")
xla_sharding = _Name("torch_xla", "_XLAC._get_xla_op_sharding")
xla_mark_sharding = _Name("torch_xla", "_XLAC._xla_mark_sharding")
xla_are_pending = _Name("torch_xla", "_XLAC._check_tensor_need_materialization")

callback_metrics = _Name("Lightning", "_logger_connector._callback_metrics")
cluster_environment = _Name("Lightning", "_accelerator_connector.cluster_environment")
checkpoint_connector = _Name("Lightning", "_checkpoint_connector")
data_fetcher = _Name("Lightning", "fit_loop._data_fetcher")
training_loaders = _Name("Lightning", "fit_loop._combined_loader.flattened")
should_accumulate = _Name("Lightning", "fit_loop._should_accumulate")
logged_results = _Name("Lightning", "_results")
wrapped_sampler = _Name("Lightning", "_sampler")
SIGNAL_HANDLERS = "_HandlersCompose"

run_epoch = _Name("Transformers", "_run_epoch")
load_rng_state = _Name("Transformers", "_load_rng_state")
load_optimizer = _Name("Transformers", "_load_optimizer_and_scheduler")
loss_until_log = _Name("Transformers", "_total_loss_scalar")
loss_since_log = _Name("Transformers", "_tr_loss")
last_logged_step = _Name("Transformers", "_globalstep_last_logged")
initial_step = _Name("Transformers", "_initial_global_step")
initial_tokens = _Name("Transformers", "_initial_num_input_tokens_seen")


def _member(library: str, module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise _refusal(library, f"{module}.{name}") from None


def local_shape_and_offset(*arguments: Any) -> Any:
    module = "torch.distributed.tensor._utils"
    return _member("PyTorch", module, "compute_local_shape_and_global_offset")(*arguments)


def _iterators(library: str, module: str, prefix: str, overridden: list[str]) -> list[Any]:
    """The base of a loader's iterators, that without workers, and that with."""
    names = ("Base", "SingleProcess", "MultiProcessing")
    kinds = [_member(library, module, f"{prefix}{name}DataLoaderIter") for name in names]
    known = {name for kind in kinds for name in (*dir(kind), *kind.__init__.__code__.co_names)}
    if missing := [name for name in overridden if name not in known]:
        raise _refusal(library, f"{missing[0]} in its loaders' iterators")
    return kinds


def plain_iterators() -> list[Any]:
    overridden = ["_index_sampler", "_base_seed", "_reset", "_next_data", "_dataset_fetcher"]
    return _iterators("PyTorch", "torch.utils.data.dataloader", "_", overridden)


def stateful_iterators() -> list[Any]:
    module = "torchdata.stateful_dataloader.stateful_dataloader"
    overridden = [
        "_base_seed",
        "_reset",
        "_next_index",
        "_sampler_iter_yielded",
        "_dataset_fetcher",
    ]
    return _iterators("torchdata", module, "_Stateful", overridden)
