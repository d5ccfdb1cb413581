"""Every private name of another library that the package relies on.

Each is checked where it is first needed. A release that has dropped one is then refused, where it
would otherwise be saved or restored wrongly.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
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

    @contextlib.contextmanager
    def replaced(self, owner: Any, method: Any) -> Iterator[None]:
        self.set(owner, method)
        try:
            yield
        finally:
            delattr(owner, self._last)


def _torch(path: str) -> _Name:
    return _Name("PyTorch", path)


local_tensor = _torch("_local_tensor")
dtensor_spec = _torch("_spec")
split_tensor = _torch("_split_tensor")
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
count_unjoined = _torch("_get_num_nonjoined_procs")
terminate_join = _torch("_notify_procs_to_terminate")
join_hooks = _torch("_join_hooks")
joinables = _torch("_joinables")
join_config = _torch("_join_config")
own_parameters = _torch("_parameters")
own_buffers = _torch("_buffers")
transient_buffers = _torch("_non_persistent_buffers_set")
metric_defaults = _Name("torchmetrics", "_defaults")
metric_result = _Name("torchmetrics", "_computed")
step_hooks = _torch("_optimizer_step_post_hooks")

has_rebuilt_buckets = _torch("_has_rebuilt_buckets")
rebuild_buckets = _torch("reducer._rebuild_buckets")
logging_data = _torch("_get_ddp_logging_data")
announce_gradient = _torch("reducer._autograd_hook")
reducer_parameters = _torch("_build_params_for_reducer")
communication_hooks = _torch("_comm_hooks")
backward_optimizers = _torch("_in_backward_optimizers")

loader_iterator = _torch("_iterator")
make_iterator = _torch("_get_iterator")
index_sampler = _torch("_index_sampler")
next_index = _torch("_next_index")
yielded = _torch("_num_yielded")
worker_turns = _torch("_worker_queue_idx_cycle")
shared_seed = _torch("_shared_seed")
iterated_dataset = _torch("_dataset")
stream_stage = _Name("datasets", "_ex_iterable")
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
training_results = _Name("Lightning", "fit_loop.epoch_loop._results")
first_loop_iteration = _Name("Lightning", "_logger_connector._first_loop_iter")
metric_updates = _Name("torchmetrics", "_update_count")
last_saved_step = _Name("Lightning", "_last_global_step_saved")
wrapped_sampler = _Name("Lightning", "_sampler")
SIGNAL_HANDLERS = "_HandlersCompose"

accumulation_boundary = _Name("DeepSpeed", "_is_gradient_accumulation_boundary")

event_handlers = _Name("ignite", "_event_handlers")
engine_iterator = _Name("ignite", "_dataloader_iter")

# What TRL's trainers keep from step to step: GRPO's completions, and the sums for the next log.
TRL_STATE = ("_step", "_buffered_inputs", "_metrics", "_total_train_tokens")
run_epoch = _Name("Transformers", "_run_epoch")
load_rng_state = _Name("Transformers", "_load_rng_state")
load_optimizer = _Name("Transformers", "_load_optimizer_and_scheduler")
loss_until_log = _Name("Transformers", "_total_loss_scalar")
loss_since_log = _Name("Transformers", "_tr_loss")
last_logged_step = _Name("Transformers", "_globalstep_last_logged")
initial_step = _Name("Transformers", "_initial_global_step")
initial_tokens = _Name("Transformers", "_initial_num_input_tokens_seen")


def remake_reducer(ddp: Any, layout: list[list[int]]) -> bool:
    """As unpickling does, but with these buckets. It cannot if DDP has a hook written in C++."""
    distributed, hooks = importlib.import_module("torch.distributed"), [*communication_hooks(ddp)]
    is_own_group = ddp.process_group is not distributed.group.WORLD
    if is_own_group or (logging_data(ddp)().get("comm_hook") and not hooks):
        return False
    assign = _torch("_compute_bucket_assignment_by_size")
    own = assign(distributed)
    _torch("_remove_autograd_hooks")(ddp)()
    # DDP takes its buckets in the reverse order.
    assign.set(distributed, lambda *_: (layout[::-1], [ddp.bucket_bytes_cap] * len(layout)))
    try:
        ddp.__setstate__(dict(vars(ddp)))
    finally:
        assign.set(distributed, own)
    communication_hooks(ddp).clear()
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)
    return True


def has_own_loading(root: Any) -> bool:
    """Whether `load_state_dict` would do more than copy each tensor of `state_dict` into itself."""
    base = importlib.import_module("torch.nn").Module
    methods = ("state_dict", "load_state_dict", "_load_from_state_dict", "_save_to_state_dict")
    hooks = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks", "_state_dict_hooks")
    modules = [*root.modules()]
    kinds = {*map(type, modules)}
    if any(getattr(kind, name) is not getattr(base, name) for kind in kinds for name in methods):
        return True
    fields = map(vars, modules)
    return any(one.get(name, name in hooks) for one in fields for name in (*hooks, *methods))


def metric_fields(metric: Any) -> list[str]:
    metric_updates(metric)
    return [*metric_defaults(metric), "_update_count"]


def _member(library: str, module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        raise _refusal(library, f"{module}.{name}") from None


def local_shape_and_offset(*arguments: Any) -> Any:
    module = "torch.distributed.tensor._utils"
    return _member("PyTorch", module, "compute_local_shape_and_global_offset")(*arguments)


@functools.cache
def iterator_class(is_stateful: bool, has_workers: bool) -> Any:
    library, module, prefix = "PyTorch", "torch.utils.data.dataloader", "_"
    if is_stateful:
        library, module = "torchdata", "torchdata.stateful_dataloader.stateful_dataloader"
        prefix = "_Stateful"
    name = f"{prefix}{'MultiProcessing' if has_workers else 'SingleProcess'}DataLoaderIter"
    kind = _member(library, module, name)
    for overridden in ["_next_index", "_next_data", *["_get_data"] * has_workers]:
        _Name(library, overridden)(kind)
    return kind


def fetchers() -> list[Any]:
    module = "torch.utils.data._utils.fetch"
    return [_member("PyTorch", module, f"_{kind}DatasetFetcher") for kind in ("Map", "Iterable")]


@functools.cache
def exception_wrapper() -> Any:
    return _member("PyTorch", "torch._utils", "ExceptionWrapper")


def unfinished(state: dict[str, Any]) -> dict[str, Any]:
    """A state of torchdata's from which it does not begin the next pass by itself."""
    return {**state, "_iterator_finished": False}


def progress_in(state: dict[str, Any]) -> tuple[int, bool]:
    """How many batches torchdata had given, and whether its pass had ended."""
    given = state["_snapshot"]["_snapshot_step"] if "_snapshot" in state else state["_num_yielded"]
    return given, state["_iterator_finished"]


def ended_workers(state: dict[str, Any]) -> list[int]:
    """torchdata would have these begin their part of a stream again."""
    workers = state["_snapshot"]["_worker_snapshots"].values() if "_snapshot" in state else ()
    return [
        one["worker_id"] for one in workers if (one["fetcher_state"] or {}).get("fetcher_ended")
    ]


def count_batch(state: dict[str, Any], workers: int) -> dict[str, Any]:
    """torchdata counts a batch only after the place at which we take its state."""
    state["_steps_since_snapshot" if workers else "_num_yielded"] += 1
    return state


def call_lightning_hooks(package: str, trainer: Any, name: str) -> None:
    for kind in ("callback_hooks", "lightning_module_hook"):
        _member("Lightning", f"{package}.trainer.call", f"_call_{kind}")(trainer, name)


def make_logged_sum(package: str, fields: dict[str, Any], sync: dict[str, Any]) -> Any:
    """What Lightning makes when `self.log` first gets a name."""
    module = f"{package}.trainer.connectors.logger_connector.result"
    meta = _member("Lightning", module, "_Metadata")(**fields)
    meta.sync = _member("Lightning", module, "_Sync")(_should=sync.pop("should"), **sync)
    return _member("Lightning", module, "_ResultMetric")(meta, True)


def dispatch_mode() -> Any:
    return _member("PyTorch", "torch.utils._python_dispatch", "TorchDispatchMode")


def innermost_dispatch_mode() -> Any:
    return _member("PyTorch", "torch.utils._python_dispatch", "_get_current_dispatch_mode")()


@functools.cache
def is_dispatching_subclass(kind: type) -> bool:
    """DTensor tries operators out on fake tensors, which have a mode of their own."""
    plain = _member("PyTorch", "torch", "Tensor").__torch_dispatch__
    return getattr(kind, "__torch_dispatch__", plain) is not plain and kind.__name__ != "FakeTensor"


def written_arguments(operator: Any, given: Any, named: Any) -> tuple[list[Any], list[Any]]:
    """What an operator writes to, and those of them whose old values it does not read."""
    schema, written, overwritten = _torch("_schema")(operator), [], []
    fills = schema.name.endswith(("copy_", "::fill_", "zero_"))
    for at, argument in enumerate(schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            written.append(given[at] if at < len(given) else named.get(argument.name))
            overwritten += written[-1:] * (fills or argument.kwarg_only)
    return written, overwritten


def graph_task() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return int(_member("PyTorch", "torch._C", "_current_graph_task_id")())


def running_node() -> Any:
    return _member("PyTorch", "torch._C", "_current_autograd_node")()


def latest_node() -> int:
    return int(_member("PyTorch", "torch.autograd", "_get_sequence_nr")()) - 1


def node_number(node: Any) -> int:
    return int(_torch("_sequence_nr")(node)())
