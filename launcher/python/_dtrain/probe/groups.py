"""Follows the program's process groups, and answers the agent's questions while they wait.

That takes a thread, which starts with the first group. A group has threads of its own, so a program
that forks is no worse off for ours.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import select
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from _dtrain import channel, harmless, rank, slot
from _dtrain.probe import ending, errors, flight_recorder, rendezvous, stuck

MILLISECONDS_BETWEEN_LOOKS = 200


class Watcher:
    def __init__(self, c10d: Any) -> None:
        self._c10d = c10d
        self._members: dict[str, list[int]] = {}
        self._recorder = flight_recorder.Reader()
        self._left_with = ""
        self._has_thread = False
        self._is_inside_torch = _thread.allocate_lock()

    def on_group_made(self) -> None:
        self._left_with = ""
        if self._has_thread:
            self._members.clear()
            self._recorder.forget()
        elif channel.current is not None:
            self._has_thread = True
            # Python ends a thread that outlives it in a way that aborts PyTorch's C++.
            atexit.register(self._stop)
            _thread.start_new_thread(self._serve, (channel.current,))

    def on_group_destroyed(self) -> None:
        self._note_members()
        self._left_with = ending.format_chain(sys.exc_info()[1])

    def read_collectives(self, frames: Iterable[FrameType]) -> dict[str, Any]:
        self._note_members()
        frames = [*frames]
        found: dict[str, Any] = {
            "groups": self._recorder.read(self._members),
            "is_making_group": any(frame.f_code.co_name == "new_group" for frame in frames),
        }
        for frame in frames:
            if frame.f_globals is vars(self._c10d) and frame.f_code.co_name in ("send", "recv"):
                with harmless:
                    found["exchange"] = {"name": frame.f_code.co_name, "peer": self._peer_in(frame)}
        return found

    def _peer_in(self, frame: FrameType) -> int:
        """The recorder does not have Gloo's sends and receives."""
        given, name = frame.f_locals, "dst" if frame.f_code.co_name == "send" else "src"
        if given[name] is not None:
            return int(given[name])
        group = given["group"] or self._c10d.GroupMember.WORLD
        return int(self._c10d.get_global_rank(group, given[f"group_{name}"]))

    def _has_unfinished_collective(self) -> bool:
        groups = self.read_collectives(())["groups"]
        return any(not call["is_done"] for group in groups for call in group["calls"])

    def _stop(self) -> None:
        if channel.current is not None:
            self._is_inside_torch.acquire(timeout=1)

    def _note_members(self) -> None:
        world = self._c10d._world
        for group, name in list(world.pg_names.items()):
            if name not in self._members and group in world.pg_group_ranks:
                self._members[name] = [] if name == "0" else list(world.pg_group_ranks[group])

    def _count_collectives(self) -> int:
        count = 0
        for group in list(self._c10d._world.pg_map):
            for device in group._device_types:
                with harmless:
                    count += group._get_backend(device)._get_sequence_number_for_group()
        return count

    def _serve(self, agent: channel.Channel) -> None:
        with harmless:
            agent.send_plain("Listening")
            waiting = select.poll()
            waiting.register(agent.socket, select.POLLIN)
            counted, watch = None, stuck.Watch(self._has_unfinished_collective)
            while True:
                has_news = waiting.poll(MILLISECONDS_BETWEEN_LOOKS)
                requests = agent.receive() if has_news else []
                with self._is_inside_torch, harmless:
                    for request in requests:
                        if request["type"] == "inspect":
                            agent.send("Inspected", **self._inspect(request["stacks"]))
                    if counted != (counted := self._count_collectives()):
                        slot.own()[slot.LAST_COLLECTIVE] = time.monotonic_ns()
                    watch.look()
                agent.flush()

    def _inspect(self, with_stacks: bool) -> dict[str, Any]:
        main = threading.main_thread().ident or 0
        answer: dict[str, Any] = {}
        with harmless:
            top = sys._current_frames().get(main)
            frames = [frame for frame, _ in traceback.walk_stack(top)] if top else []
            answer["collectives"] = self.read_collectives(frames)
        if with_stacks:
            # With the interpreter's lock held, no thread's stack changes while it is read.
            faulthandler.dump_traceback(rank.stacks_file)
            handled: Any = (
                sys._current_exceptions().get(main) if sys.version_info >= (3, 10) else None
            )
            error = handled[1] if isinstance(handled, tuple) else handled
            answer["exception"] = ending.format_chain(error or errors.uncaught()) or self._left_with
        return answer


_watchers: list[Watcher] = []


def read_collectives(frames: Iterable[FrameType]) -> dict[str, Any]:
    """`frames` are where the main thread is, or where it raised."""
    return _watchers[0].read_collectives(frames)


def _note_size(size: int) -> None:
    rank.has_had_group = True
    if size == int(rank.launch_variables["WORLD_SIZE"]):
        rank.has_had_whole_group = True
    elif not rank.has_had_whole_group:
        from _dtrain.probe import world

        world.on_partial_group(size)


def install(torch: Any) -> None:
    flight_recorder.switch_on(torch.__version__)
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    update_default_group = c10d._update_default_pg
    watcher = Watcher(c10d)
    handler = rendezvous.Rendezvous(c10d)

    def update(group: Any) -> None:
        update_default_group(group)
        with harmless:
            if group is None:
                watcher.on_group_destroyed()
            else:
                watcher.on_group_made()
                handler.on_group_made()
                _note_size(group.size())

    c10d._update_default_pg = update
    c10d.rendezvous = handler
    _watchers.append(watcher)
