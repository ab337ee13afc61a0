"""Finds out what a module behind transformers' experts interface computes.

The interface states the layout of the weights in flags, but leaves the activation to a method. So
that is run, and must equal one of ours.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe._checkpoints.routed import Design
from twinmoe._checkpoints.stacks import Stacking
from twinmoe._specs import check_range
from twinmoe._weights.formats import HIDDEN_ACTS, MAX_EXPERTS, check_width

Activation = Callable[[Tensor, Tensor], Tensor]  # of gate and up

_ACTIVATIONS: dict[str, Activation] = {
    "silu": lambda gate, up: nn.functional.silu(gate) * up,
    "gelu": lambda gate, up: nn.functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: nn.functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
    "relu2": lambda _, up: up.relu() ** 2,
}
_HUGE, _TINY = 2.0**40, 2.0**-10


def is_seam(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_concatenated")


def find_stacking(module: Any) -> Stacking:
    return Stacking(not module.is_concatenated, module.is_transposed, module.has_bias)


def _find_clamp(own: Activation, ones: Tensor) -> float | None:
    """Ours are linear in up as far as the clamp, so it is their whole rise over their slope."""
    rise, slope = (own(ones, up * ones) - own(ones, -up * ones) for up in (_HUGE, _TINY))
    clamp = float(f"{(_TINY * rise / slope)[0, 0]:.9g}")
    return clamp if 0 < clamp < _HUGE / 2 else None


def _find_activation(module: Any, width: int) -> tuple[str, float | None] | None:
    def own(gate: Tensor, up: Tensor) -> Any:
        if not module.has_gate:
            return module.act_fn(up.clone())
        both = torch.stack([gate, up], -2 if module.is_concatenated else -1)
        return module._apply_gate(both.flatten(1))

    # Channels differ, so that a function which mixes them or splits them otherwise is found out.
    channels = torch.linspace(1, 1.5, width, dtype=torch.float64, device="cpu")
    points = [sign * size for sign in (1, -1) for size in (0.1, 0.7, 2, 5, 30, 1e3, 1e5)]
    gate, up = channels.new_tensor(list(product(points, points))).T[..., None] * channels
    got, clamp = own(gate, up), _find_clamp(own, channels[None] ** 0) if module.has_gate else None
    if clamp:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    for name, ours in _ACTIVATIONS.items():
        if HIDDEN_ACTS[name] == module.has_gate and torch.allclose(got, ours(gate, up), 1e-6, 1e-6):
            return name, clamp
    return None


def find_design(name: str, module: Any) -> Design:
    """`name` is the module's in the model. It needs no weights."""
    raised = "gate_up_proj" if module.has_gate else "up_proj"
    known = {
        f"{p}{bias}" for p in (raised, "down_proj") for bias in ("", "_bias" * module.has_bias)
    }
    if others := known ^ set(module.state_dict()):
        raise ValueError(f"{name}.{min(others)} is not as transformers' experts interface has it")
    count, hidden, width = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    check_range(f"{name}'s number of experts", count, 1, MAX_EXPERTS)
    check_width(f"{name}'s hidden size", hidden)
    check_width(f"{name}'s intermediate size", width)
    if not (activation := _find_activation(module, width)):
        raise ValueError(
            f"{name} ({type(module).__name__}) has an activation that is not supported: with a "
            f"gate it must be one of {', '.join(filter(HIDDEN_ACTS.get, _ACTIVATIONS))}, clamped "
            "or not, and without a gate relu2"
        )
    return Design(
        count=count,
        shape=(width, hidden),
        hidden_act=activation[0],
        clamp=activation[1],
        stacking=find_stacking(module),
    )
