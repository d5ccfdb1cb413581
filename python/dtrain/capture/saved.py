"""Reads a snapshot or a checkpoint. Only the bytes that are asked for are read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dtrain import _native
from dtrain._errors import CheckpointError
from dtrain.capture import tensors, tree, xla
from dtrain.capture.pieces import TREE_NAME, TREE_VERSION, prefix_of


class Stored(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: list[int]  # Its dimensions as they lie in the file; empty for row-major.


def _describe(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{str(dtype).removeprefix('torch.')} {list(shape)}"


class Saved:
    def __init__(self, reader: _native.Object) -> None:
        self._reader = reader
        info = reader.call("describe")
        self.name: str = info["name"]
        self.step: int = info["step"]
        self.world_size: int = info["world_size"]
        self._indexes: dict[str, dict[str, Any]] = {}
        self._trees: dict[int, dict[str, Any] | None] = {}

    def close(self) -> None:
        self._reader.close()

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name} does not fit: {problem}")

    def index(self, prefix: str) -> dict[str, Any]:
        """The tensors under a rank's prefix. The empty prefix leaves out those of other ranks."""
        if prefix not in self._indexes:
            self._indexes[prefix] = dict(self._reader.call("list", prefix=prefix))
        return self._indexes[prefix]

    def entries(self, rank: int) -> dict[str, Any] | None:
        """What that rank tracked, by name. None in a checkpoint of a C++ program."""
        if rank not in self._trees:
            name = prefix_of(rank) + TREE_NAME
            self._trees[rank] = None
            if name in self.index(prefix_of(rank)):
                stored = json.loads(tree.bytes_of(self.whole(tree.TAG + name)))
                if stored["version"] > TREE_VERSION:
                    raise CheckpointError(f"{self.name} is from a later dtrain; upgrade dtrain")
                self._trees[rank] = stored["entries"]
        return self._trees[rank]

    def stored(self, node: Any) -> Stored:
        name, details = (node[1:], {}) if type(node) is str else (node["name"], node)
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
        order = stored.order or list(range(len(stored.shape)))
        tensor = torch.empty_permuted(stored.shape, order, dtype=stored.dtype, device="cpu")
        self._read(stored, tensor, None)
        return tensor

    def fill_box(self, node: Any, target: torch.Tensor, offset: Sequence[int]) -> None:
        """Fills a plain tensor with the part that begins at `offset`."""
        stored = self.stored(node)
        target = target.detach()
        if stored.order:
            box = tuple(slice(at, at + size) for at, size in zip(offset, target.shape))
            target.copy_(self.whole(node)[box])
        elif target.is_cpu and target.is_contiguous() and target.dtype == stored.dtype:
            self._read(stored, target, offset)
        else:
            part = torch.empty(target.shape, dtype=stored.dtype, device="cpu")
            self._read(stored, part, offset)
            target.copy_(part)

    def fill(self, node: Any, target: torch.Tensor, path: str) -> None:
        """Fills a tensor, or this rank's part of a DTensor."""
        self.check(node, target, path)
        is_part = tensors.is_distributed(target)
        offset = tensors.shard_of(path, target).offset if is_part else [0] * target.dim()
        self.fill_box(node, tensors.local_part(target), offset)

    def fetch(self, node: Any, live: Any = None) -> torch.Tensor:
        """A new tensor, placed as `live` is, or else on the kind of device that it came from."""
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

    def decode(self, node: Any) -> Any:
        return tree.decode(node, self.fetch)

    def are_equal(self, first: Any, second: Any) -> bool:
        """Whether two parts of trees hold the same."""
        if tree.is_tensor(first) and tree.is_tensor(second):
            return bool(first == second or torch.equal(self.whole(first), self.whole(second)))
        if type(first) is dict and type(second) is dict and first.keys() == second.keys():
            return all(self.are_equal(first[key], second[key]) for key in first)
        if type(first) is list and type(second) is list and len(first) == len(second):
            return all(map(self.are_equal, first, second))
        return bool(first == second)
