"""What tells one training from another. runtime/session/ownership.h says how each part is used."""

from __future__ import annotations

import hashlib
import linecache
import os
import pathlib
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from dtrain import _frames

_MOST_ITEMS = 16


def digest(value: object) -> str:
    return hashlib.blake2b(ascii(value).encode(), digest_size=8).hexdigest()


def _is_interactive() -> bool:
    return not hasattr(sys.modules["__main__"], "__file__") and sys.argv[:1] != ["-c"]


def program() -> str:
    file = getattr(sys.modules["__main__"], "__file__", None)
    return os.path.relpath(file) if file else ""


def command() -> str:
    """The program and its arguments, whichever launcher has started it."""
    # A notebook's kernel has other arguments each time.
    if _is_interactive():
        return digest("")
    words = sys.argv[1:]
    # A program may have taken some out. A child of multiprocessing has its parent's only there.
    given = getattr(sys, "orig_argv", [])[1:]
    if given and "--multiprocessing-fork" not in given:
        while given[0].startswith("-") and given[0][:2] not in ("-m", "-c", "-") and given[1:]:
            del given[: 2 if given[0] in ("-X", "-W") else 1]
        words = given[2 if given[0] == "-m" else 1 :]
    kept = [word for word in words if not word.startswith(("--local-rank=", "--local_rank="))]
    return digest([program(), *kept])


def sample(value: Any, depth: int = 0) -> Any:
    """A little of a plain value, the same in every process. None for any other."""
    if isinstance(value, (bool, int, float, str, pathlib.PurePath, range)):
        return str(value)
    if hasattr(value, "shape") and hasattr(value, "tolist"):
        return _sample_of_array(value)
    if type(value) is dict:
        value = list(value.items())
    if not isinstance(value, (list, tuple)) or depth == 4:
        return None
    picked = value[:: len(value) // _MOST_ITEMS + 1]
    items = [sample(item, depth + 1) for item in picked]
    return [len(value), items] if any(items) else None


def _sample_of_array(array: Any) -> Any:
    shape = tuple(array.shape)
    try:
        if hasattr(array, "to_local"):
            array = array.detach().to_local()
        # XLA would compile a graph for each of these, and objects would give their addresses.
        if getattr(array, "is_xla", False) or str(array.dtype) == "object":
            return shape
        while len(array.shape) > 1:
            array = array[array.shape[0] // 2]
        if array.shape:
            array = array[:: array.shape[0] // _MOST_ITEMS + 1]
        return shape, array.tolist()
    except (RuntimeError, IndexError, TypeError, ValueError):
        # It is empty, sparse, lazy or on no device.
        return shape


class Site(NamedTuple):
    """Where in the program a call was made."""

    source: str
    lines: str
    text: str
    round: str
    may_repeat: bool

    @classmethod
    def here(cls) -> Site:
        files, lines, texts = {}, [], []
        rounds: list[Any] = []
        for frame in _frames.callers():
            code = frame.f_code
            source = files[code.co_filename] = linecache.getlines(code.co_filename)
            lines.append((code.co_name, frame.f_lineno))
            line = linecache.getline(code.co_filename, frame.f_lineno).strip()
            texts.append((code.co_name, line if source else code.co_names))
            rounds += map(sample, _frames.rounds_of(frame))
        return cls(
            digest([hashlib.blake2b("".join(one).encode()).digest() for one in files.values()]),
            digest(lines),
            digest(texts),
            # Another cell is another training, and not an edit of the same program.
            digest([[*filter(None, rounds)], texts if _is_interactive() else None]),
            None in rounds or _is_interactive(),
        )

    def again(self, count: int) -> Site:
        """For a framework that is told once to use dtrain, and then trains several times."""
        return self._replace(round=digest([self.round, count])) if count else self


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _describe_data(loader: Any) -> list[Any]:
    """It asks the data set for no sample, which could open files or draw random numbers."""
    data = loader.dataset
    found = [length_of(data), sample(data)]
    for holder, name in [(data, "indices"), (data, "tensors"), (loader.sampler, "indices")]:
        found.append(sample(getattr(holder, "__dict__", {}).get(name)))
    return found


def describe(
    site: Site,
    settings: Mapping[str, object],
    tensors: Mapping[str, Any],
    loaders: list[Any],
    knows_first_state: bool,
) -> dict[str, Any]:
    """The fields of a Training."""
    torch = sys.modules["torch"]
    known = {name: one for name, one in tensors.items() if not torch.nn.parameter.is_lazy(one)}
    shapes = [(name, tuple(one.shape)) for name, one in known.items() if one.requires_grad]
    values = list(known.values())
    # A new head on a pretrained model comes last.
    picked = values[:: len(values) // (2 * _MOST_ITEMS) + 1] + values[-4:]
    seed = torch.initial_seed()
    return {
        "program": digest(program()),
        "command": command(),
        "settings": {"model": digest(shapes), **{k: str(v) for k, v in settings.items()}},
        **site._asdict(),
        # A seed that nobody has chosen takes all 64 bits.
        "seed": str(seed) if seed < 2**32 else "",
        "state": digest([sample(one) for one in picked]) if knows_first_state else "",
        "data": digest([_describe_data(one) for one in loaders]) if loaders else "",
    }
