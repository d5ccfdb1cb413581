"""DeepSpeed's engine: its module, its counters, and the part of ZeRO's state that a rank has."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job
from dtrain.capture import tree
from dtrain.capture.modules import ModulePart
from dtrain.capture.part import Part, is_of_class
from dtrain.capture.pieces import Capture, Rules
from dtrain.capture.saved import Saved
from dtrain.capture.settings import unwrapped

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
# These entries of its optimizer's state_dict follow from the program's configuration.
_SET_UP = ("param_slice_mappings", "zero_stage", "ds_version", "clip_grad")
_FINITE = Rules(must_be_finite=True)


def with_parts(tracked: dict[str, Any]) -> dict[str, Any]:
    """An engine brings its optimizer and scheduler, under the program's names if it has any."""
    found = dict(tracked)
    for name, engine in tracked.items():
        if not is_of_class(engine, "DeepSpeedEngine"):
            continue
        found[name] = EngineModule(name, engine)
        for kind, own in (("optimizer", engine.optimizer), ("scheduler", engine.lr_scheduler)):
            if own is None or is_of_class(own, "DeepSpeedZeRoOffload"):
                continue
            named = (key for key, one in tracked.items() if unwrapped(one) is unwrapped(own))
            key = next(named, f"{name}_{kind}")
            found[key] = own if unwrapped(own) is own else EngineOptimizer(key, own)
    return found


class EngineModule(ModulePart):
    """Under ZeRO 3 a rank has a range of each parameter's elements, which are stored as one."""

    def __init__(self, name: str, engine: Any) -> None:
        super().__init__(name, engine.module)
        self._engine = engine
        self._spans_job = dist.get_world_size(engine.data_parallel_group) == dist.get_world_size()
        parameters = self.owner.state_dict(keep_vars=True).items()
        self._divided = self._named({k: one for k, one in parameters if hasattr(one, "ds_tensor")})
        for key, one in self._divided.items():
            group, part = one.ds_process_group, one.ds_tensor
            if dist.get_world_size(group) != dist.get_world_size() or part.numel() < part.ds_numel:
                raise CheckpointError(
                    f"cannot save '{name}/{key}', which ZeRO 3 keeps on NVMe or divides among only "
                    "some ranks"
                )

    @property
    def is_whole(self) -> bool:
        """DeepSpeed keeps the gradients of an accumulation where we cannot reach them."""
        engine = self._engine
        counts_itself = _private.accumulation_boundary(engine) is None
        return not (counts_itself and engine.micro_steps % engine.gradient_accumulation_steps())

    def replicated_parameters(self) -> list[torch.Tensor]:
        # An expert's parameters say that they are not reduced over all ranks.
        parameters = self.owner.parameters() if self._spans_job and not self._divided else ()
        return [one for one in parameters if getattr(one, "allreduce", True)]

    def live(self) -> dict[str, Any]:
        return {k: one for k, one in super().live().items() if not hasattr(one, "ds_tensor")}

    @staticmethod
    def _range_of(parameter: Any) -> tuple[int, torch.Tensor]:
        first = dist.get_rank(parameter.ds_process_group) * parameter.ds_tensor.numel()
        return first, parameter.ds_tensor.detach()[: max(parameter.ds_numel - first, 0)]

    def capture(self, capture: Capture) -> dict[str, Any]:
        entry = super().capture(capture)
        nodes: dict[int, Any] = {}
        for key, one in self._divided.items():
            if id(one) not in nodes:
                nodes[id(one)] = capture.add_range(
                    f"{self.name}/{key}", one.ds_shape, *self._range_of(one), one.requires_grad
                )
            entry["state"][key] = nodes[id(one)]
        return {**entry, "counters": {name: getattr(self._engine, name) for name in _COUNTERS}}

    def _undivided(self, entry: dict[str, Any]) -> dict[str, Any]:
        state = {key: one for key, one in entry["state"].items() if key not in self._divided}
        return {**entry, "state": state}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        for key, one in self._divided.items():
            if key not in entry["state"]:
                raise saved.refusal(f"it lacks '{self.name}/{key}'")
            whole = torch.empty(one.ds_shape, dtype=one.dtype, device="meta")
            saved.check(entry["state"][key], whole, f"{self.name}/{key}")
        super().check(self._undivided(entry), saved)

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        if self._divided:
            self._engine.optimizer.checkpoint_event_prologue()
        super().read(self._undivided(entry), saved)
        for key, one in self._divided.items():
            first, values = self._range_of(one)
            saved.fill_range(entry["state"][key], values, first)
        for name, count in entry.get("counters", {}).items():
            setattr(self._engine, name, count)

    def begin(self) -> None:
        if self._divided:
            self._engine.optimizer.checkpoint_event_epilogue()
        super().begin()


class _Updates(torch.optim.Optimizer):
    """Its step follows each of DeepSpeed's, which steps the real optimizer once for each group."""

    hides_gradients = True

    def __init__(self) -> None:
        super().__init__([{"params": []}], {})

    def step(self, closure: Any = None) -> Any:
        """Only its hooks matter."""


class EngineOptimizer(Part):
    """It goes through DeepSpeed's own state_dict, and so resumes on as many ranks."""

    kind = "deepspeed"

    def __init__(self, name: str, optimizer: Any) -> None:
        if getattr(optimizer, "swap_optimizer", False):
            raise CheckpointError(f"cannot track '{name}', whose state is on NVMe; offload to cpu")
        super().__init__(name, optimizer)
        self.optimizer, self.updates = unwrapped(optimizer), _Updates()
        own_step = optimizer.step

        def step(*arguments: Any, **options: Any) -> Any:
            result = own_step(*arguments, **options)
            self.updates.step()
            return result

        optimizer.step = step

    def state(self) -> Any:
        state = self.owner.state_dict()
        if "loss_scaler" in state:
            scaler = vars(state["loss_scaler"])
            state["loss_scaler"] = {k: v for k, v in scaler.items() if type(v) in (int, float)}
        return {key: value for key, value in state.items() if key not in _SET_UP}

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        if saved.world_size != place_in_job()[1]:
            raise saved.refusal(
                f"DeepSpeed had divided '{self.name}' among {saved.world_size} ranks, so resume it "
                "on as many"
            )
        if entry["set_up"] != self._set_up():
            raise saved.refusal(
                f"'{self.name}' is {entry['set_up']} there and {self._set_up()} here"
            )

    def _set_up(self) -> str:
        return f"{type(self.optimizer).__name__} in {type(self.owner).__name__}"

    def capture(self, capture: Capture) -> dict[str, Any]:
        return {"state": capture.encode(self.name, self.state(), _FINITE), "set_up": self._set_up()}

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        def fetch(node: Any, live: Any) -> torch.Tensor:
            stored = saved.stored(node)
            if not torch.is_tensor(live) or (live.shape, live.dtype) != (
                stored.shape,
                stored.dtype,
            ):
                return saved.fetch(node)
            saved.fill(node, live, self.name)
            return torch.as_tensor(live)

        live = self.owner.state_dict()
        state = {**live, **tree.decode(entry["state"], fetch, live)}
        if "loss_scaler" in live:
            vars(live["loss_scaler"]).update(state["loss_scaler"])
            state["loss_scaler"] = live["loss_scaler"]
        if is_of_class(self.owner, "ZeROOptimizer"):
            self.owner.load_state_dict([state] * saved.world_size, load_from_fp32_weights=True)
        else:
            self.owner.load_state_dict(state)

    def bookmark(self) -> Callable[[], object]:
        groups = self.optimizer.param_groups
        settings = [
            copy.deepcopy({k: v for k, v in one.items() if k != "params"}) for one in groups
        ]
        return lambda: [
            one.update(kept) for one, kept in zip(self.optimizer.param_groups, settings)
        ]
