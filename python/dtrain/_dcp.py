"""Lets torch.distributed.checkpoint read our checkpoints."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata

from dtrain import _load
from dtrain.capture import tree


class _Unread(NamedTuple):
    """A tensor that is still in the checkpoint."""

    node: Any


def _is_leaf(value: Any) -> bool:
    """As PyTorch flattens a state dict: a list stays whole unless it holds tensors or dicts."""
    if isinstance(value, list):
        return all(_is_leaf(item) and not isinstance(item, _Unread) for item in value)
    return not isinstance(value, Mapping)


def _flatten(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if _is_leaf(value):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, (*path, str(key)))
    else:
        for index, item in enumerate(value):
            yield from _flatten(item, (*path, index))


class StorageReader(dcp.StorageReader):
    """Gives `torch.distributed.checkpoint.load` a dtrain checkpoint.

        dcp.load({"model": model.state_dict()}, storage_reader=dtrain.StorageReader("run"))

    `path` and `rank` are as in `dtrain.load`. The names are those of PyTorch's `get_state_dict`,
    and each rank reads only the bytes that it needs.
    """

    def __init__(self, path: str | os.PathLike[str], *, rank: int | None = None) -> None:
        self._rank = rank
        self.reset(path)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is None:
            return
        self._saved = _load.open_checkpoint(checkpoint_id)
        weakref.finalize(self, self._saved.close)
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._values: dict[str, Any] = {}
        for name, root in _load.trees_in(self._saved, self._rank).items():
            for path, value in _flatten(self._decode(root), (name,)):
                key = ".".join(map(str, path))
                self._paths[key], self._values[key] = path, value

    def _decode(self, node: Any) -> Any:
        """Tensors in dicts and lists stay unread. PyTorch takes any other value as a whole."""
        if tree.is_tensor(node):
            return _Unread(node)
        if type(node) is list:
            return [self._decode(item) for item in node]
        if type(node) is dict and tree.TAG not in node:
            return {key: self._decode(item) for key, item in node.items()}
        return tree.decode(node, lambda tensor, _: self._saved.whole(tensor))

    def _describe(self, value: Any) -> Any:
        if isinstance(value, _Unread):
            value = self._saved.stored(value.node)
        elif not isinstance(value, torch.Tensor):
            return metadata.BytesStorageMetadata()
        size = torch.Size(value.shape)
        whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
        return metadata.TensorStorageMetadata(metadata.TensorProperties(value.dtype), size, [whole])

    def read_metadata(self, *_: object, **__: object) -> metadata.Metadata:
        described = {key: self._describe(value) for key, value in self._values.items()}
        return metadata.Metadata(described, planner_data=dict(self._paths))

    def read_data(self, plan: Any, planner: Any) -> torch.futures.Future[None]:
        for item in plan.items:
            value = self._values[item.storage_index.fqn]
            if not isinstance(value, (_Unread, torch.Tensor)):
                # The planner unpickles this. It is pickled here, from values that hold no code.
                pickled = io.BytesIO()
                torch.save(value, pickled)
                pickled.seek(0)
                planner.load_bytes(item, pickled)
                continue
            target = planner.resolve_tensor(item).detach()
            if isinstance(value, _Unread):
                self._saved.fill_box(value.node, target, item.storage_offsets)
            else:
                ranges = zip(item.storage_offsets, item.lengths)
                target.copy_(value[tuple(slice(at, at + size) for at, size in ranges)])
            planner.commit_tensor(item, target)
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def set_up_storage_reader(self, *_: object, **__: object) -> None:
        """Every rank reads for itself."""

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return os.path.isdir(checkpoint_id)
