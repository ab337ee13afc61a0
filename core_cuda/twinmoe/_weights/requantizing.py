"""Quantizes new weights so that they fit the arrays of existing experts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from twinmoe._declare import Call
from twinmoe._host import Host
from twinmoe._specs import FLOAT_DTYPES, check_array, check_type
from twinmoe._weights import Array, Experts, Packed, Weight
from twinmoe._weights.packing import Form, Stored, pack_experts, pack_weight
from twinmoe._weights.quantizing import Describe, check_weights, quantize


def _store_like(
    call: Call[Array],
    describe: Describe[Array],
    upload: Callable[[Host], Array],
    cast: Callable[[Array, str], Array],
    weight: Array,
    bias: Any,
    packed: Packed[Any],
    format: str,
) -> Stored[Array]:
    if format == "unquantized":
        weight = cast(weight, describe({"the experts": packed.codes})["the experts"].dtype)
        return Stored(weight, bias=None if bias is None else bias[..., None])
    stored = quantize(call, weight, bias, format, packed.group_size)
    if packed.order is None:
        return stored
    # Act-order's arrays must stay, so they take the plain order.
    *leading, columns = packed.order.shape
    order = np.tile(np.arange(columns, dtype=np.int32), (*leading, 1))
    return stored._replace(order=upload(order))


def quantize_like(
    call: Call[Array],
    describe: Describe[Array],
    upload: Callable[[Host], Array],
    cast: Callable[[Array, str], Array],
    like: Experts[Array],
    weights: tuple[Array | None, Array, Array],
    biases: tuple[Array | None, Array | None, Array | None],
) -> Experts[Array]:
    """The result has the shapes, identity and input scales of `like`. Other dtypes may differ."""
    check_type("the module's experts", like, Experts)
    gate, up, down = weights
    gate_bias, up_bias, down_bias = biases
    for name, bias, packed in (
        ("up_bias", up_bias, like._gate_up),
        ("down_bias", down_bias, like._down),
    ):
        if (bias is None) != (packed.bias is None):
            need, have = ("given", "one") if bias is None else ("None", "none")
            raise ValueError(f"{name} must be {need}, as the experts have {have}")
    check_weights(describe, like.hidden_act, *weights, *biases)
    specs = describe({"the experts": like._down.codes, "up": up, "down": down})
    count, sizes = like.num_experts, (like.intermediate_size, like.hidden_size)
    for name, shape in ("up", sizes), ("down", sizes[::-1]):
        check_array(name, specs[name], (count, *shape), FLOAT_DTYPES)

    store = partial(_store_like, call, describe, upload, cast)
    experts = pack_experts(
        call,
        None if gate is None else store(gate, gate_bias, like._gate_up, like.format),
        store(up, up_bias, like._gate_up, like.format),
        store(down, down_bias, like._down, like.down_format),
        format=like.format,
        group_size=like.group_size,
        down_form=Form(like.down_format, like._down.group_size),
        hidden_size=like.hidden_size,
        intermediate_size=like.intermediate_size,
        hidden_act=like.hidden_act,
        clamp=like.clamp,
        weight_inputs=like.weight_inputs,
    )
    return replace(
        experts,
        _identity=like._identity,
        _input_scales=like._input_scales,
        _input_scales_unread=like._input_scales_unread,
    )


def quantize_named(
    call: Call[Array],
    describe: Describe[Array],
    upload: Callable[[Host], Array],
    cast: Callable[[Array, str], Array],
    like: Experts[Array] | Weight[Array],
    arrays: Mapping[str, Array],
) -> Experts[Array] | Weight[Array]:
    """`quantize_like` by the names of its arguments, or a "weight" [1, N, K] and its "bias"."""
    tools = call, describe, upload, cast
    if isinstance(like, Experts):
        biases = arrays.get("gate_bias"), arrays.get("up_bias"), arrays.get("down_bias")
        weights = arrays.get("gate"), arrays["up"], arrays["down"]
        return quantize_like(*tools, like, weights, biases)
    return pack_weight(
        call,
        _store_like(*tools, arrays["weight"], arrays.get("bias"), like._packed, like.format),
        format=like.format,
        group_size=like.group_size,
        out_features=like.out_features,
        in_features=like.in_features,
    )
