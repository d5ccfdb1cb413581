"""What a loader draws from: the global generators, and the generators and counters of its parts."""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import functools
import inspect
import json
import operator
import random
import re
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from dtrain.capture import tree
from dtrain.capture.part import is_of_class

# By a path such as "dataset.transform.rng". A global generator's has no dot.
States = dict[str, bytes]

_MOST_OBJECTS = 400
_MOST_ITEMS = 32
_LONGEST_ORDER = 1 << 24
_EPOCH = re.compile("_*(epoch|iteration)")
# Any other number might be a descriptor or describe a cache, and mean nothing in another process.
_COUNTER = re.compile(
    "epoch|iter|step|count|call|pass|seed|pos|offset|cursor|index|idx|seen|round|cycle|yielded"
    "|^_*[nik]$"
)
_PLAIN = (type(None), bool, int, float, str, bytes)


def _is_generator(value: Any) -> bool:
    if isinstance(value, (torch.Generator, random.Random)):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(value, (numpy.Generator, numpy.RandomState))


def dump_torch(state: torch.Tensor) -> bytes:
    return b"t" + ctypes.string_at(state.data_ptr(), state.numel())


def _dump_python(state: tuple[Any, ...]) -> bytes:
    return b"p" + struct.pack("<625I", *state[1]) + json.dumps(state[2]).encode()


def _dump_numpy(tag: bytes, state: dict[str, Any]) -> bytes:
    key = state["state"].pop("key").tobytes() if state["bit_generator"] == "MT19937" else b""
    return tag + json.dumps(state, default=operator.methodcaller("tolist")).encode() + b"\0" + key


def _dump(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return dump_torch(generator.get_state())
    if isinstance(generator, random.Random) or generator is random:
        return _dump_python(generator.getstate())
    if hasattr(generator, "get_state"):
        return _dump_numpy(b"n", generator.get_state(legacy=False))
    return _dump_numpy(b"g", generator.bit_generator.state)


def _load(content: bytes, generator: Any) -> Any:
    """Returns the generator, which is new if there was none."""
    tag, content = content[:1], content[1:]
    if tag == b"t":
        return (generator or torch.Generator()).set_state(tree.tensor_of(content))
    if tag == b"p":
        generator = generator or random.Random()
        generator.setstate((3, struct.unpack_from("<625I", content), json.loads(content[2500:])))
        return generator
    import numpy

    text, _, key = content.partition(b"\0")
    state = json.loads(text)
    if key:
        state["state"]["key"] = numpy.frombuffer(key, numpy.uint32)
    if generator is None:
        bits = {one.__name__: one for one in numpy.random.BitGenerator.__subclasses__()}
        kind = numpy.random.Generator if tag == b"g" else numpy.random.RandomState
        generator = kind(bits[state["bit_generator"]]())
    if tag == b"g":
        generator.bit_generator.state = state
    else:
        generator.set_state(state)
    return generator


def _globals() -> dict[str, Any]:
    found = {"python": random, "torch": torch.default_generator}
    if "numpy.random" in sys.modules:
        found["numpy"] = sys.modules["numpy.random"]
    # A loader's worker is forked, and then counts as not initialised.
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return found


def read_globals() -> States:
    return {name: _dump(one) for name, one in _globals().items()}


def write_globals(states: States) -> None:
    for name, generator in _globals().items():
        if name in states:
            _load(states[name], generator)


@functools.lru_cache(maxsize=256)
def _methods_of(kind: Any) -> list[Any]:
    own = (base for base in kind.__mro__ if not base.__module__.startswith("torch."))
    return [one for base in own for one in vars(base).values() if inspect.isfunction(one)]


def _named_generators(function: Any) -> Iterator[tuple[str, Any]]:
    """Those that a function has from its module or its closure."""
    codes = [function.__code__]
    named: dict[str, Any] = {}
    for code in codes:
        codes += [one for one in code.co_consts if inspect.iscode(one)]
        named.update((name, function.__globals__.get(name)) for name in code.co_names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            named[name] = cell.cell_contents
    return ((f"&{name}", one) for name, one in named.items() if _is_generator(one))


def _children_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, dict)):
        if len(value) > _MOST_ITEMS:
            return {}
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__}
    if inspect.isfunction(value):
        return dict(_named_generators(value))
    kind: Any = type(value)
    return {k: v for one in _methods_of(kind) for k, v in _named_generators(one)}


def _is_closed_to_us(value: Any) -> bool:
    is_loader = is_of_class(value, "DataLoader") or is_of_class(value, "_BaseDataLoaderIter")
    return is_loader or isinstance(value, (*_PLAIN, type, type(sys), torch.Tensor))


def _mark_of(value: Any) -> tuple[int, int]:
    return id(value), len(value) if isinstance(value, (list, dict, set, collections.deque)) else 0


class _Holder:
    """An object whose attributes are watched."""

    def __init__(self, owner: Any) -> None:
        """A wrapper comes as a weak reference, since a cycle would keep its workers alive."""
        self._owner, self._is_weak = owner, isinstance(owner, weakref.ref)
        fields = self.fields
        self.epoch_owner = owner if self._has_epoch(owner) else None
        numbers = {k: v for k, v in fields.items() if type(v) in (int, float)}
        self.first = {k: v for k, v in numbers.items() if _COUNTER.search(str(k))}
        if self.epoch_owner is not None:
            self.first["epoch"] = owner.epoch
        self._marks = self._read_marks()
        self.generators: list[str] = []
        self.survey()

    @property
    def fields(self) -> dict[str, Any]:
        return getattr(self._owner() if self._is_weak else self._owner, "__dict__", {})

    @staticmethod
    def _has_epoch(owner: Any) -> bool:
        return hasattr(type(owner), "set_epoch") and type(getattr(owner, "epoch", None)) is int

    def survey(self) -> None:
        self.generators = [k for k, v in self.fields.items() if v is None or _is_generator(v)]

    def _read_marks(self) -> dict[str, tuple[int, int]]:
        fields = self.fields.items()
        return {k: _mark_of(v) for k, v in fields if type(v) not in _PLAIN and not _is_generator(v)}

    def number(self, key: str) -> Any:
        if key == "epoch" and self.epoch_owner is not None:
            return self.epoch_owner.epoch
        return self.fields.get(key)

    def put_number(self, key: str, value: Any) -> None:
        if self.number(key) == value:
            return
        if key == "epoch" and self.epoch_owner is not None:
            self.epoch_owner.set_epoch(value)
        else:
            self.fields[key] = value

    def counters(self, with_seeds: bool) -> Iterator[tuple[str, Any]]:
        """One that has changed beside another attribute may belong to that, as to a cache."""
        for key, first in self.first.items():
            value = self.number(key)
            is_wanted = _EPOCH.fullmatch(key) or (with_seeds and "seed" in key)
            if type(value) in (int, float) and (
                is_wanted or (value != first and self._read_marks() == self._marks)
            ):
                yield key, value


class Inventory:
    def __init__(self, roots: dict[str, Any]) -> None:
        """Of a root that is a weak reference, only the attributes count."""
        self._holders: dict[str, _Holder] = {}
        self._generators: dict[str, Any] = {}  # Those that are no object's attribute.
        self._orders: dict[str, tuple[Any, list[Any]]] = {}
        waiting, seen = collections.deque(roots.items()), {id(torch.default_generator)}
        while waiting and len(seen) < _MOST_OBJECTS:
            path, value = waiting.popleft()
            if id(value) in seen or _is_closed_to_us(value):
                continue
            seen.add(id(value))
            if _is_generator(value):
                self._generators[f"{path}."] = value
                continue
            children = _children_of(value)
            is_wrapper = path in roots and isinstance(value, weakref.ref)
            fields = getattr(value() if is_wrapper else value, "__dict__", None)
            if isinstance(fields, dict) and not inspect.isroutine(value):
                self._holders[path] = _Holder(value)
                own = {k: v for k, v in fields.items() if not _is_generator(v)}
                children = {**children, **own}
                if isinstance(value, IterableDataset) or re.fullmatch(r"sampler\d+", path):
                    self._note_orders(path, fields)
            waiting += ((f"{path}.{key}", one) for key, one in children.items())
        self._select()

    def _select(self) -> None:
        self._watched = [(k, v) for k, v in self._holders.items() if v.first or v.generators]

    def _note_orders(self, path: str, fields: dict[str, Any]) -> None:
        for key, value in fields.items():
            is_array = type(value).__name__ == "ndarray" and value.dtype.kind in "iu"
            is_order = type(value) is list or (is_array and value.ndim == 1)
            # A longer one is the data itself, such as a text's tokens.
            if is_order and len(value) <= _LONGEST_ORDER and key != "data_source":
                self._orders[f"{path}.{key}"] = value, value.copy()

    def survey(self) -> None:
        """Finds the generators that the objects have made for themselves since."""
        for holder in self._holders.values():
            holder.survey()
        self._select()

    def read_own(self, with_seeds: bool = False) -> States:
        states = {path: _dump(one) for path, one in self._generators.items()}
        for path, holder in self._watched:
            fields = holder.fields
            for key in holder.generators:
                if (value := fields.get(key)) is not None and _is_generator(value):
                    states[f"{path}.{key}"] = _dump(value)
            for key, number in holder.counters(with_seeds):
                states[f"{path}.{key}"] = b"#" + json.dumps(number).encode()
        return states

    def read(self, with_seeds: bool = False) -> States:
        return {**self.read_own(with_seeds), **read_globals()}

    def has_generators(self) -> bool:
        return any(content[:1] != b"#" for content in self.read_own().values())

    def write(self, states: States, is_whole: bool = False) -> None:
        """With `is_whole`, a counter that is left out goes back to its first value."""
        for path, holder in self._watched if is_whole else ():
            for key, _ in [*holder.counters(with_seeds=False)]:
                if f"{path}.{key}" not in states:
                    holder.put_number(key, holder.first[key])
        # `set_epoch` may draw or seed, so the numbers come first.
        for path, content in sorted(states.items(), key=lambda pair: pair[1][:1] != b"#"):
            parent, _, key = path.rpartition(".")
            found = self._holders.get(parent)
            if path in self._generators:
                _load(content, self._generators[path])
            elif found is not None and content[:1] == b"#":
                found.put_number(key, json.loads(content[1:]))
            elif found is not None:
                found.fields[key] = _load(content, found.fields.get(key))
                if key not in found.generators:
                    self.survey()
        write_globals(states)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        states = self.read(with_seeds=True)
        try:
            yield
        finally:
            self.write(states, is_whole=True)

    @staticmethod
    def epochs_in(states: States) -> dict[str, int]:
        named = (path for path in states if _EPOCH.fullmatch(path.rpartition(".")[2]))
        return {path: json.loads(states[path][1:]) for path in named}

    def watch_epochs(self) -> Callable[[], bool]:
        """Returns what says once whether `set_epoch` has been called since, which 0 cannot show."""
        owners = [one.epoch_owner for one in self._holders.values() if one.epoch_owner is not None]
        owners = [one for one in owners if "set_epoch" not in vars(one)]

        def set_epoch(owner: Any, *given: Any, **named: Any) -> Any:
            vars(owner).pop("set_epoch", None)
            return owner.set_epoch(*given, **named)

        for owner in owners:
            owner.set_epoch = functools.partial(set_epoch, owner)
        return lambda: None in [vars(one).pop("set_epoch", None) for one in owners]

    def set_epochs(self, epochs: dict[str, int]) -> None:
        self.write({path: b"#%d" % epoch for path, epoch in epochs.items()})

    def read_orders(self) -> States:
        """Of the lists that a sampler or a stream has shuffled in place."""
        orders = {}
        for path, (live, first) in self._orders.items():
            if type(live) is not list:
                if (live != first).any():
                    orders[path] = live.tobytes()
            elif len(live) == len(first) and not all(map(operator.is_, live, first)):
                places = {id(one): at for at, one in enumerate(first)}
                with contextlib.suppress(KeyError):
                    orders[path] = array.array("I", [places[id(one)] for one in live]).tobytes()
        return orders

    def write_orders(self, orders: States) -> None:
        for path in {*orders, *self.read_orders()} & self._orders.keys():
            live, first = self._orders[path]
            if path not in orders:
                live[:] = first
            elif type(live) is not list:
                if len(orders[path]) == live.nbytes:
                    live[:] = sys.modules["numpy"].frombuffer(orders[path], live.dtype)
            elif len(places := array.array("I", orders[path])) == len(first):
                live[:] = [first[at] for at in places]
