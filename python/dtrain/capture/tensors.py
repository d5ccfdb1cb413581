"""How a tensor lies in a checkpoint: its stored type, and a DTensor's place in the whole."""

from __future__ import annotations

import functools
import itertools
import math
from typing import Any, NamedTuple

import torch

from dtrain import _private
from dtrain._errors import CheckpointError

ELEMENTS = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
DTYPES = {element: dtype for dtype, element in ELEMENTS.items()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_stored(tensor: torch.Tensor) -> torch.Tensor:
    """A view in a type that the format has: complex numbers as pairs, and the rest as integers."""
    if tensor.dtype in ELEMENTS:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_INTEGERS[tensor.element_size()])


def is_distributed(tensor: object) -> bool:
    """Importing DTensor takes a second, which a program without one need not spend."""
    return type(tensor).__name__ == "DTensor"


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return _private.local_tensor(tensor) if is_distributed(tensor) else tensor


class Box(NamedTuple):
    offset: tuple[int, ...]  # In the whole tensor.
    local: tuple[slice, ...]  # In the part that a rank holds.


class Shard(NamedTuple):
    shape: tuple[int, ...]
    boxes: list[Box]
    first_rank: int  # Of its mesh. Another mesh may have other values under the same name.
    is_everywhere: bool  # Every rank of the job holds all of the tensor.
    is_spare: bool  # An earlier rank of the mesh holds the same part.
    replicas: int  # The ranks that hold this part.
    first_of_replica: int  # Of the ranks with which this one holds a whole.
    cuts: list[int | None]  # The dimension that each one of the mesh cuts.


def shard_of(name: str, tensor: torch.Tensor) -> Shard:
    shard = _shard_for(_private.dtensor_spec(tensor))
    if shard is None or shard.shape != _private.local_tensor(tensor).shape:
        raise CheckpointError(
            f"cannot save or restore '{name}', a DTensor that is placed as {tensor.placements}; "
            "redistribute it to Shard or Replicate on a mesh that has this rank"
        )
    return shard


def _strided_boxes(spec: Any, coordinate: list[int]) -> tuple[list[int], list[Box]]:
    """A fused weight gives each rank a part of each of its blocks. PyTorch itself says which."""
    shape, runs = [], []
    for dim, size in enumerate(spec.shape):
        held = torch.arange(size, device="cpu").view(
            [-1 if at == dim else 1 for at in range(spec.ndim)]
        )
        for at, placement in enumerate(spec.placements):
            if not placement.is_replicate() and placement.dim == dim:
                parts, _ = _private.split_tensor(placement)(
                    held, spec.mesh.size(at), with_padding=False
                )
                held = parts[coordinate[at]]
        rows = held.flatten().tolist()
        firsts = [at for at, row in enumerate(rows) if at == 0 or row != rows[at - 1] + 1]
        runs.append(
            [(rows[at], slice(at, end)) for at, end in zip(firsts, [*firsts[1:], len(rows)])]
        )
        shape.append(len(rows))
    return shape, [Box(*zip(*sides)) for sides in itertools.product(*runs)]


@functools.lru_cache(maxsize=4096)
def _shard_for(spec: Any) -> Shard | None:
    mesh, placements = spec.mesh, spec.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(placement.is_partial() for placement in placements):
        return None
    cuts = [None if placement.is_replicate() else placement.dim for placement in placements]
    if any(hasattr(placement, "split_factor") for placement in placements):
        shape, boxes = _strided_boxes(spec, coordinate)
    else:
        shape, offset = _private.local_shape_and_offset(spec.shape, mesh, placements)
        boxes = [Box(tuple(offset), tuple(slice(0, size) for size in shape))]
    return Shard(
        tuple(shape),
        boxes,
        int(mesh.mesh.min()),
        mesh.size() == torch.distributed.get_world_size() and set(cuts) == {None},
        any(cut is None and index > 0 for cut, index in zip(cuts, coordinate)),
        math.prod(mesh.size(at) for at, cut in enumerate(cuts) if cut is None),
        int(
            mesh.mesh[
                tuple(own if cut is None else slice(None) for cut, own in zip(cuts, coordinate))
            ].min()
        ),
        cuts,
    )
