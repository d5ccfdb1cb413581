"""Fingerprints of all that goes into an optimizer's update. It changes none of it."""

from __future__ import annotations

import functools
import gc
import random
import sys
import threading
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from _dtrain.fingerprint import fingerprint

Record = dict[str, Any]


def _digest(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        if isinstance(value, (list, tuple)):
            return [_digest(one) for one in value]
        return repr(value) if isinstance(value, (bool, int, float, str)) else None
    if torch.nn.parameter.is_lazy(value) or value.is_meta:
        return None
    tensor = value.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    if hasattr(tensor, "__tensor_flatten__"):
        return [_digest(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    if tensor.is_sparse:
        return [_digest(tensor.coalesce().indices()), _digest(tensor.coalesce().values())]
    return int(fingerprint(tensor.cpu() if tensor.is_xla else tensor))


def _inputs_in(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if not value.requires_grad:
            yield value
    elif isinstance(value, (Mapping, list, tuple)) and depth < 4:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _inputs_in(item, depth + 1)


def _generators() -> dict[str, int]:
    states = {"Python": random.getstate(), "PyTorch": torch.get_rng_state().tolist()}
    if "numpy.random" in sys.modules:
        state = sys.modules["numpy.random"].get_state()
        states["NumPy"] = state[1].tolist(), *state[2:]
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        states["CUDA"] = torch.cuda.get_rng_state().tolist()
    return {name: zlib.crc32(repr(state).encode()) for name, state in states.items()}


def _buffers_of(root: Any) -> Iterator[tuple[str, Any]]:
    for prefix, module in root.named_modules():
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


class Recorder:
    def __init__(self) -> None:
        self._roots: list[Any] | None = None
        self._called: set[int] = set()
        self._optimizers: list[Any] = []
        self._local = threading.local()
        self._batch: list[Any] = []
        self._seen: dict[str, list[int]] = {}
        self._drawn: set[str] = set()
        self._watch_modules()
        self._watch_loaders()

    @property
    def optimizer_count(self) -> int:
        return max(len(self._optimizers), 1)

    def look_at_generators(self, counts_draws: bool = True) -> None:
        for name, state in _generators().items():
            seen = self._seen.setdefault(name, [])
            if counts_draws and seen and seen[-1] != state:
                self._drawn.add(name)
            seen.append(state)

    def _watch_modules(self) -> None:
        call = torch.nn.Module.__call__

        @functools.wraps(call)
        def watched(module: Any, *given: Any, **named: Any) -> Any:
            if torch.compiler.is_compiling() or getattr(self._local, "is_inside", False):
                return call(module, *given, **named)
            if torch.is_grad_enabled() and torch.utils.data.get_worker_info() is None:
                self._called.update(map(id, module.modules()))
                self.look_at_generators()
                self._batch += map(_digest, _inputs_in([given, named]))
            self._local.is_inside = True
            try:
                return call(module, *given, **named)
            finally:
                self._local.is_inside = False

        torch.nn.Module.__call__ = watched

    def _watch_loaders(self) -> None:
        """A loader draws a seed for its workers, which matters only if it shows in the batches."""
        base = torch.utils.data.dataloader._BaseDataLoaderIter
        begin = base.__init__

        @functools.wraps(begin)
        def watched(*given: Any, **named: Any) -> None:
            self.look_at_generators()
            begin(*given, **named)
            self.look_at_generators(counts_draws=False)

        base.__init__ = watched

    def _find_roots(self) -> list[Any]:
        if self._roots is None:
            found = [one for one in gc.get_objects() if issubclass(type(one), torch.nn.Module)]
            found = [one for one in found if "_modules" in vars(one)]
            children = {id(child) for one in found for child in one.children()}
            self._roots = [one for one in found if id(one) not in children]
        return self._roots

    def take(self, optimizer: Any) -> Record:
        """Comes before the update. A name has a list, since two modules may be of one class."""
        if not any(one is optimizer for one in self._optimizers):
            self._optimizers.append(optimizer)
        self.look_at_generators()
        groups = optimizer.param_groups
        trained = [one for group in groups for one in group["params"]]
        record: Record = {"parameters": {}, "buffers": {}, "others": {}}
        names = {id(one): f"parameter {at}" for at, one in enumerate(trained)}
        unnamed = set(names)
        for root in self._find_roots():
            parameters = dict(root.named_parameters())
            is_used = any(id(one) in self._called for one in root.modules())
            is_used = is_used or any(id(one) in names for one in parameters.values())
            for kind, pairs in [("parameters", parameters.items()), ("buffers", _buffers_of(root))]:
                for name, tensor in pairs:
                    found = record[kind if is_used else "others"]
                    found.setdefault(f"'{name}' of {type(root).__name__}", []).append(
                        _digest(tensor)
                    )
                    if id(tensor) in unnamed:
                        unnamed.remove(id(tensor))
                        names[id(tensor)] = f"'{name}'"
        record["parameters"].update(
            (names[id(p)], [_digest(p)]) for p in trained if id(p) in unnamed
        )
        # ZeRO keeps its state in an optimizer inside.
        state = getattr(optimizer, "optim", optimizer).state
        record["state"] = {
            f"{key} of {names[id(one)]}": _digest(value)
            for one in trained
            if isinstance(state.get(one), dict)
            for key, value in state[one].items()
        }
        record["rates"] = [float(group["lr"]) for group in groups if group.get("lr") is not None]
        record["settings"] = {
            f"{key} of group {at}": _digest(value)
            for at, group in enumerate(groups)
            for key, value in group.items()
            if key not in ("params", "param_names") and not key.endswith("lr")
        }
        return record

    def finish(self, record: Record, optimizer: Any) -> None:
        """Comes after the update, since a closure makes its gradients within that."""
        trained = (one for group in optimizer.param_groups for one in group["params"])
        record["gradients"] = [_digest(one.grad) for one in trained]
        self.look_at_generators()
        record.update(batch=self._batch, generators=self._seen, drawn=sorted(self._drawn))
        self._batch, self._drawn = [], set()
        self._seen = {name: states[-1:] for name, states in self._seen.items()}
