"""What the probe knows under --track, for a script that uses the tracker itself."""

from __future__ import annotations

from typing import Any

from _dtrain import rank
from _dtrain.trackers.files import Place


class Job:
    def __init__(self) -> None:
        variables = rank.launch_variables
        tracker, self.id = variables["DTRAIN_TRACK"].split(":")
        self.place = Place(variables["DTRAIN_RUN_DIR"], tracker)
        self.rank = int(variables["RANK"])
        self.is_on_first_node = variables["GROUP_RANK"] == "0"
        self.opener = {"attempt": int(variables["TORCHELASTIC_RESTART_COUNT"]), "rank": self.rank}

    def is_taken(self, place: dict[str, Any]) -> bool:
        """Whether another rank of this attempt writes to the run."""
        other = place.get("opened_by", self.opener)
        return bool(other["attempt"] == self.opener["attempt"] and other["rank"] != self.rank)
