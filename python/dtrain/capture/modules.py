"""Modules: plain, compiled, in DistributedDataParallel, or made of DTensors as under FSDP2."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from dtrain import _private
from dtrain._errors import CheckpointError
from dtrain._ranks import place_in_job
from dtrain.capture import pretrained, subclasses, tensors, tree
from dtrain.capture.gathered import Gathered
from dtrain.capture.part import Part, copy_small, is_of_class
from dtrain.capture.pieces import OWN, Capture, Rest, Rules
from dtrain.capture.saved import Saved
from dtrain.capture.unlisted import Unlisted
from dtrain.capture.wrappers import Wrapper

_STATISTICS = ("running_mean", "running_var")


def _plain_name(module: Any, key: str) -> str:
    """Without the wrappers' own parts, so that state moves between wrapped and bare models."""
    kept = []
    for word in key.split("."):
        if word == _private.COMPILED_MODULE:
            continue
        children = _private.submodules.get(module, {})
        module = children.get(_private.COMPILED_MODULE, module)
        if word != "module" or not isinstance(module, (DistributedDataParallel, DataParallel)):
            kept.append(word)
        module = _private.submodules.get(module, {}).get(word)
    return ".".join(kept)


def _is_finite(tensor: Any) -> bool:
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
        return True
    values = subclasses.values_of(tensors.local_part(tensor)).detach()
    if subclasses.is_wrapper(values):
        return True
    if values.dtype not in tensors.ELEMENTS or values.is_meta or not values.is_floating_point():
        return True
    if values.is_xla:
        values = values.cpu()  # Or XLA would compile a sum for every shape.
    return bool(values.sum().isfinite() or values.isfinite().all())


def _is_checked(key: str, value: Any) -> bool:
    """Any other buffer may use NaN or infinity for "not yet"."""
    return isinstance(value, torch.nn.Parameter) or key.endswith(_STATISTICS)


def _rest_of(key: str, value: torch.Tensor, is_optimized: bool) -> Rest:
    if isinstance(value, torch.nn.Parameter):
        return Rest.CHANGES if is_optimized and value.requires_grad else Rest.FROZEN_PARAMETER
    is_large = not torch.nn.parameter.is_lazy(value) and value.numel() >= 256
    return Rest.OTHER if is_large and not key.endswith(_STATISTICS) else Rest.CHANGES


@functools.cache
def _rules_for(rules: Rules, must_be_finite: bool, rest: Rest) -> Rules:
    return rules._replace(must_be_finite=must_be_finite, rest=rest, is_filled_in_place=True)


def _form_of(value: Any) -> Any:
    is_buffer = isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter)
    return (
        (value.shape, value.dtype) if is_buffer and not torch.nn.parameter.is_lazy(value) else None
    )


def list_some(names: Iterable[str]) -> str:
    first, *others = (f"'{name}'" for name in names)
    more = f" and {len(others) - 2} more" if len(others) > 2 else ""
    return ", ".join([first, *others[:2]]) + more


class ModulePart(Part):
    kind = "module"

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        # Its state_dict is a collective, and its optimizer's state fits no other rank count.
        if any(is_of_class(one, "FullyShardedDataParallel") for one in module.modules()):
            raise CheckpointError(
                f"cannot track '{name}', which is under FSDP1; shard it with "
                "torch.distributed.fsdp.fully_shard, or set fsdp_version to 2"
            )
        super().__init__(name, module)
        self._wrappers = [
            Wrapper(one) for one in module.modules() if isinstance(one, DistributedDataParallel)
        ]
        self._plain_names: dict[str, str] = {}
        self._checked: set[str] = set()
        self._first_forms: dict[str, Any] = {}
        self._unlisted = Unlisted(module)
        self._pretrained = ""
        self.gathered = Gathered(module)
        self._gathered_in_snapshot: list[int] | None = None
        # The Checkpointer sets these: what holds for each parameter, by its id.
        self.rules: dict[int, Rules] = {}
        self.optimized: set[int] = set()
        self.is_stage = False  # Other ranks have other layers.

    def find_wrappers(self, candidates: list[Any]) -> None:
        """The program may have tracked the module inside, and not its DistributedDataParallel."""
        if not self._wrappers:
            inside = [self.owner, _private.submodules(self.owner).get(_private.COMPILED_MODULE)]
            ours = [one for one in candidates if getattr(one, "module", self) in inside]
            self._wrappers = [Wrapper(one) for one in ours[-1:]]

    def note_first(self) -> None:
        self.gathered.find_units()
        state = self.state()
        # What is not finite from the start is meant to be so, as an attention mask is.
        self._checked = {k for k, one in state.items() if _is_checked(k, one) and _is_finite(one)}
        self._first_forms = {key: _form_of(value) for key, value in state.items()}
        self._unlisted = Unlisted(self.owner)
        self._pretrained = pretrained.describe(self.owner, state) if place_in_job()[0] == 0 else ""
        for wrapper in self._wrappers:
            wrapper.hook_states()

    @property
    def is_whole(self) -> bool:
        return all(one.is_whole for one in self._wrappers)

    def checked_tensors(self) -> list[tuple[str, torch.Tensor]]:
        named = (*self.owner.named_parameters(), *self.owner.named_buffers())
        return [(key, one) for key, one in named if _is_checked(key, one)]

    def replicated_parameters(self) -> list[torch.Tensor]:
        return [
            parameter
            for ddp in (one.ddp for one in self._wrappers)
            if ddp.process_group.size() == torch.distributed.get_world_size()
            for name, parameter in ddp.module.named_parameters()
            if name not in ddp.parameters_to_ignore
        ]

    def _named(self, state: dict[str, Any]) -> dict[str, Any]:
        names = self._plain_names
        for key in state.keys() - names.keys():
            names[key] = _plain_name(self.owner, key)
        return {names[key]: value for key, value in state.items()}

    def live(self) -> dict[str, Any]:
        """Under the keys that the module itself has."""
        return self.gathered.state_dict()

    def state(self) -> dict[str, Any]:
        return self._named(self.live())

    def capture(self, capture: Capture) -> dict[str, Any]:
        state, grown = {}, []
        for key, value in self.state().items():
            path = f"{self.name}/{key}"
            if not isinstance(value, torch.Tensor) or value.is_sparse:
                state[key] = capture.encode(path, value)
                continue
            if id(value) not in capture.known:
                rest = _rest_of(key, value, id(value) in self.optimized)
                rules = _rules_for(self.rules.get(id(value), OWN), key in self._checked, rest)
                # The tensor is kept, so that no other can get its id.
                capture.known[id(value)] = capture.add(path, value, rules), value
            state[key] = capture.known[id(value)][0]
            if type(value) is not torch.nn.Parameter:
                grown += [key] * (_form_of(value) != self._first_forms.get(key))
        others: dict[str, Any] = {
            "ddp": [one.state_dict() for one in self._wrappers],
            "unlisted": self._unlisted.state_dict(),
            "is_stage": self.is_stage,
        }
        if self.gathered.numbers:
            others["gathered"] = sorted(self.gathered.numbers)
        # It is text, so that no snapshot has to encode it again.
        text = {"pretrained": self._pretrained} if self._pretrained else {}
        return {
            "state": state,
            "grown": grown,
            **text,
            **capture.encode(f"dtrain/{self.name}", others),
        }

    def check(self, entry: dict[str, Any], saved: Saved) -> None:
        stored, wanted, grown = entry["state"], self.state(), entry.get("grown", [])
        if missing := [f"{self.name}/{key}" for key in wanted if key not in stored]:
            raise saved.refusal(f"it lacks {list_some(missing)}")
        extra = [key for key in stored if key not in wanted]
        if extra := [f"{self.name}/{k}" for k in extra if k not in grown or not self._holder(k)]:
            raise saved.refusal(f"it has {list_some(extra)}, which the module here lacks")
        for key, value in wanted.items():
            if key not in grown and self._is_filled(stored[key], value, saved):
                saved.check(stored[key], value, f"{self.name}/{key}")

    def _holder(self, key: str) -> list[torch.nn.Module]:
        """The module of which that is a buffer, if there is one."""
        modules = self.owner.named_modules(remove_duplicate=False)
        parent = key.rpartition(".")[0]
        return [one for name, one in modules if _plain_name(self.owner, name) == parent][-1:]

    def read(self, entry: dict[str, Any], saved: Saved) -> None:
        stored, now = entry["state"], self.state()
        for key in entry.get("grown", []):
            form = saved.stored(stored[key])
            if _form_of(now.get(key)) != (form.shape, form.dtype):
                self._grow(key, saved.fetch(stored[key]))
        live = self.live()
        self._named(live)
        are_all_filled = True
        for raw_key, value in live.items():
            key = self._plain_names[raw_key]
            if self._is_filled(stored[key], value, saved):
                saved.fill(stored[key], value, f"{self.name}/{key}")
            else:
                live[raw_key] = tree.decode(stored[key], saved.fetch, value)
                are_all_filled = False
        # Most tensors are in place by now, but a module's own hooks may have more to do.
        if not are_all_filled or _private.has_own_loading(self.owner):
            self._load(live, stored, saved)
        for wrapper, state in zip(self._wrappers, entry["ddp"]):
            wrapper.load_state_dict(tree.decode(state, saved.fetch))
        self._gathered_in_snapshot = entry.get("gathered", [])
        if "unlisted" in entry:
            self._unlisted.load_state_dict(tree.decode(entry["unlisted"], saved.fetch))

    def _load(self, live: dict[str, Any], stored: dict[str, Any], saved: Saved) -> None:
        try:
            takes_any = "strict" in inspect.signature(self.owner.load_state_dict).parameters
            result = self.owner.load_state_dict(live, **{"strict": False} if takes_any else {})
        except RuntimeError as error:
            raise saved.refusal(" ".join(str(error).split())) from None
        # As with bitsandbytes, a state_dict may have what no module loads. Most are filled by now.
        ignored = [key for key in getattr(result, "unexpected_keys", ()) if key in live]
        now = self.owner.state_dict(keep_vars=True) if ignored else {}
        for key in ignored:
            node = stored[self._plain_names[key]]
            if tree.is_tensor(node) and not torch.equal(now[key].cpu(), saved.whole(node)):
                raise saved.refusal(
                    f"'{self.name}/{key}' has other values there, which the module cannot load; "
                    "build it from the same weights as before"
                )

    def _grow(self, key: str, tensor: torch.Tensor) -> None:
        name = key.rpartition(".")[2]
        for module in self._holder(key):
            is_free = name in _private.own_buffers(module) or not hasattr(module, name)
            if is_free and not torch.nn.parameter.is_lazy(getattr(module, name, None)):
                module.register_buffer(name, tensor)

    @staticmethod
    def _is_filled(node: Any, value: Any, saved: Saved) -> bool:
        """A lazy parameter, or a buffer that grows, takes its shape when the module loads it."""
        if not tree.is_tensor(node) or not isinstance(value, torch.Tensor):
            return False
        if isinstance(value, torch.nn.Parameter):
            return not torch.nn.parameter.is_lazy(value)
        return not torch.nn.parameter.is_lazy(value) and saved.stored(node).shape == value.shape

    def compare(self, entry: dict[str, Any], first: dict[str, Any], saved: Saved) -> None:
        for key, value in self.state().items():
            nodes = entry["state"].get(key), first["state"].get(key)
            if isinstance(value, torch.nn.Parameter) and not saved.are_equal(*nodes):
                raise saved.refusal(
                    f"'{self.name}/{key}' differs among the {saved.world_size} ranks that saved "
                    "it, so resume it on as many"
                )

    def begin(self) -> None:
        for wrapper in self._wrappers:
            wrapper.begin()
        if self._gathered_in_snapshot is not None:
            self.gathered.numbers = {*self._gathered_in_snapshot}
        self.gathered.gather()

    def bookmark(self) -> Callable[[], object]:
        unlisted = copy_small(self._unlisted.state_dict())

        def put_back() -> None:
            self._unlisted.load_state_dict(unlisted())
            self.begin()

        return put_back

    def let_go(self) -> None:
        for wrapper in self._wrappers:
            wrapper.let_go()
        self._gathered_in_snapshot = None
