"""Decides which modules of a transformers model are packed, and finds their tensors.

It puts a `Pending` in each one's place while the model is still without weights.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe._checkpoints import loading as _loading
from twinmoe._checkpoints.dense import prepare
from twinmoe._checkpoints.expanding import expand
from twinmoe._checkpoints.experts import StoredExperts
from twinmoe._checkpoints.families import FAMILIES
from twinmoe._checkpoints.layer import StoredLayer
from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.model import StoredModel, count_stored_bytes
from twinmoe._checkpoints.names import BLOCK_NAMES
from twinmoe._checkpoints.routed import StoredRouted
from twinmoe._checkpoints.sources import Source, read
from twinmoe._specs import FLOAT_DTYPES
from twinmoe._weights.formats import MAX_WIDTH, WIDTH_STEP, check_width
from twinmoe.torch._adapters import Stacks
from twinmoe.torch._load import from_numpy, load_to
from twinmoe.torch._model_layers import (
    HashingBlock,
    ModelBlock,
    ModelLinear,
    PackedExperts,
    ScoringBlock,
)
from twinmoe.torch._model_names import Names
from twinmoe.torch._seam import find_design, find_stacking, is_seam

_BLOCKS = {"deepseek_v4": HashingBlock, "gpt_oss": ScoringBlock, "llama4_text": ScoringBlock}


class Pending(nn.Module):
    """A layer still to be loaded. transformers moves `marker` to the device it chooses for it."""

    marker: Tensor

    def __init__(self, stored_name: str, stored: StoredRouted | Matrix, kind: Any) -> None:
        super().__init__()
        self.stored_name, self.stored, self._kind = stored_name, stored, kind
        self.stacks: Stacks | None = None
        self.replaces: tuple[str, nn.Module]  # by name; in a tuple, so that it is no submodule
        self.register_buffer("marker", torch.empty(1), persistent=False)

    def load(self, advance: Callable[[int], None]) -> Any:
        """`advance` hears of the bytes read."""
        stored, device = self.stored, self.marker.device
        if isinstance(stored, Matrix):
            module = self._kind(load_to(device, _loading.load_matrix, stored))
            advance(count_stored_bytes(stored))
        else:
            load = _loading.load_layer if isinstance(stored, StoredLayer) else _loading.load_routed
            module = self._kind(load_to(device, load, stored, advance))
        module.stored_name, module.stacks = self.stored_name, self.stacks
        module.show(*self.replaces, device)
        return module


@dataclass
class _Expanded:
    """Stands in for a slice of a file, which transformers reads by indexing it."""

    source: Source

    def __getitem__(self, index: Any) -> Tensor:
        return from_numpy(read(self.source))[index]


Found = Iterator[tuple[str, Pending]]  # by the module's name in the model


def _find_blocks(model: Any, stored: StoredModel) -> Found:
    kind = _BLOCKS.get(model.config.get_text_config().model_type, ModelBlock)
    pattern = re.compile(rf"(?:.*\.)?layers\.(\d+)\.(?:{'|'.join(BLOCK_NAMES)})")
    for name, module in list(model.named_modules()):
        if (match := pattern.fullmatch(name)) and hasattr(module, "experts"):
            yield name, Pending(*stored.find_layer(int(match[1])), kind)


def _find_seams(model: Any, stored: StoredModel, names: Names) -> Found:
    blocks: dict[str, tuple[str, list[str]]] = {}
    for block in stored.list_blocks():
        stack = f"{block}.experts.w13_weight"  # the one spelling that implies another layout
        stack = stack if stack in stored.tensors.names else f"{block}.experts.down_proj"
        if found := names.find(stack):
            name = found[0].rpartition(".")[0]
            if (other := blocks.setdefault(name, (block, found[1]))[0]) != block:
                raise ValueError(f"{stored.tensors.origin}: {name} is both {other} and {block}")
    seams = [(name, module) for name, module in model.named_modules() if is_seam(module)]
    for name, module in seams:
        design, index = find_design(name, module), int(re.findall(r"\d+", name)[-1])
        if name not in blocks:
            raise ValueError(f"{stored.tensors.origin}: the tensors of {name} are missing")
        (block, steps), stacking = blocks[name], design.stacking
        if steps not in ([], ["Transpose"], ["Interleave"]):
            raise ValueError(f"{block}.experts needs {' and '.join(steps)}, which is not supported")
        if "Transpose" in steps:
            stacking = stacking._replace(transposed=None)
        if "Interleave" in steps:
            stacking = stacking._replace(interleaved=True)
        routed = stored.find_routed(block, index, replace(design, stacking=stacking))
        # A model's router may keep a tensor there.
        own = stored.tensors.under(f"{block}.experts")
        unclaimed = (each for each in own if each not in stored.tensors.claimed)
        stored.tensors.refuse_unclaimed(
            each for each in unclaimed if (names.find(each) or [name])[0].startswith(name)
        )
        yield name, Pending(f"{block}.experts", routed, PackedExperts)


@cache
def _list_read_children(kind: type) -> set[str]:
    """The submodules whose tensors a class reads for itself, as Mamba's kernels do."""
    classes = (each for each in kind.__mro__ if each.__module__.startswith("transformers.models."))
    source = "".join(map(inspect.getsource, classes))
    return set(re.findall(r"self\.(\w+)\.(?:weight|bias)\b", source))


def _can_pack(model: Any, name: str) -> bool:
    module, (parent, _, child) = model.get_submodule(name), name.rpartition(".")
    owner: type = type(model.get_submodule(parent))
    return (
        type(module) is nn.Linear
        and module.weight.itemsize == 2
        and module.out_features % WIDTH_STEP == 0
        and module.out_features <= MAX_WIDTH  # which most vocabularies exceed
        and child not in _list_read_children(owner)
    )


def _find_linears(model: Any, stored: StoredModel, names: Names, plain: dict[str, Any]) -> Found:
    """Those that cannot be packed are added to `plain`."""
    wide = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    for module in stored.list_quantized():
        found = names.find(f"{module}.weight")
        if not found or names.state[found[0]].ndim != 2:
            continue
        (target, steps), bias = found, f"{module}.bias"
        name, _, kind = target.rpartition(".")
        shape = tuple(names.state[target].shape)
        check_width(f"{stored.tensors.origin}: the number of inputs of {module}", shape[1])
        matrix = stored.find_matrix(module, None if steps else shape)
        if any(each in target for each in wide):
            model.get_submodule(name).float()
        if steps or kind != "weight" or not _can_pack(model, name):
            plain[f"{module}.weight"] = _Expanded(expand(matrix))
            stored.tensors.claimed.discard(bias)
            continue
        stored.tensors.refuse_unclaimed(stored.tensors.under(module))
        if f"{name}.bias" in names.state:
            stored.tensors.find(bias)
        yield name, Pending(module, prepare(matrix), ModelLinear)


def _refuse_codes(stored: StoredModel, names: Names) -> None:
    """transformers would cast whatever is left to its parameter's dtype, without any scale."""
    for name in sorted(set(stored.tensors.names) - stored.tensors.claimed):
        tensor = stored.tensors.find(name)
        if tensor.spec.dtype in (*FLOAT_DTYPES, "float64") or not (found := names.find(name)):
            continue
        if names.state[found[0]].is_floating_point():
            raise ValueError(f"{tensor.label} is {tensor.spec.dtype}, but can only be plain")


def _describe_stacks(module: Any) -> Stacks:
    experts = getattr(module, "experts", module)
    stacking = find_stacking(experts) if is_seam(experts) else FAMILIES["llama4"].stacking
    return Stacks(len(experts.down_proj), stacking, getattr(experts, "is_transposed", False))


def _narrow_norms(model: Any) -> None:
    """transformers keeps DeepSeek-V4's in float32, whose output no 16-bit layer then takes."""
    if model.config.model_type == "deepseek_v4":
        strict = model._keep_in_fp32_modules_strict
        model._keep_in_fp32_modules_strict = {name for name in strict if not name.endswith("norm")}
        model._keep_in_fp32_modules = set()


def place_pending(
    model: Any, stored: StoredModel, convert: Callable[[StoredExperts], StoredExperts]
) -> dict[str, Any]:
    """`convert` is applied to routed experts. Gives the quantized weights to be loaded plain."""
    _narrow_norms(model)
    names = Names(model)
    whole = stored.has_whole_blocks()
    layers = list(_find_blocks(model, stored) if whole else _find_seams(model, stored, names))
    if not layers:
        raise ValueError(f"{stored.tensors.origin}: the config gives the model no MoE layer")
    for name, pending in layers:
        pending.stacks = _describe_stacks(model.get_submodule(name))
        assert isinstance(pending.stored, StoredRouted)
        pending.stored = replace(pending.stored, experts=convert(pending.stored.experts))
    plain: dict[str, Any] = {}
    for name, pending in [*layers, *_find_linears(model, stored, names, plain)]:
        pending.replaces = name, model.get_submodule(name)
        model.set_submodule(name, pending)
        model.all_tied_weights_keys.pop(f"{name}.weight", None)
        # Its parent may initialize it, and has nothing else to do unless it computes a buffer.
        if not (parent := model.get_submodule(name.rpartition(".")[0]))._non_persistent_buffers_set:
            parent._is_hf_initialized = True
    _refuse_codes(stored, names)
    return plain
