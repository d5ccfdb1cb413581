"""Modules: plain, compiled, in DistributedDataParallel, or made of DTensors as under FSDP2."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture import buckets, tensors, tree
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import Capture, Holders, Rules
from dtrain.capture.saved import Saved


def _plain_name(module: Any, key: str) -> str:
    """Without the wrappers' own parts, so that state moves between wrapped and bare models."""
    kept = []
    for word in key.split("."):
        if word == _private.COMPILED_MODULE:
            continue
        children = _private.submodules.get(module, {})
        module = children.get(_private.COMPILED_MODULE, module)
        if word != "module" or not isinstance(module, (DistributedDataParallel, DataParallel)):
            kept.append(word)
        module = _private.submodules.get(module, {}).get(word)
    return ".".join(kept)


def _has_infinity(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    values = tensors.local_part(tensor).detach()
    if values.dtype not in tensors.ELEMENTS or values.is_meta or not values.is_floating_point():
        return False
    if values.is_xla:
        values = values.cpu()  # Or XLA would compile a sum for every shape.
    return not values.sum().isfinite() and bool(values.isinf().any())


def list_some(names: Iterable[str]) -> str:
    first, *others = (f"'{name}'" for name in names)
    more = f" and {len(others) - 2} more" if len(others) > 2 else ""
    return ", ".join([first, *others[:2]]) + more


class ModulePart(Part):
    kind = "module"

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        # Its state_dict is a collective, and its optimizer's state fits no other rank count.
        if any(is_of_class(one, "FullyShardedDataParallel") for one in module.modules()):
            raise CheckpointError(
                f"cannot track '{name}', which is under FSDP1; shard it with "
                "torch.distributed.fsdp.fully_shard, or set fsdp_version to 2"
            )
        super().__init__(name, module)
        self._ddps = [one for one in module.modules() if isinstance(one, DistributedDataParallel)]
        self._orders: list[list[int] | None] = [None] * len(self._ddps)
        self._restored_ddps: list[dict[str, Any]] = []
        self._plain_names: dict[str, str] = {}
        self._masks: set[str] = set()
        # The Checkpointer sets these: the rules for each parameter, by its id.
        self.rules: dict[int, Rules] = {}

    def replicated_parameters(self) -> list[torch.Tensor]:
        return [
            parameter
            for ddp in self._ddps
            if ddp.process_group.size() == torch.distributed.get_world_size()
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        ]

    def _named(self, state: dict[str, Any]) -> dict[str, Any]:
        names = self._plain_names
        for key in state.keys() - names.keys():
            names[key] = _plain_name(self.owner, key)
        return {names[key]: value for key, value in state.items()}

    def state(self) -> dict[str, Any]:
        return self._named(self.owner.state_dict(keep_vars=True))

    def capture(self, capture: Capture) -> dict[str, Any]:
        state = {}
        own = Rules(Holders.EACH_ITS_OWN, must_be_finite=True)
        for key, value in self.state().items():
            path = f"{self.name}/{key}"
            if not isinstance(value, torch.Tensor) or value.is_sparse:
                state[key] = capture.encode(path, value)
                continue
            if id(value) not in capture.known:
                rules = self.rules.get(id(value), own)
                if key in self._masks:
                    rules = rules._replace(must_be_finite=False)
                # The tensor is kept, so that no other can get its id.
                capture.known[id(value)] = capture.add(path, value, rules), value
            state[key] = capture.known[id(value)][0]
        self._orders = [
            order or buckets.find_order(ddp) for order, ddp in zip(self._orders, self._ddps)
        ]
        ddps = [
            {"bucket_order": order, "syncs_buffers": ddp.require_forward_param_sync}
            for order, ddp in zip(self._orders, self._ddps)
        ]
        return {"state": state, "ddp": ddps}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        stored, wanted = entry["state"], self.state()
        if missing := [f"{self.name}/{key}" for key in wanted if key not in stored]:
            raise saved.refusal(f"it lacks {list_some(missing)}")
        if extra := [f"{self.name}/{key}" for key in stored if key not in wanted]:
            raise saved.refusal(f"it has {list_some(extra)}, which the module here lacks")
        for key, value in wanted.items():
            if self._is_filled(stored[key], value, saved):
                saved.check(stored[key], value, f"{self.name}/{key}")

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        stored, live = entry["state"], self.owner.state_dict(keep_vars=True)
        for raw_key, value in live.items():
            key = self._plain_names[raw_key]
            if self._is_filled(stored[key], value, saved):
                saved.fill(stored[key], value, f"{self.name}/{key}")
            else:
                live[raw_key] = tree.decode(stored[key], saved.fetch, value)
        # Most tensors are in place by now, but a module's own hooks may have more to do.
        try:
            self.owner.load_state_dict(live)
        except RuntimeError as error:
            raise saved.refusal(" ".join(str(error).split())) from None
        self._restored_ddps = entry["ddp"]

    @staticmethod
    def _is_filled(node: Any, value: Any, saved: Saved) -> bool:
        """A lazy parameter, or a buffer that grows, takes its shape when the module loads it."""
        if not tree.is_tensor(node) or not isinstance(value, torch.Tensor):
            return False
        if isinstance(value, torch.nn.Parameter):
            return not torch.nn.parameter.is_lazy(value)
        return not torch.nn.parameter.is_lazy(value) and saved.stored(node).shape == value.shape

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        for key, value in self.state().items():
            nodes = entry["state"].get(key), first["state"].get(key)
            if isinstance(value, torch.nn.Parameter) and not saved.are_equal(*nodes):
                raise saved.refusal(
                    f"'{self.name}/{key}' differs among the {saved.world_size} ranks that saved "
                    "it, so resume it on as many"
                )

    def begin(self) -> None:
        # What is infinite from the start is meant to be, as an attention mask is.
        self._masks = {key for key, value in self.state().items() if _has_infinity(value)}
        for ddp, restored in zip(self._ddps, self._restored_ddps):
            if restored["bucket_order"]:
                buckets.impose_order(ddp, restored["bucket_order"])
            ddp.require_forward_param_sync = restored["syncs_buffers"]
        self._restored_ddps = []

    def bookmark(self) -> Callable[[], object]:
        flags = [(ddp, ddp.require_forward_param_sync) for ddp in self._ddps]

        def put_back() -> None:
            for ddp, flag in flags:
                ddp.require_forward_param_sync = flag

        return put_back
