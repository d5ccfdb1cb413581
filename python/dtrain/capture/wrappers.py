"""What a DistributedDataParallel has besides its module: its buckets, and its hook's state."""

from __future__ import annotations

from typing import Any

import torch

from dtrain import _private
from dtrain.capture import buckets
from dtrain.capture.values import Fields


class Wrapper:
    def __init__(self, ddp: Any) -> None:
        self.ddp = ddp
        self._layout: list[list[int]] | None = None
        self._hooks: dict[int, Fields] = {}
        self._restored: dict[str, Any] | None = None

    def hook_states(self) -> list[Fields]:
        """The program may register a hook after it has made the Checkpointer."""
        for at, (_, state) in enumerate(_private.communication_hooks.get(self.ddp, [])):
            is_stateless = state is None or isinstance(state, torch.distributed.ProcessGroup)
            if not is_stateless and at not in self._hooks:
                self._hooks[at] = Fields(state)
        return list(self._hooks.values())

    @property
    def is_whole(self) -> bool:
        return bool(self._layout) or not buckets.are_unsettled(self.ddp, bool(self._hooks))

    def state_dict(self) -> dict[str, Any]:
        """A collective, until a step has settled the buckets."""
        hooks = self.hook_states()
        self._layout = self._layout or buckets.find_layout(self.ddp, bool(hooks))
        return {
            "bucket_order": self._layout and [one for bucket in self._layout for one in bucket],
            "bucket_sizes": [len(bucket) for bucket in self._layout or ()],
            "syncs_buffers": self.ddp.require_forward_param_sync,
            "hooks": [one.state_dict() for one in hooks],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._restored = state

    def begin(self) -> None:
        """A collective. It may come again, before the first step."""
        if self._restored is None:
            return
        hooks = self.hook_states()
        order, sizes = self._restored["bucket_order"], self._restored.get("bucket_sizes", [])
        if order and self._layout is None:
            self._layout = buckets.impose(self.ddp, order, sizes, bool(hooks))
        self.ddp.require_forward_param_sync = self._restored["syncs_buffers"]
        for hook, state in zip(hooks, self._restored.get("hooks", ())):
            hook.load_state_dict(state)

    def let_go(self) -> None:
        self._restored = None
