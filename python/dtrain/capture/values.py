"""Plain values: a dict or list, a function's variables, and the attributes of an object."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import random
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from dtrain._errors import CheckpointError
from dtrain.capture import tree
from dtrain.capture.part import Accessors, Part
from dtrain.capture.pieces import Capture
from dtrain.capture.saved import Saved

Path = tuple[Any, ...]
_SEQUENCES = (list, collections.deque)


def _is_array(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or type(value).__name__ == "ndarray"


def _items_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (tuple, *_SEQUENCES)) else ()


def _changeable(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, (dict, set, *_SEQUENCES)) or _is_array(value):
        yield path, value
    for key, item in _items_of(value):
        yield from _changeable(item, (*path, key))


def _at(value: Any, path: Path) -> Any:
    try:
        for key in path:
            # Asking a defaultdict would add the key.
            value = value.get(key) if isinstance(value, dict) else value[key]
    except (LookupError, TypeError):
        return None
    return value


def _fits(live: Any, other: Any) -> bool:
    return bool(_is_array(live) and (live.shape, live.dtype) == (other.shape, other.dtype))


class ValuesPart(Part):
    """The program may have other names for what is inside, so that is restored in place.

    That holds for what is still the object that it was at the start. Whatever the program has put
    there since is made anew, since the first object may by now be something else's.
    """

    def __init__(self, name: str, values: Any) -> None:
        if isinstance(values, dict) and values.keys() == {"state", "param_groups"}:
            raise CheckpointError(
                f"'{name}' is a copy of an optimizer's state, which does not follow the training; "
                "track the optimizer itself"
            )
        super().__init__(name, values)
        self._first: dict[Path, Any] = {}
        self._rebound: set[str] = set()

    def note_first(self) -> None:
        self._first = dict(_changeable(self.owner))

    def state(self) -> Any:
        return dict(self.owner) if isinstance(self.owner, dict) else list(self.owner)

    def _find_rebound(self) -> list[str]:
        return [repr(path) for path, one in self._first.items() if _at(self.owner, path) is not one]

    def capture(self, capture: Capture) -> dict[str, Any]:
        state = capture.encode_shared(self.name, self.state())
        return {"state": state, "rebound": self._find_rebound()}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        self._rebound = set(entry.get("rebound", ()))
        kept = {id(one) for path, one in self._first.items() if repr(path) not in self._rebound}
        kept -= {id(one) for path, one in self._first.items() if repr(path) in self._rebound}

        def fetch(node: Any, live: Any) -> torch.Tensor:
            if id(live) not in kept or not _fits(live, saved.stored(node)) or live.is_sparse:
                return saved.fetch(node, live)
            if 0 in live.stride():
                return saved.fetch(node, live)
            saved.fill(node, live, self.name)
            return live

        self.put(tree.decode(entry["state"], fetch, self.owner))

    def put(self, state: Any) -> None:
        if isinstance(state, dict) != isinstance(self.owner, dict):
            raise CheckpointError(f"'{self.name}' was saved as a {type(state).__name__}")
        self._merge((), state)

    def _merge(self, path: Path, new: Any) -> Any:
        old = None if repr(path) in self._rebound else self._first.get(path)
        if _is_array(new):
            return _copy_into(old, new)
        merged = [(key, self._merge((*path, key), item)) for key, item in _items_of(new)]
        if type(new) is tuple:
            return tuple(item for _, item in merged)
        target: Any = old if type(old) is type(new) or not path else new
        if isinstance(new, dict):
            target.clear()
            for key, item in merged:
                target[key] = item
        elif isinstance(new, _SEQUENCES):
            target.clear()
            target.extend(item for _, item in merged)
        elif isinstance(new, set) and target is not new:
            target.clear()
            target.update(new)
        return target

    def bookmark(self) -> Any:
        self._rebound = set(self._find_rebound())
        return super().bookmark()


def _copy_into(old: Any, new: Any) -> Any:
    if old is new or isinstance(old, torch.Tensor) != isinstance(new, torch.Tensor):
        return new
    if not _fits(old, new):
        return new
    # It may be a view that cannot be written to.
    with contextlib.suppress(RuntimeError, ValueError):
        (old.detach() if isinstance(old, torch.Tensor) else old)[...] = new
        return old
    return new


class Variables:
    def __init__(self, frame: FrameType, names: tuple[str, ...]) -> None:
        self._frame, self._names = frame, names
        code = frame.f_code
        own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._local = own & {*names}
        for name in names:
            if name not in own and name not in code.co_names and name not in frame.f_globals:
                raise NameError(f"dtrain.variables cannot find {name!r} in {code.co_name}")

    def state_dict(self) -> dict[str, Any]:
        local = self._frame.f_locals if self._local else {}
        scopes = ((k, local if k in self._local else self._frame.f_globals) for k in self._names)
        return {name: scope[name] for name, scope in scopes if name in scope}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        local = self._frame.f_locals if self._local else {}
        for name in state.keys() & self._names:
            (local if name in self._local else self._frame.f_globals)[name] = state[name]
        # Before Python 3.13 that was a copy.
        if self._local and sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), 0)


def variables(*names: str) -> Variables:
    """The caller's variables of these names, for a Checkpointer to track.

        dtrain.Checkpointer({"model": model, "loop": dtrain.variables("best_loss", "total")})

    A restore assigns to them.
    """
    return Variables(sys._getframe(1), names)


def generator_accessors(value: Any) -> Accessors | None:
    if isinstance(value, torch.Generator):
        return Accessors(value.get_state, value.set_state)
    if isinstance(value, random.Random):
        return Accessors(value.getstate, value.setstate)
    if type(value).__name__ == "RandomState":
        return Accessors(lambda: value.get_state(legacy=False), value.set_state)
    if hasattr(value, "bit_generator"):
        bits = value.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None


def is_storable(value: Any) -> bool:
    try:
        tree.encode(value, "", lambda *_: None)
    except CheckpointError:
        return False
    return True


class Fields:
    """The data of an object that the program has not named. Its other attributes are its set-up."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._first = {k: v for k, v in self._all().items() if isinstance(v, (int, float, str))}

    def _all(self) -> dict[Any, Any]:
        owner = self._owner
        if isinstance(owner, (dict, list)):
            return dict(_items_of(owner))
        slots = (one for kind in type(owner).__mro__ for one in getattr(kind, "__slots__", ()))
        names = [*getattr(owner, "__dict__", ()), *slots]
        return {name: getattr(owner, name) for name in names if hasattr(owner, name)}

    def state_dict(self) -> dict[Any, Any]:
        state = {}
        for key, value in self._all().items():
            if (generator := generator_accessors(value)) is not None:
                state[key] = generator.state_dict()
            elif is_storable(value) and (key not in self._first or self._first[key] is not value):
                state[key] = value
        return state

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        live = self._all()
        for key, value in {**self._first, **state}.items():
            if (generator := generator_accessors(live.get(key))) is not None:
                generator.load_state_dict(value)
            elif isinstance(self._owner, list):
                self._owner[key : key + 1] = [value]
            elif isinstance(self._owner, dict):
                self._owner[key] = value
            elif live.get(key) is not value:
                setattr(self._owner, key, value)
