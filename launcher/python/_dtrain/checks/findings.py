"""How a check reports."""

from __future__ import annotations

from typing import Any

from _dtrain import channel, rank, slot

_reported: set[str] = set()


def step() -> int:
    """That of the latest update, or of the one that a Checkpointer has under way."""
    return int(slot.own()[slot.STEP])


def report(kind: str, message: str, at: int | None = None) -> None:
    if channel.current is not None and kind not in _reported:
        _reported.add(kind)
        channel.current.send("RankFinding", kind=kind, step=at or step(), message=message)


class Fingerprints:
    """For the supervisor to compare with those of the group's other ranks."""

    def __init__(self, torch: Any, group: Any, values: list[Any], **fields: Any) -> None:
        members = torch.distributed.get_process_group_ranks(group)
        own = torch.distributed.get_rank()
        # The supervisor knows the ranks by the launcher's numbers.
        self._is_known = (str(own), str(torch.distributed.get_world_size())) == (
            rank.launch_variables["RANK"],
            rank.launch_variables["WORLD_SIZE"],
        )
        self._values = values
        self.is_on_device = any(not getattr(one, "is_cpu", True) for one in values)
        self.fields = {
            "members": []
            if len(members) == torch.distributed.get_world_size()
            else sorted(members),
            "collectives": 0,
            "rates": "",
            "names": [],
            **fields,
            **({} if own == min(members) else {"names": [], "advice": ""}),
        }

    def send(self) -> None:
        if channel.current is not None and self._is_known:
            channel.current.send(
                "RankFingerprints", values=[*map(int, self._values)], **self.fields
            )
