"""Compares the records of the updates before a kill with those after it. It does no I/O."""

from __future__ import annotations

from typing import Any, NamedTuple

Record = dict[str, Any]
EXACT, NOT_EXACT, CANNOT_TELL = range(3)
FEWEST_STEPS = 3

_REMEDIES = {
    "weights": "Save and load every module's state_dict, with any average of it.",
    "optimizer": "Save and load its state_dict.",
    "learning rate": "Save and load the scheduler, and the step that it goes by.",
    "random generator": "Save and load its state on every rank, just before the first step.",
    "batch": "Save the place in the data and its epoch, and go on from there.",
}


class Verdict(NamedTuple):
    status: int
    message: str
    needs_control: bool = False  # Only a second resume can say whether the kernels are to blame.


class _Difference(NamedTuple):
    what: str  # It is empty if all that goes into the update is the same.
    detail: str


def find_start(old: list[Record], first: Record) -> int:
    """The number of the update after which the job has resumed, or 0."""

    def items(record: Record, field: str) -> set[str]:
        found = record[field]
        if field == "generators":
            return {f"{name} {state}" for name, states in found.items() for state in states}
        return set(map(repr, found.items())) if isinstance(found, dict) else {repr(found)}

    fields = ("parameters", "state", "batch", "rates", "generators")
    news = [items(first, field) - items(old[0], field) for field in fields]
    scores = [[len(new & items(one, field)) for field, new in zip(fields, news)] for one in old]
    return scores.index(max(scores))


def _first_other(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    return next((name for name in {**old, **new} if old.get(name) != new.get(name)), None)


def _first_lost(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """After a resume the program may hold more modules than before, such as one that it loaded."""
    shared = (name for name in old if name in new)
    return next((name for name in shared if any(one not in new[name] for one in old[name])), None)


def _changing_others(record: Record, history: list[Record]) -> dict[str, Any]:
    """Of the modules that no step calls, only one that changes is state, as an average is."""
    first, last = history[0]["others"], history[-1]["others"]
    return {
        name: [
            one for one in found if one not in first.get(name, ()) or one not in last.get(name, ())
        ]
        for name, found in record["others"].items()
    }


def _lost_generators(old: list[Record], first: Record) -> list[str]:
    """`old` begins with the update that `first` repeats."""
    drawn = {name for record in old for name in record["drawn"]}
    before, after = old[0]["generators"], first["generators"]
    return [name for name in sorted(drawn) if not {*before.get(name, ())} & {*after.get(name, ())}]


def _input_of(old: Record, new: Record, lost: list[str]) -> _Difference | None:
    has_other_batch = old["batch"] != new["batch"]
    if lost:
        also = ", and the batch with it" if has_other_batch else ""
        return _Difference("random generator", f"that of {' and of '.join(lost)}{also}")
    if has_other_batch:
        return _Difference("batch", "the model gets other inputs")
    for name in old["drawn"]:
        if old["generators"][name][-1] != new["generators"].get(name, [None])[-1]:
            return _Difference(
                "random generator", f"that of {name} was restored, and then drawn from"
            )
    return None


def _compare(
    old: Record, new: Record, lost: list[str], history: list[Record]
) -> _Difference | None:
    name = _first_lost(old["parameters"], new["parameters"])
    if name := name or _first_lost(_changing_others(old, history), new["others"]):
        return _Difference("weights", name)
    if name := _first_other(old["state"], new["state"]):
        return _Difference("optimizer", f"its {name}")
    if old["rates"] != new["rates"]:
        was, now = (", ".join(map(repr, one["rates"])) for one in (old, new))
        return _Difference("learning rate", f"it was {was}, and is {now} after the resume")
    if name := _first_other(old["settings"], new["settings"]):
        return _Difference("optimizer", f"its {name}")
    # Buffers are read after the forward pass, so they may only show that its input differs.
    buffer = _first_lost(old["buffers"], new["buffers"])
    if old["gradients"] == new["gradients"] and not buffer:
        return None
    return _input_of(old, new, lost) or _Difference("weights" if buffer else "", buffer or "")


def _first_difference(
    old: list[list[Record]], new: list[list[Record]], start: int
) -> tuple[int, int, _Difference] | None:
    """Both are by rank. Returns the number of the repeated update, and the rank."""
    order = [*_REMEDIES, ""]
    for at in range(max(map(len, new))):
        found = []
        for rank, (before, after) in enumerate(zip(old, new)):
            if at < len(after) and start + at < len(before):
                lost = _lost_generators(before[start:], after[0])
                if difference := _compare(before[start + at], after[at], lost, before):
                    found.append((at, rank, difference))
        if found:
            # A rank whose gradients differ may only have got them from the one that is at fault.
            return min(found, key=lambda one: order.index(one[2].what))
    return None


def judge(
    old: list[list[Record]],
    new: list[list[Record]],
    control: list[list[Record]] | None,
    per_step: int,
) -> Verdict:
    """Each has a list of records for each rank. `control` is of a second resume."""
    start = find_start(old[0], new[0][0])
    if start == 0:
        return Verdict(
            CANNOT_TELL,
            "cannot tell: after the kill the program began again at step 0\n"
            "  It must load its latest checkpoint when the same command is run again.",
        )
    first = start // per_step + 1
    count = min(len(old[0]) - start, len(new[0])) // per_step
    if count < FEWEST_STEPS:
        return Verdict(CANNOT_TELL, too_few(count))
    found = _first_difference(old, new, start)
    if found is None:
        ranks = f"all {len(old)} ranks" if len(old) > 1 else "its one rank"
        return Verdict(
            EXACT,
            f"exact: the job resumed after step {first - 1}, and repeated steps {first} to "
            f"{first + count - 1} with the same bits on {ranks}",
        )
    at, rank, (what, detail) = found
    where = f"in step {first + at // per_step} on rank {rank}"
    # What was restored rightly and goes wrong by itself may be the doing of a kernel.
    is_unexplained = not what or (what in ("weights", "optimizer") and at >= per_step)
    is_unexplained |= what == "weights" and detail in old[rank][start]["buffers"]
    if is_unexplained and control is None:
        return Verdict(CANNOT_TELL, f"cannot tell: the results differ {where}", needs_control=True)
    if is_unexplained and control is not None and _first_difference(new, control, 0):
        return Verdict(
            CANNOT_TELL,
            f"cannot tell: the kernels are not deterministic. All that verify compares was "
            f"restored, but two resumes from the same state give other results, as {where}\n"
            "  Call torch.use_deterministic_algorithms(True), and verify again.",
        )
    if what:
        verb = "differ" if what == "weights" else "differs"
        message = f"not exact: the {what} {verb} first, {where}: {detail}\n  {_REMEDIES[what]}"
        return Verdict(NOT_EXACT, message)
    return Verdict(
        NOT_EXACT,
        f"not exact: the gradients differ {where}, though all that verify compares is the same, "
        "and the kernels are deterministic\n"
        "  Look for a variable, a loss scaler or an attribute of a module that is not saved. On "
        "three ranks or more, DDP also sums in another order after a resume without the "
        "package.",
    )


def too_few(count: int) -> str:
    return (
        f"cannot tell: {count} steps were repeated, and verify needs {FEWEST_STEPS}\n"
        f"  Let the program save at most every {FEWEST_STEPS} steps, and train for longer."
    )
