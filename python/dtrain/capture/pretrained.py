"""What `dtrain export` needs, beside the weights, to write a folder for `from_pretrained`."""

from __future__ import annotations

import copy
import json
import sys
from typing import Any

import torch

from dtrain import _private
from dtrain.capture.part import is_of_class


def describe(module: Any, state: dict[str, Any]) -> str:
    """JSON with the `files` to write, the name of the file of `weights`, and their `names` there.

    It is empty for a model that is neither Transformers' nor PEFT's. `state` has the plain names.
    """
    while not is_of_class(module, "PreTrainedModel") and not is_of_class(module, "PeftModel"):
        inside = _private.submodules(module)
        if len(inside) != 1 or not inside.keys() & {"module", _private.COMPILED_MODULE}:
            return ""
        (module,) = inside.values()
    try:
        has_adapter = hasattr(module, "peft_config")
        return json.dumps(_of_adapter(module, state) if has_adapter else _of_model(module, state))
    except Exception:
        # The training must not depend on this, and the weights can still be exported as a file.
        return ""


def _of_model(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.dtype = str(model.dtype).removeprefix("torch.")
    files = {"config.json": config.to_json_string()}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    tied = getattr(model, "all_tied_weights_keys", {})
    left_out = [key for key, source in tied.items() if key in state and source in state]
    return {"files": files, "weights": "model.safetensors", "left_out": left_out}


def _of_adapter(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    active = model.active_adapters
    (adapter, *_) = active() if callable(active) else active
    config = copy.deepcopy(model.peft_config[adapter])
    config.inference_mode = True
    if config.task_type is None and is_of_class(model, "PeftModel"):
        base = type(model.get_base_model())
        config.auto_mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
    fields = {k: sorted(v) if isinstance(v, set) else v for k, v in config.to_dict().items()}
    # PEFT chooses and renames tensors, and these stand-ins tell which became which.
    stand_ins = {key: torch.empty_like(one, device="meta") for key, one in state.items()}
    keys = {id(one): key for key, one in stand_ins.items()}
    # With "auto" it would ask the hub whether the vocabulary has grown.
    trains_embeddings = (
        any(one.requires_grad for one in model.get_input_embeddings().parameters(recurse=False))
        if hasattr(model, "get_input_embeddings")
        else False
    )
    chosen = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(stand_ins), adapter, save_embedding_layers=trains_embeddings
    )
    prefix = "" if is_of_class(model, "PeftModel") else "base_model.model."
    return {
        "files": {"adapter_config.json": json.dumps(fields, indent=2, sort_keys=True)},
        "weights": "adapter_model.safetensors",
        "names": {prefix + name: keys[id(one)] for name, one in chosen.items()},
    }
