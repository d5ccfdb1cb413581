"""The tensors that one rank copies in a snapshot, and who else holds each."""

from __future__ import annotations

import enum
import json
from typing import Any, NamedTuple

import torch

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain.capture import tensors, tree

_FEWEST_SHARED = 1024
TREE_NAME = "dtrain/tree"
TREE_VERSION = 2


def prefix_of(rank: int) -> str:
    """Rank 0's own state has the plain names, so other programs find a whole model under them."""
    return f"ranks/{rank}/" if rank else ""


class Holders(enum.Enum):
    ALL_ALIKE = enum.auto()  # A node's ranks divide the copying.
    ONE_RANK = enum.auto()  # As with ZeRO. It keeps its name whichever rank that is.
    EACH_ITS_OWN = enum.auto()


class Rules(NamedTuple):
    holders: Holders = Holders.EACH_ITS_OWN
    must_be_finite: bool = False
    # Only an optimizer's step changes it, so a GPU may copy it until then.
    rests: bool = False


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
        is_alike = rules.holders is Holders.ALL_ALIKE and self._divides
        prefix = "" if is_alike or rules.holders is Holders.ONE_RANK else self._prefix
        details: dict[str, Any] = {}
        given, shape, shard = tensor, tensor.shape, None
        # The first replica's fingerprint is to cancel those of the others.
        weight = (1 if self._rank else 1 - self._size) if is_alike else 0
        if type(tensor) is not torch.Tensor and tensors.is_distributed(tensor):
            shard = tensors.shard_of(path, tensor)
            tensor, details["cuts"] = _private.local_tensor(tensor), shard.cuts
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
        box = None
        if shard and not is_alike and tensor.shape != shape:
            box = (*shard.offset, 0)[: len(shape)], tensor.shape
        # With more ranks than rows, some ranks hold nothing of a DTensor.
        if box is None or tensor.numel():
            is_spare = shard is not None and shard.is_spare and self._divides
            element = tensors.ELEMENTS[tensor.dtype]
            self.pieces.append(
                (name, element, shape, order, box, is_alike, is_spare, rules.must_be_finite, weight)
            )
            self.tensors.append(tensor)
            self.rules.append(rules)
        node = {tree.TAG: "tensor", "name": name, **details} if details else tree.TAG + name
        self._added.append((node, given))
        return node

    def add_shared(self, path: str, tensor: torch.Tensor, rules: Rules = OWN) -> Any:
        """For a tensor that may be one which has been added, as those of a state_dict are."""
        if tensor.numel() < _FEWEST_SHARED and rules is OWN:
            return self.add(path, tensor)
        self._by_memory.update((_memory_of(one), node) for node, one in self._added)
        self._kept += self._added
        self._added = []
        memory = _memory_of(tensor)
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
