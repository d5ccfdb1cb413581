"""The tensors that one rank copies in a snapshot, and who else holds each."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dtrain._errors import CheckpointError
from dtrain.capture import subclasses, tensors, tree

_FEWEST_SHARED = 1024
_FEWEST_FROZEN = 1 << 14
TREE_NAME = "dtrain/tree"
TREE_VERSION = 3


def prefix_of(rank: int) -> str:
    """Rank 0's own state has the plain names, so other programs find a whole model under them."""
    return f"ranks/{rank}/" if rank else ""


class Holders(enum.Enum):
    ALL_ALIKE = enum.auto()  # A node's ranks divide the copying.
    ONE_RANK = enum.auto()  # As with ZeRO. It keeps its name whichever rank that is.
    EACH_ITS_OWN = enum.auto()


class Rest(enum.IntEnum):
    """As in runtime/snapshot/share.h: whether it is worth finding out that it has not changed."""

    CHANGES = 0
    FROZEN_PARAMETER = 1
    OTHER = 2


class Rules(NamedTuple):
    holders: Holders = Holders.EACH_ITS_OWN
    must_be_finite: bool = False
    # Only an optimizer's step changes it, so a GPU may copy it until then.
    rests: bool = False
    rest: Rest = Rest.CHANGES
    is_filled_in_place: bool = False


OWN = Rules()


class Capture:
    def __init__(self, rank: int, size: int, divides: bool) -> None:
        """Without `divides`, nothing is taken to be alike on all ranks."""
        self._rank, self._size = rank, size
        self._prefix = prefix_of(rank)
        self._divides = divides
        self._names: set[str] = set()
        # The next three go together. A piece has the fields that the library's `plan` takes.
        self.pieces: list[tuple[Any, ...]] = []
        self.tensors: list[torch.Tensor] = []
        self.rules: list[Rules] = []
        # What stands for each tensor of a module, by its id, so that tied weights are stored once.
        self.known: dict[int, tuple[Any, torch.Tensor]] = {}
        self._added: list[tuple[Any, torch.Tensor]] = []
        self._kept: list[tuple[Any, torch.Tensor]] = []  # No other tensor may get their memory.
        self._by_memory: dict[tuple[Any, ...], Any] = {}

    def add(self, path: str, tensor: torch.Tensor, rules: Rules = OWN) -> Any:
        """Returns what stands for the tensor in the tree."""
        details: dict[str, Any] = {}
        values, shard = tensor, None
        if not _is_plain(tensor):
            if tensors.is_distributed(tensor):
                shard = tensors.shard_of(path, tensor)
                values, details["cuts"] = tensors.local_part(tensor), shard.cuts
            if subclasses.is_wrapper(values):
                if (inside := subclasses.name_of_values(values)) is None:
                    return self._add_wrapper(path, tensor, shard, rules)
                beside = subclasses.inner_of(values)
                values = beside.pop(inside)
                details["beside"] = self.encode(path, beside)
        name = self._add_values(path, values, tensor.shape, shard, rules, details)
        node = {tree.TAG: "tensor", "name": name, **details} if details else tree.TAG + name
        self._added.append((node, tensor))
        return node

    def add_range(
        self, path: str, whole: torch.Size, first: int, values: torch.Tensor, changes: bool
    ) -> Any:
        """For a tensor whose elements all ranks have divided among them, in their order."""
        if values.numel():
            box, rest = (
                ([first], [values.numel()]),
                Rest.CHANGES if changes else Rest.FROZEN_PARAMETER,
            )
            self.pieces.append(
                (path, tensors.ELEMENTS[values.dtype], whole, [], box, False, False, False, 0, rest)
            )
            self.tensors.append(values)
            self.rules.append(OWN)
        return tree.TAG + path

    def _add_wrapper(
        self, path: str, tensor: torch.Tensor, shard: tensors.Shard | None, rules: Rules
    ) -> Any:
        """Nothing says how its inner tensors are cut, so each rank keeps those of its own shard."""
        part = tensors.local_part(tensor)
        node = {tree.TAG: "tensor", "name": path, **subclasses.describe(part)}
        if not (subclasses.can_rebuild(node) or rules.is_filled_in_place):
            raise CheckpointError(
                f"cannot save '{path}', a {type(part).__name__} that a restart could not make "
                "again; pass the classes in its context to torch.serialization.add_safe_globals"
            )
        inside = rules._replace(must_be_finite=False)
        if shard is not None:
            inside = inside._replace(holders=Holders.EACH_ITS_OWN)
            node["cuts"] = shard.cuts
            node["boxes"] = [
                [box.offset, [[s.start, s.stop] for s in box.local]] for box in shard.boxes
            ]
        node["inner"] = self.encode(path, subclasses.inner_of(part), inside)
        return {**node, "dtype": str(tensor.dtype), "shape": list(tensor.shape)}

    def _add_values(
        self,
        path: str,
        tensor: torch.Tensor,
        shape: tuple[int, ...],
        shard: tensors.Shard | None,
        rules: Rules,
        details: dict[str, Any],
    ) -> str:
        """`tensor` is this rank's part of one of `shape`. Returns its stored name."""
        is_alike = rules.holders is Holders.ALL_ALIKE and self._divides
        prefix = "" if is_alike or rules.holders is Holders.ONE_RANK else self._prefix
        # The first replica's fingerprint is to cancel those of the others.
        weight = (1 if self._rank else 1 - self._size) if is_alike else 0
        if shard is not None:
            is_alike = shard.is_everywhere and self._divides
            prefix = prefix_of(shard.first_rank if self._divides else shard.first_of_replica)
            weight = (1 if shard.is_spare else 1 - shard.replicas) * self._divides
        if not (tensor.is_cpu and tensor.dtype in tensors.ELEMENTS and _is_plain(tensor)):
            tensor = _storable(path, tensor, details)
            shape = (*shape, *tensor.shape[len(shape) :])

        if tensor.is_neg():
            tensor = tensor.resolve_neg()
        name = prefix + path
        while name in self._names:
            name += "'"
        self._names.add(name)
        order: list[int] = []
        if not tensor.is_contiguous():
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            if shard or not tensor.permute(order).is_contiguous():
                tensor, order = tensor.detach().contiguous(), []
        is_spare = shard is not None and shard.is_spare and self._divides
        head = name, tensors.ELEMENTS[tensor.dtype], shape, order
        tail = is_alike, is_spare, rules.must_be_finite, weight, rules.rest
        is_cut = shard is not None and not is_alike and tensor.shape != shape
        for box, values in _boxes_of(tensor, shard) if shard and is_cut else [(None, tensor)]:
            self.pieces.append((*head, box, *tail))
            self.tensors.append(values)
            self.rules.append(rules)
        return name

    def add_shared(self, path: str, tensor: torch.Tensor, rules: Rules = OWN) -> Any:
        """For a tensor that may be one which has been added, as those of a state_dict are."""
        if tensor.numel() < _FEWEST_SHARED and rules is OWN:
            return self.add(path, tensor)
        self._by_memory.update((_memory_of(one), node) for node, one in self._added)
        self._kept += self._added
        self._added = []
        memory = _memory_of(tensor)
        if rules is OWN and tensor.numel() >= _FEWEST_FROZEN:
            rules = Rules(rest=Rest.OTHER)
        return (memory and self._by_memory.get(memory)) or self.add(path, tensor, rules)

    def encode_shared(self, path: str, value: Any) -> Any:
        return tree.encode(value, path, self.add_shared)

    def encode(self, path: str, value: Any, rules: Rules = OWN) -> Any:
        return tree.encode(value, path, lambda at, tensor: self.add(at, tensor, rules))

    def add_tree(self, entries: dict[str, Any]) -> None:
        stored = {"version": TREE_VERSION, "entries": entries}
        text = json.dumps(stored, separators=(",", ":"), check_circular=False).encode()
        # Its size seldom changes this way, and so neither does the layout of a snapshot.
        self.add(TREE_NAME, tree.tensor_of(text.ljust((len(text) // 2048 + 1) * 2048)))


def _boxes_of(part: torch.Tensor, shard: tensors.Shard) -> Iterator[tuple[Any, torch.Tensor]]:
    # With more ranks than rows, some ranks hold nothing of a DTensor.
    for offset, local in shard.boxes if part.numel() else ():
        values = part if len(shard.boxes) == 1 else part.detach()[local].contiguous()
        yield ((*offset, 0)[: part.dim()], values.shape), values


def _memory_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    part = tensors.local_part(tensor)
    if not _is_plain(part) or part.is_xla or part.is_neg() or part.is_conj() or not part.numel():
        return ()
    return part.data_ptr(), part.device, part.dtype, tensor.shape, part.stride()


def _is_plain(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    return kind is torch.Tensor or kind is torch.nn.Parameter


def _storable(path: str, tensor: torch.Tensor, details: dict[str, Any]) -> torch.Tensor:
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
        raise CheckpointError(
            f"cannot save '{path}', a {type(tensor).__name__} of {tensor.dtype} on {tensor.device} "
            "without plain memory of its own; let state_dict() give a dense tensor for it"
        )
    if tensor.dtype not in tensors.ELEMENTS:
        details["dtype"] = str(tensor.dtype)
    if not tensor.is_cpu:
        details["device"] = tensor.device.type
    return tensors.as_stored(tensor.detach() if tensor.is_cuda else tensor.detach().cpu())
