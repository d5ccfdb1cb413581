"""Reads a snapshot or a checkpoint. Only the bytes that are asked for are read."""

from __future__ import annotations

import collections
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from dtrain import _native
from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job
from dtrain.capture import subclasses, tensors, tree, xla
from dtrain.capture.pieces import TREE_NAME, TREE_VERSION, prefix_of


class Stored(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: list[int]  # Its dimensions as they lie in the file; empty for row-major.


def _describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


def _box(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offset, shape))


def _memory_of(tensor: torch.Tensor) -> int:
    has_memory = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_xla
    return tensor.untyped_storage().data_ptr() if has_memory and not tensor.is_sparse else 0


def is_wrapper(node: Any) -> bool:
    return type(node) is dict and "inner" in node


def _wrappers_in(node: Any) -> Iterator[dict[str, Any]]:
    if tree.is_tensor(node):
        yield from [node] * is_wrapper(node)
    elif isinstance(node, (dict, list)):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _wrappers_in(item)


class Saved:
    def __init__(self, reader: _native.Object) -> None:
        self._reader = reader
        info = reader.call("describe")
        self.name: str = info["name"]
        self.step: int = info["step"]
        self.world_size: int = info["world_size"]
        self._indexes: dict[str, dict[str, Any]] = {}
        self._trees: dict[int, dict[str, Any] | None] = {}
        self._filled: dict[int, str] = {}  # By the memory that each name has gone into.
        self._wrappers: dict[str, list[dict[str, Any]]] | None = None

    def close(self) -> None:
        self._reader.close()

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} does not fit: {problem}")

    def index(self, prefix: str) -> dict[str, Any]:
        """The tensors under a rank's prefix. The empty prefix leaves out those of other ranks."""
        if prefix not in self._indexes:
            self._indexes[prefix] = dict(self._reader.call("list", prefix=prefix))
        return self._indexes[prefix]

    def entries(self, rank: int, keeps: bool = True) -> dict[str, Any] | None:
        """What that rank tracked, by name. None in a checkpoint of a C++ program."""
        if rank in self._trees:
            return self._trees[rank]
        name, entries = prefix_of(rank) + TREE_NAME, None
        if name in self.index(prefix_of(rank)):
            stored = json.loads(tree.bytes_of(self.whole(tree.TAG + name)))
            if stored["version"] > TREE_VERSION:
                raise CheckpointError(f"{self.name} is from a later dtrain; upgrade dtrain")
            entries = stored["entries"]
        if keeps:
            self._trees[rank] = entries
        return entries

    def stored(self, node: Any) -> Stored:
        name, details = (node[1:], {}) if type(node) is str else (node["name"], node)
        if "inner" in details:
            return Stored(name, tree.dtype_named(node["dtype"]), tuple(node["shape"]), [])
        of_rank = re.match(r"ranks/\d+/", name)
        found = self.index(of_rank[0] if of_rank else "").get(name)
        if found is None:
            raise CheckpointError(f"{self.name} lacks '{name}', which it names")
        element, shape, order = found
        if "dtype" not in details:
            return Stored(name, tensors.DTYPES[element], tuple(shape), order)
        dtype = tree.dtype_named(details["dtype"])
        if dtype.is_complex:
            return Stored(name, dtype, tuple(shape[:-1]), order[:-1])
        return Stored(name, dtype, tuple(shape), order)

    def check(self, node: Any, target: torch.Tensor, path: str) -> None:
        stored = self.stored(node)
        if (stored.dtype, stored.shape) != (target.dtype, target.shape):
            raise self.refusal(
                f"'{path}' is {_describe(stored.dtype, stored.shape)} there and "
                f"{_describe(target.dtype, target.shape)} here"
            )

    def _read(self, stored: Stored, into: torch.Tensor, offset: Sequence[int] | None) -> None:
        """`into` is on the CPU, and lies in memory as the file's bytes do."""
        into = tensors.as_stored(into)
        if offset is None or into.dim() == 0:
            region = [0], [into.numel()]
        else:
            region = [*offset, 0][: into.dim()], list(into.shape)
        size = math.prod(into.shape) * into.element_size()
        if size:
            self._reader.call(
                "read", name=stored.name, region=region, address=into.data_ptr(), bytes=size
            )

    def whole(self, node: Any) -> torch.Tensor:
        """On the CPU, with the strides that it had."""
        stored = self.stored(node)
        if is_wrapper(node):
            return self._joined(node) if "boxes" in node else subclasses.rebuild(node, self.whole)
        order = stored.order or list(range(len(stored.shape)))
        tensor = torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device="cpu")
        self._read(stored, tensor, None)
        return tensor

    def _joined(self, node: dict[str, Any]) -> torch.Tensor:
        """Each rank had a wrapper of its own, and only their plain values fit together."""
        if self._wrappers is None:
            self._wrappers = collections.defaultdict(list)
            for rank in range(self.world_size):
                for one in _wrappers_in(self.entries(rank, keeps=False)):
                    self._wrappers[one["name"]].append(one)
        stored = self.stored(node)
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        for one in self._wrappers[stored.name]:
            values = subclasses.rebuild(one, self.whole).dequantize()
            for offset, sides in one["boxes"]:
                part = values[tuple(slice(*side) for side in sides)]
                tensor[_box(offset, part.shape)] = part
        return tensor

    def fill_box(self, node: Any, target: torch.Tensor, offset: Sequence[int]) -> None:
        """Fills a plain tensor with the part that begins at `offset`."""
        stored = self.stored(node)
        target = target.detach()
        if stored.order or is_wrapper(node):
            whole = self.whole(node)
            whole = whole.dequantize() if subclasses.is_wrapper(whole) else whole
            target.copy_(whole[_box(offset, target.shape)])
        elif target.is_cpu and target.is_contiguous() and target.dtype == stored.dtype:
            self._read(stored, target, offset)
        else:
            part = torch.empty(target.shape, dtype=stored.dtype, device="cpu")
            self._read(stored, part, offset)
            target.copy_(part)

    def fill(self, node: Any, target: torch.Tensor, path: str) -> None:
        """Fills a tensor, or this rank's part of a DTensor."""
        self.check(node, target, path)
        part = tensors.local_part(target)
        if subclasses.is_wrapper(part):
            if is_wrapper(node) or subclasses.name_of_values(part) is None:
                self._fill_wrapper(node, part, path)
                return
            for name, one in node.get("beside", {}).items() if type(node) is dict else ():
                setattr(part, name, self.fetch(one).to(part.device))
            part = subclasses.values_of(part)
        self._filled[_memory_of(part)] = self.stored(node).name
        if not tensors.is_distributed(target):
            self.fill_box(node, part, [0] * target.dim())
            return
        for offset, local in tensors.shard_of(path, target).boxes:
            self.fill_box(node, part.detach()[local], offset)

    def fill_range(self, node: Any, target: torch.Tensor, first: int) -> None:
        """Fills a flat tensor with the elements from `first` on."""
        part = torch.empty(target.shape, dtype=self.stored(node).dtype, device="cpu")
        self._read(self.stored(node), part, [first])
        target.detach().copy_(part)

    def _fill_wrapper(self, node: Any, part: torch.Tensor, path: str) -> None:
        inner, kind = subclasses.inner_of(part), type(part).__qualname__
        if not is_wrapper(node) or node["class"][1] != kind or node["inner"].keys() != inner.keys():
            raise self.refusal(f"'{path}' is a {kind} here, and of another kind there")
        self.check_cut(node, path)
        for name, one in inner.items():
            self.fill(node["inner"][name], one, f"{path}/{name}")

    def check_cut(self, node: dict[str, Any], path: str) -> None:
        if "boxes" in node and self.world_size != place_in_job()[1]:
            raise self.refusal(
                f"each of the {self.world_size} ranks that saved '{path}' had a {node['class'][1]} "
                "of its own, so resume it on as many"
            )

    def _fetch_wrapper(self, node: dict[str, Any], live: Any) -> torch.Tensor:
        self.check_cut(node, node["name"])
        part = subclasses.rebuild(node, self.fetch)
        if not tensors.is_distributed(live):
            return part
        mesh, placements = live.device_mesh, live.placements
        made: torch.Tensor = type(live).from_local(
            part, mesh, placements, shape=live.shape, stride=live.stride()
        )
        return made

    def fetch(self, node: Any, live: Any = None) -> torch.Tensor:
        """A new tensor, placed as `live` is, or else on the kind of device that it came from."""
        if is_wrapper(node):
            return self._fetch_wrapper(node, live)
        if tensors.is_distributed(live):
            stored = self.stored(node)
            tensor = torch.empty_like(live, dtype=stored.dtype)
            self.fill(node, tensor, stored.name)
            return tensor
        if isinstance(live, torch.Tensor) and not live.is_cpu:
            tensor = self.whole(node).to(live.device)
            return xla.shard_like(tensor, live) if live.is_xla else tensor
        device = node.get("device", "cpu") if type(node) is dict else "cpu"
        if device == "xla":
            is_there = xla.running() is not None
        else:
            is_there = device != "cpu" and getattr(torch, device, torch.cuda).is_available()
        return self.whole(node).to(device) if is_there else self.whole(node)

    def fetch_in_place(self, node: Any, live: Any) -> torch.Tensor:
        """Fills a large `live` itself, unless its memory may by now have been something else's."""
        stored = self.stored(node)
        is_large = (
            type(live) is torch.Tensor and live.layout == torch.strided and live.numel() > 1 << 16
        )
        if not is_large or live.is_xla or (live.shape, live.dtype) != (stored.shape, stored.dtype):
            return self.fetch(node, live)
        if (
            not live.is_contiguous()
            or self._filled.get(_memory_of(live), stored.name) != stored.name
        ):
            return self.fetch(node, live)
        self.fill(node, live, stored.name)
        return torch.as_tensor(live)

    def decode(self, node: Any) -> Any:
        return tree.decode(node, self.fetch)

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two parts of trees hold the same."""
        if tree.is_tensor(first) and tree.is_tensor(second):
            if is_wrapper(first) and is_wrapper(second):
                return self.are_equal(first["inner"], second["inner"])
            return bool(first == second or torch.equal(self.whole(first), self.whole(second)))
        if type(first) is dict and type(second) is dict and first.keys() == second.keys():
            return all(self.are_equal(first[key], second[key]) for key in first)
        if type(first) is list and type(second) is list and len(first) == len(second):
            return all(map(self.are_equal, first, second))
        return bool(first == second)
