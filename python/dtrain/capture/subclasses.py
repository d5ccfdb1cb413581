"""Tensors that only wrap others, as torchao's do. What is saved is the tensors inside."""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from dtrain._errors import CheckpointError
from dtrain.capture import tensors, tree


def is_wrapper(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and not tensors.is_distributed(tensor)


def inner_of(tensor: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that have this rank's memory of it."""
    part = tensors.local_part(tensor)
    if not is_wrapper(part):
        return [part]
    return [leaf for one in inner_of(part).values() for leaf in leaves_of(one)]


def name_of_values(tensor: Any) -> str | None:
    """Some wrappers hold their values as they are, and beside them at most single numbers."""
    large = {k: one for k, one in inner_of(tensor).items() if one.dim() or not tensor.dim()}
    forms = [(one.shape, one.dtype, is_wrapper(one)) for one in large.values()]
    return next(iter(large)) if forms == [(tensor.shape, tensor.dtype, False)] else None


def values_of(tensor: torch.Tensor) -> torch.Tensor:
    name = name_of_values(tensor) if is_wrapper(tensor) else None
    return tensor if name is None else getattr(tensor, name)


def _refuse_tensors(*_: object) -> NoReturn:
    raise CheckpointError("a tensor")


_pickled: dict[str, str | None] = {}


def _pickle(context: Any) -> str | None:
    """None unless PyTorch's safe loader takes it back."""
    if (key := repr(context)) not in _pickled:
        content = io.BytesIO()
        try:
            torch.save(context, content)
            _unpickle(text := content.getvalue().hex())
            _pickled[key] = text
        except (pickle.PickleError, AttributeError, TypeError):
            _pickled[key] = None
    return _pickled[key]


@functools.cache
def _unpickle(text: str) -> Any:
    return torch.load(io.BytesIO(bytes.fromhex(text)), weights_only=True)


def describe(tensor: Any) -> dict[str, Any]:
    """What `rebuild` needs beside the inner tensors. Without a context it cannot."""
    kind, context = type(tensor), tensor.__tensor_flatten__()[1]
    found = {
        "class": [kind.__module__, kind.__qualname__],
        "form": [list(tensor.shape), list(tensor.stride())],
    }
    try:
        return {**found, "context": tree.encode(context, "", _refuse_tensors)}
    except CheckpointError:
        return {**found, "pickled": text} if (text := _pickle(context)) else found


def can_rebuild(node: dict[str, Any]) -> bool:
    return "context" in node or "pickled" in node


def rebuild(node: dict[str, Any], fetch: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    """A checkpoint makes us import nothing, so the program must have imported the class."""
    module, name = node["class"]
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if not isinstance(kind, type) or not issubclass(kind, torch.Tensor):
        raise CheckpointError(f"'{node['name']}' is a {name}; import {module} first")
    if not can_rebuild(node):
        raise CheckpointError(
            f"'{node['name']}' is a {name}, which only a model that has one can take; give that "
            "model to a Checkpointer, and restore"
        )
    context = (
        _unpickle(node["pickled"])
        if "pickled" in node
        else tree.decode(node["context"], _refuse_tensors)
    )
    inner = {key: fetch(one) for key, one in node["inner"].items()}
    shape, stride = node["form"]
    unflatten: Any = getattr(kind, "__tensor_unflatten__")  # noqa: B009
    made: torch.Tensor = unflatten(inner, context, torch.Size(shape), tuple(stride))
    return made
