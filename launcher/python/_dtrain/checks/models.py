"""The program's data-parallel models, and the tensors in them."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

# Each DistributedDataParallel, with the names of the parameters whose gradients it averages.
wrappers: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
# The same, for what is done at every step.
references: list[weakref.ref[Any]] = []


def install(torch: Any) -> None:
    kind = torch.nn.parallel.DistributedDataParallel
    own = kind.__init__

    @functools.wraps(own)
    def build(ddp: Any, *arguments: Any, **options: Any) -> None:
        own(ddp, *arguments, **options)
        wrappers[ddp] = {name for name, one in ddp.module.named_parameters() if one.requires_grad}
        references[:] = map(weakref.ref, wrappers)

    kind.__init__ = build


def sharded_roots() -> list[Any]:
    """The outermost modules of FSDP2, once they have run."""
    registry = sys.modules.get("torch.distributed._composable_state")
    modules = [*getattr(registry, "_module_state_mapping", ())]
    return [
        one for one in modules if hasattr(one, "_get_fsdp_state") and one._get_fsdp_state()._is_root
    ]


def has_compiled() -> bool:
    frames = sys.modules.get("torch._dynamo.convert_frame")
    return frames is not None and bool(frames.input_codes.seen)


def parameters_of(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def name_of(parameter: Any) -> str:
    for model in [*(one.module for one in wrappers), *sharded_roots()]:
        for name, one in model.named_parameters():
            if one is parameter:
                return f"the parameter '{name}'"
    return f"a parameter of the shape {[*parameter.shape]}"


def values_of(tensor: Any) -> Any:
    """This rank's part, or None for what cannot be read cheaply and as it is."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return None
    local = getattr(tensor, "_local_tensor", tensor).detach()
    is_plain = type(local) is torch.Tensor and local.layout is torch.strided
    if not is_plain or local.is_meta or local.is_xla or local.is_quantized or local.is_nested:
        return None
    # FSDP frees what it has gathered, and leaves the tensors without memory.
    return local if local.numel() and local.untyped_storage().nbytes() else None
