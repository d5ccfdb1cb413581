"""Reads from the program's stack where it is, and how it has left a loop."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])


def callers() -> Iterator[FrameType]:
    """From the first frame outside this package up to the script, or to the notebook's cell."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in ("dtrain", "_dtrain"):
            yield frame
        if module == "__main__" and frame.f_code.co_name == "<module>":
            return
        frame = frame.f_back


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A Checkpointer gives up its folder when the program drops it, so nothing else may hold it."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: (found := reference()) and found(*arguments)


class _Loop(NamedTuple):
    first: int
    last: int
    variables: tuple[str, ...]  # A `while` loop has none.


def _variables_at(instructions: list[dis.Instruction], start: int) -> tuple[str, ...]:
    names: list[str] = []
    for one in instructions[start:]:
        if one.opname.startswith("STORE_") and one.opname not in ("STORE_ATTR", "STORE_SUBSCR"):
            # Python 3.13 joins two instructions into one.
            stored = one.argval if isinstance(one.argval, tuple) else (one.argval,)
            names += stored[: one.opname.count("STORE_")]
            if "LOAD_" in one.opname:
                break
        elif not one.opname.startswith(("UNPACK_", "EXTENDED_ARG")):
            break
    return tuple(names)


@functools.lru_cache(maxsize=256)
def _loops_in(code: CodeType) -> list[_Loop]:
    instructions = list(dis.get_instructions(code))
    loops = [
        _Loop(one.offset, one.argval, _variables_at(instructions, at + 1))
        for at, one in enumerate(instructions)
        if one.opname == "FOR_ITER"
    ]
    # A jump back may reach a `for` through the prefix of a long argument.
    heads = {loop.first - prefix for loop in loops for prefix in (0, 2)}
    return loops + [
        _Loop(one.argval, one.offset, ())
        for one in instructions
        if one.opcode in _JUMPS
        and one.argval < one.offset
        and one.argval not in heads
        and one.opname != "JUMP_BACKWARD_NO_INTERRUPT"
    ]


def is_inside(code: CodeType, head: int) -> bool:
    """Whether the program is in the body of the `for` at that offset."""
    frame = next((one for one in callers() if one.f_code is code), None)
    if frame is None:
        return False
    end = max((one.last for one in _loops_in(code) if head - 4 <= one.first <= head), default=0)
    return head < frame.f_lasti < end


def rounds_of(frame: FrameType) -> list[list[Any]]:
    """The values of the variables of each loop that the frame is in."""
    loops = [one for one in _loops_in(frame.f_code) if one.first <= frame.f_lasti <= one.last]
    if not loops:
        return []
    values = frame.f_locals
    rounds = [[values.get(name) for name in loop.variables] for loop in loops]
    # Before Python 3.13 that is a copy, which would keep a function's objects alive.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        values.clear()
    return rounds


def instruction_of(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[at]] == "CACHE":
        at -= 2
    return dis.opname[code[at]]


def consumers() -> Iterator[FrameType]:
    """Any generators that wrap ours, such as tqdm's, and then the frame that has the loop."""
    for frame in callers():
        yield frame
        if not frame.f_code.co_flags & inspect.CO_GENERATOR:
            return


def consumer() -> int:
    """Stands for the frame that iterates over the generator which calls this."""
    return [0, *map(id, consumers())][-1]


def how_left(iterating: int) -> str:
    """Call it from a generator that is being closed: "break", "error" or "unknown".

    Python closes a generator in the same way for both, and shows no exception meanwhile. But the
    loop's frame is still at the instruction that has dropped the generator, or that has raised.
    """
    frames = list(consumers())
    if not frames or id(frames[-1]) != iterating:
        return "unknown"
    names = set(map(instruction_of, frames))
    if names & {"POP_TOP", "POP_ITER"}:
        return "break"
    # Something around the generator has ended, as `zip` may.
    return "unknown" if "FOR_ITER" in names else "error"
