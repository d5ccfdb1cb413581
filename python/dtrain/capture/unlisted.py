"""What a module's state_dict leaves out. Only what the training has changed of it is saved."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from dtrain import _private
from dtrain.capture.part import is_of_class


def _is_wrapper(module: torch.nn.Module) -> bool:
    is_compiled = _private.COMPILED_MODULE in _private.submodules(module)
    return is_compiled or isinstance(module, (DistributedDataParallel, DataParallel))


def _version_of(tensor: Any) -> int:
    return 0 if tensor is None or tensor.is_inference() else _private.version_counter(tensor)


def _flips(now: list[bool], first: list[bool]) -> str:
    if now == first:
        return ""
    return "".join("-" if one == other else str(int(one)) for one, other in zip(now, first))


def _unflipped(flips: str, first: list[bool]) -> list[bool]:
    if len(flips) != len(first):
        return first
    return [other if one == "-" else one == "1" for one, other in zip(flips, first)]


class Unlisted:
    """Training modes, `requires_grad`, buffers that are not persistent, and torchmetrics' sums."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._root = root
        self._modules = [one for one in root.modules() if not _is_wrapper(one)]
        self._first_modes, self._first_needs = self._modes(), self._needs()
        self._metrics = {
            str(at): one
            for at, one in enumerate(self._modules)
            if is_of_class(one, "Metric") and _private.metric_defaults.get(one) is not None
        }
        # A cache goes with attributes that we do not see, and the module fills it by itself.
        self._buffers = {
            f"{at}.{name}": (module, name, buffer, _version_of(buffer))
            for at, module in enumerate(self._modules)
            for name in sorted(_private.transient_buffers(module))
            if "cache" not in name and "inv_freq" not in name
            if (buffer := getattr(module, name, None)) is not None
        }

    def _modes(self) -> list[bool]:
        return [one.training for one in self._modules]

    def _parameters(self) -> list[torch.Tensor]:
        each = (_private.own_parameters(module).values() for module in self._modules)
        return [one for parameters in each for one in parameters if one is not None]

    def _needs(self) -> list[bool]:
        return [one.requires_grad for one in self._parameters()]

    def state_dict(self) -> dict[str, Any]:
        buffers = {}
        for key, (module, name, first, version) in self._buffers.items():
            now = getattr(module, name)
            is_changed = now is not first or _version_of(now) != version
            if is_changed and now is not None and now.shape == first.shape:
                buffers[key] = now
        metrics = {
            key: {name: getattr(one, name) for name in _private.metric_fields(one)}
            for key, one in self._metrics.items()
        }
        return {
            "modes": _flips(self._modes(), self._first_modes),
            "requires_grad": _flips(self._needs(), self._first_needs),
            "buffers": buffers,
            "metrics": metrics,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for module, mode in zip(self._modules, _unflipped(state["modes"], self._first_modes)):
            module.training = mode
        for wrapper in reversed([one for one in self._root.modules() if _is_wrapper(one)]):
            wrapper.training = next(wrapper.children()).training
        needs = _unflipped(state["requires_grad"], self._first_needs)
        for parameter, need in zip(self._parameters(), needs):
            if parameter.requires_grad != need:
                parameter.requires_grad_(need)
        for key in state["buffers"].keys() & self._buffers.keys():
            module, name, first, _ = self._buffers[key]
            if state["buffers"][key].shape == first.shape:
                setattr(module, name, first)
                first.detach().copy_(state["buffers"][key])
        for key in state["metrics"].keys() & self._metrics.keys():
            for name, value in state["metrics"][key].items():
                setattr(self._metrics[key], name, value)
            _private.metric_result.set(self._metrics[key], None)
