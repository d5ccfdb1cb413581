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
        self._order: list[int] | None = None
        self._hooks: dict[int, Fields] = {}
        self._restored: dict[str, Any] | None = None

    def hook_states(self) -> list[Fields]:
        """The program may register a hook after it has made the Checkpointer."""
        for at, (_, state) in enumerate(_private.communication_hooks.get(self.ddp, [])):
            is_stateless = state is None or isinstance(state, torch.distributed.ProcessGroup)
            if not is_stateless and at not in self._hooks:
                self._hooks[at] = Fields(state)
        return list(self._hooks.values())

    def state_dict(self) -> dict[str, Any]:
        """A collective, until a step has settled the buckets."""
        hooks = self.hook_states()
        self._order = self._order or buckets.find_order(self.ddp, bool(hooks))
        return {
            "bucket_order": self._order,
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
        if self._restored["bucket_order"]:
            buckets.impose_order(self.ddp, self._restored["bucket_order"], bool(hooks))
        self.ddp.require_forward_param_sync = self._restored["syncs_buffers"]
        for hook, state in zip(hooks, self._restored.get("hooks", ())):
            hook.load_state_dict(state)

    def let_go(self) -> None:
        self._restored = None
