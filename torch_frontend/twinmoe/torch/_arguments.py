"""Refuses by name what the shape rules cannot see: Python types, layouts and devices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from twinmoe import _native
from twinmoe._declare import Op, Option
from twinmoe._specs import Spec, check_type

Operands = tuple[Tensor | None, ...]
Options = tuple[Option, ...]

# For each annotation of an option: its type in a schema, and the Python types that it takes.
OPTION_TYPES: dict[Any, tuple[str, tuple[type, ...]]] = {
    bool: ("bool", (bool,)),
    int: ("int", (int,)),
    float: ("float", (float, int)),
    str: ("str", (str,)),
    int | None: ("int?", (int, type(None))),
    float | None: ("float?", (float, int, type(None))),
    str | None: ("str?", (str, type(None))),
}


def check_tensor(name: str, tensor: Any) -> None:
    check_type(name, tensor, Tensor)
    # Dynamo may not read a gradient's layout. The op's fake comes here again.
    if torch.compiler.is_dynamo_compiling():
        return
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, not {layout}")


def check_storage(name: str, tensor: Tensor) -> None:
    """A real tensor keeps its shape when its storage is shrunk or freed, as FSDP does."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((size - 1) * stride for size, stride in steps)
    needed, held = (last + 1) * tensor.element_size(), tensor.untyped_storage().nbytes()
    if tensor.numel() and held < needed:
        raise ValueError(
            f"{name} needs {needed} bytes of storage but has {held}; was it resized or freed?"
        )


def check_types(op: Op, operands: Operands, options: Options) -> None:
    """Runs before the dispatcher, which converts some wrong types and misnames the others."""
    for (name, optional), tensor in zip(op.operands.items(), operands, strict=True):
        if tensor is not None or not optional:
            check_tensor(op.label(name), tensor)
    for (name, annotation), value in zip(op.options.items(), options, strict=True):
        kinds = OPTION_TYPES[annotation][1]
        if not isinstance(value, kinds) or (isinstance(value, bool) and bool not in kinds):
            raise TypeError(
                f"{op.label(name)} must be of type {kinds[0].__name__}, not {type(value).__name__}"
            )


def check_together(tensors: Sequence[tuple[str, Tensor]]) -> torch.device:
    """Returns the one device that holds all these named tensors."""
    (first, reference), *others = tensors
    check_tensor(first, reference)
    device = reference.device
    for name, tensor in others:
        check_tensor(name, tensor)
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {device}")
    return device


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def spec_of(name: str, tensor: Tensor) -> Spec:
    check_tensor(name, tensor)
    return _spec(tensor)


def _spec(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), dtype_name(tensor.dtype))


def describe(op: Op, operands: Operands) -> tuple[list[Spec | None], torch.device]:
    """The specs of real or fake operands, and their device."""
    named = list(zip(map(op.label, op.operands), operands, strict=True))
    given = [(name, tensor) for name, tensor in named if tensor is not None]
    device, first = check_together(given), given[0][0]
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{first} is on {device}, but twinmoe runs on CPU and CUDA devices only")
    if device.type == "cuda" and not _native.cuda_architectures():
        raise RuntimeError(
            f"{first} is on {device}, but twinmoe was built without CUDA; reinstall it with nvcc "
            "on PATH"
        )
    return [None if tensor is None else spec_of(name, tensor) for name, tensor in named], device


def describe_all(arrays: dict[str, Tensor]) -> dict[str, Spec]:
    """See `_weights.frontend.Describe`."""
    check_together(list(arrays.items()))
    return {name: _spec(array) for name, array in arrays.items()}
