"""Nested state as typed JSON, which names its tensors; see docs/reference/checkpoint-format.md.

Only the types that are listed here are ever made from it, so reading it runs no code.
"""

from __future__ import annotations

import collections
import math
import pathlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dtrain import _private
from dtrain._errors import CheckpointError

TAG = "$"

# Takes a path such as "optimizer/state/fc.weight/exp_avg", and returns what stands for the tensor.
Store = Callable[[str, torch.Tensor], Any]
# Takes that, and what is at the same place in the live state, if anything.
Fetch = Callable[[Any, Any], torch.Tensor]

_COLLECTIONS: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}


def is_tensor(node: Any) -> bool:
    return (
        node[:1] == TAG if type(node) is str else type(node) is dict and node.get(TAG) == "tensor"
    )


def tensor_of(content: bytes | bytearray) -> torch.Tensor:
    if not content:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def bytes_of(tensor: torch.Tensor) -> bytearray:
    content = bytearray(tensor.numel())
    if content:
        torch.frombuffer(content, dtype=torch.uint8).copy_(tensor)
    return content


def encode(value: Any, path: str, store: Store) -> Any:
    kind = type(value)
    if value is None or kind is int or kind is bool:
        return value
    if isinstance(value, torch.Tensor):
        if not value.is_sparse:
            return store(path, value)
        parts = [
            _private.sparse_indices(value)(),
            _private.sparse_values(value)(),
            value.shape,
            value.is_coalesced(),
        ]
        return {TAG: "sparse", "value": encode(parts, path, store)}
    if kind is str:
        return {TAG: "str", "value": value} if value[:1] == TAG else value
    if kind is float:
        return value if math.isfinite(value) else {TAG: "float", "value": repr(value)}
    if kind is dict and TAG not in value and all(type(key) is str for key in value):
        return {key: encode(item, f"{path}/{key}", store) for key, item in value.items()}
    if kind is list:
        return [encode(item, f"{path}/{index}", store) for index, item in enumerate(value)]
    return _encode_other(value, path, store)


def _encode_other(value: Any, path: str, store: Store) -> dict[str, Any]:
    kind = type(value)
    if kind in _COLLECTIONS.values():
        return {TAG: _TAGS[kind], "value": encode(list(value), path, store)}
    if kind in _MAPPINGS.values():
        pairs = [
            [encode(key, f"{path}/{key}/key", store), encode(item, f"{path}/{key}", store)]
            for key, item in value.items()
        ]
        return {TAG: _TAGS[kind], "value": pairs}
    numpy = sys.modules.get("numpy")
    parts: object
    if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
        tag, parts = "default_dict", [value.default_factory.__name__, dict(value)]
    elif kind is collections.deque:
        tag, parts = "deque", [list(value), value.maxlen]
    elif kind is bytes or kind is bytearray:
        tag, parts = kind.__name__, tensor_of(value)
    elif kind is complex:
        tag, parts = "complex", [value.real, value.imag]
    elif kind is range:
        tag, parts = "range", [value.start, value.stop, value.step]
    elif kind in (torch.dtype, torch.device, pathlib.PosixPath):
        tag, parts = "path" if kind is pathlib.PosixPath else kind.__name__, str(value)
    elif (
        numpy
        and isinstance(value, (numpy.ndarray, numpy.generic))
        and value.dtype.kind in "biufcSU"
    ):
        tag = "array" if isinstance(value, numpy.ndarray) else "array_element"
        parts = [value.dtype.str, list(value.shape), tensor_of(value.tobytes())]
    else:
        raise CheckpointError(
            f"cannot save '{path}', which is a {kind.__module__}.{kind.__qualname__}. A checkpoint "
            "holds no code, so let state_dict() give tensors, arrays, numbers, text, and lists or "
            "dicts of those"
        )
    return {TAG: tag, "value": encode(parts, path, store)}


def _child(live: Any, key: Any) -> Any:
    if isinstance(live, Mapping):
        return live.get(key)
    return live[key] if isinstance(live, (list, tuple)) and key in range(len(live)) else None


def decode(node: Any, fetch: Fetch, live: Any = None) -> Any:
    if is_tensor(node):
        return fetch(node, live)
    if type(node) is list:
        return [decode(item, fetch, _child(live, index)) for index, item in enumerate(node)]
    if type(node) is not dict:
        return node
    if TAG not in node:
        return {key: decode(item, fetch, _child(live, key)) for key, item in node.items()}
    tag, value = node[TAG], node["value"]
    if tag == "str":
        return value
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(value, fetch, live))
    if tag in _MAPPINGS:
        mapping = _MAPPINGS[tag]()
        for stored_key, item in value:
            key = decode(stored_key, fetch)
            mapping[key] = decode(item, fetch, _child(live, key))
        return mapping
    if tag not in _MAKERS:
        raise CheckpointError(f"the checkpoint holds a value of type {tag!r}; upgrade dtrain")
    return _MAKERS[tag](decode(value, fetch))


def dtype_named(name: str) -> torch.dtype:
    # Looking in `vars` cannot set off one of PyTorch's lazy imports.
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise CheckpointError(f"the checkpoint holds the type {name!r}, which this PyTorch lacks")
    return dtype


def _make_array(parts: list[Any]) -> Any:
    import numpy

    dtype, shape, content = parts
    return numpy.frombuffer(bytes_of(content), dtype).reshape(shape)


_MAKERS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
    "bytes": lambda content: bytes(bytes_of(content)),
    "bytearray": bytes_of,
    "deque": lambda parts: collections.deque(*parts),
    "default_dict": lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    "path": pathlib.Path,
    "dtype": dtype_named,
    "device": torch.device,
    "array": _make_array,
    "array_element": lambda parts: _make_array(parts)[()],
    "sparse": lambda parts: torch.sparse_coo_tensor(
        *parts[:3], is_coalesced=parts[3], check_invariants=True
    ),
}
