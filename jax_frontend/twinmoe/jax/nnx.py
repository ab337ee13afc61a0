"""Flax NNX modules, and functions of whole models that hold them. Importing this imports flax."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import nnx

import jax
from twinmoe._specs import check_type
from twinmoe._weights.state import check_lora_scale, describe_lora
from twinmoe.jax import _state as _device_state
from twinmoe.jax._meshes import find_sharding
from twinmoe.jax._modules import ARRAYS, Linear, MoeBlock, PackedModule, assign, check_names
from twinmoe.jax._whole_model import record_routing, replay_routing, set_options, update_weights

__all__ = [
    "Linear",
    "MoeBlock",
    "describe_state",
    "export_state",
    "import_state",
    "record_routing",
    "replay_routing",
    "set_options",
    "update_weights",
]

_ARRAY_TYPES = jax.Array, np.ndarray, jax.ShapeDtypeStruct


def _take_apart(model: nnx.Module) -> tuple[dict[str, PackedModule], dict[str, nnx.Variable[Any]]]:
    """Its packed modules by the prefix of their entries, and all other variables by name."""
    check_type("model", model, nnx.Module)
    modules, others = {}, {}
    for path, node in nnx.iter_graph(model):
        name = ".".join(map(str, path))
        if isinstance(node, PackedModule):
            modules[name and f"{name}."] = node
        elif isinstance(node, nnx.Variable) and ARRAYS not in path:
            if not isinstance(value := node.get_value(), _ARRAY_TYPES):
                raise TypeError(f"{name} must hold an array, not {type(value).__name__}")
            others[name] = node
        elif isinstance(node, _ARRAY_TYPES):
            raise TypeError(
                f"{name} would not be saved; put it in an nnx.Variable, a MoeBlock or a Linear"
            )
    return modules, others


def _collect(model: nnx.Module, of_packed: Any, of_array: Any) -> dict[str, Any]:
    modules, others = _take_apart(model)
    state = {name: of_array(variable.get_value()) for name, variable in others.items()}
    for prefix, module in modules.items():
        entries = of_packed(module._tree()) | describe_lora(module._lora_scale)
        state |= {prefix + name: entry for name, entry in entries.items()}
    return state


def export_state(model: nnx.Module) -> dict[str, Any]:
    """All of a model's variables by dotted name, for Orbax to save.

    Packed weights appear as in `state_dict`, but on their devices, stacked and sharded as they are.
    """
    return _collect(model, _device_state.to_state, lambda array: array)


def describe_state(model: nnx.Module) -> dict[str, Any]:
    """The shapes, dtypes and shardings of `export_state`, for Orbax to restore into."""

    def describe(array: Any) -> Any:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=find_sharding(array))  # type: ignore[no-untyped-call]

    return _collect(model, _device_state.describe_state, describe)


def import_state(model: nnx.Module, state: Mapping[str, Any]) -> None:
    """Replaces all of a model's variables, or none, by those of an `export_state`."""
    modules, others = _take_apart(model)
    wanted = describe_state(model)
    check_type("state", state, Mapping)
    check_names(state, wanted.keys())
    for name, entry in state.items():
        if not isinstance(entry, jax.Array | np.ndarray):
            raise TypeError(f"{name} must be a JAX or NumPy array, not {type(entry).__name__}")
    updates = []
    for name, variable in others.items():
        if (shape := state[name].shape) != wanted[name].shape:
            raise ValueError(
                f"{name} must have shape {list(wanted[name].shape)}, not {list(shape)}"
            )
        updates.append((variable, state[name].copy()))  # its owner may overwrite or donate it
    for prefix, module in modules.items():
        check_lora_scale(module._lora_scale, state, prefix)
        arrays = _device_state.from_state(module._tree(), state, prefix)
        updates += zip(module._variables().values(), arrays, strict=True)
    assign(updates)
