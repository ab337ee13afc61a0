"""Refuses what transformers, peft or torch would do by halves to a model with packed layers."""

# Much of transformers has no annotations.
# mypy: allow-untyped-calls

import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from torch import Tensor, nn
from twinmoe._checkpoints.names import BLOCK_NAMES
from twinmoe.torch._model_layers import PackedExperts
from twinmoe.torch._modules import Linear, MoeBlock
from twinmoe.torch._packed_module import loading_strictly
from twinmoe.torch._stand_ins import WHY_FROZEN, Shown

_IN_BLOCK = re.compile(rf"(?:^|\.)layers\.(\d+)\.(?:{'|'.join(BLOCK_NAMES)})\.")
_IN_EXPERTS = re.compile(r"\.experts\.|_moe\.(?:input|output)_linear\.")


def _name_in_layer(name: str) -> tuple[str, str] | None:
    """The layer's number, and the child of its feed-forward block in which `name` lies."""
    match = _IN_BLOCK.search(name)
    return (match[1], name[match.end() :].partition(".")[0]) if match else None


def _refuse_block_adapters(model: Any, names: Iterable[str], converted: bool) -> None:
    """peft would drop a tensor of a packed block for which it has wrapped nothing.

    Those of routed experts have a place if it has wrapped any. Names that are `converted` already
    are those left over.
    """
    modules = dict(model.named_modules())
    blocks = {
        int(name.split(".")[-2]): name for name, m in modules.items() if isinstance(m, MoeBlock)
    }
    wrapped = {name for name, each in modules.items() if hasattr(each, "lora_A") and not converted}
    inside = tuple(f"{block}." for block in blocks.values())
    # A vision tower's layers have the same numbers, but other modules.
    elsewhere = {_name_in_layer(each) for each in modules if not each.startswith(inside)} - {None}
    for name in names:
        if _IN_EXPERTS.search(name):
            placed = any(each.endswith(".experts") for each in wrapped)
        elif (match := _IN_BLOCK.search(name)) and (block := blocks.get(int(match[1]))):
            own = f"{block}.{name[match.end() :].partition('.lora_')[0]}"
            placed = own in wrapped or _name_in_layer(name) in elsewhere
        else:
            continue
        if not placed:
            raise ValueError(f"the adapter's {name} cannot be applied, {WHY_FROZEN}")


def refuse_packed_targets(model: nn.Module) -> None:
    """Once peft has wrapped its targets."""
    for name, module in model.named_modules():
        if hasattr(module, "parameter_name") and isinstance(module.base_layer, Linear):
            raise ValueError(f"{name} is packed; name it in target_modules, not target_parameters")
        copies = module._modules.get("modules_to_save")
        if copies and any(isinstance(each, Shown) for each in copies.modules()):
            raise ValueError(f"modules_to_save cannot have {name}, {WHY_FROZEN}")


def refuse_steered_beams(model: nn.Module) -> None:
    if any(isinstance(each, MoeBlock) and each.steering for each in model.modules()):
        raise ValueError(
            "beam search reorders a batch's rows, which record_routing and replay_routing cannot "
            "follow; record a call of the model on the finished beams"
        )


def _load_adapter_weights(
    model: Any, state_dict: Any, checkpoint_files: list[str], **options: Any
) -> Any:
    """In place of the step in which transformers' `load_adapter` reads the tensors."""
    _refuse_block_adapters(model, state_dict or (), converted=False)
    for file in checkpoint_files:
        _refuse_block_adapters(model, load_state_dict(file, map_location="meta"), converted=False)
    return type(model)._load_pretrained_model(model, state_dict, checkpoint_files, **options)


def _check_state(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """torch writes each module as it comes to it, so all are checked before the first."""
    keys: set[str] = set()
    plain: dict[str, Any] = {}
    try:
        for name, module in model.named_modules(remove_duplicate=False):
            own = f"{prefix}{name}." if name else prefix
            if isinstance(module, MoeBlock | PackedExperts | Linear):
                module._read_state(state, own)
                keys.update(module._expected_keys(state, own))
            else:
                module._save_to_state_dict(plain, own, keep_vars=True)
        for key in plain.keys() & state.keys():
            if not isinstance(state[key], Tensor) or state[key].shape != plain[key].shape:
                raise ValueError(f"{key} must be a tensor of shape {list(plain[key].shape)}")
    except (TypeError, ValueError) as error:
        raise RuntimeError(f"Error(s) in loading state_dict: {error}") from None
    keys.update(plain)
    unexpected = [key for key in state if key.startswith(prefix) and key not in keys]
    if hasattr(model, "peft_config"):
        _refuse_block_adapters(model, unexpected, converted=True)
    for kind, odd in ("Missing", keys - state.keys()), ("Unexpected", unexpected):
        if odd and loading_strictly():
            raise RuntimeError(f"{kind} key(s) in state_dict: {', '.join(sorted(odd))}")


def guard(model: Any) -> None:
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(
            isinstance(module, MoeBlock | PackedExperts) for module in part.modules()
        ):
            part.register_load_state_dict_pre_hook(_check_state)
            vars(part).update(
                hf_quantizer=model.hf_quantizer, _load_pretrained_model=_load_adapter_weights
            )
