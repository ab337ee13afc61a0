"""Into the packed layout, over a frontend's `call`."""

from __future__ import annotations  # torch.compile cannot evaluate those of nested functions

from dataclasses import replace
from typing import Any, Generic, NamedTuple

from twinmoe import _ops
from twinmoe._declare import Call
from twinmoe._weights import Array, Experts, Packed, Weight
from twinmoe._weights.formats import count_packed_groups


class Stored(NamedTuple, Generic[Array]):
    """One projection of E experts, from K inputs to N outputs, as readers and quantizers give it.

    Attributes:
        codes: int32 words of fields, low field first, or plain floats. By layout, with p fields to
            a word: "rows" [E, N, K/p], "gptq" [E, K/p, N], "awq" [E, K, N/p] in AWQ's field order.
        scales: [E, N, groups].
        zeros: uint8 [E, N, groups], the field that means zero.
        global_scales: float32 [E, 1, 2], a multiplier and a divisor, so that either is exact.
        bias: [E, N, 1].
        order: int32 [E, 1, K], the columns sorted by group, for act-order. The gate's stands for
            up too; it is [E, 2, K] if up's differs.
    """

    codes: Array
    scales: Array | None = None
    zeros: Array | None = None
    global_scales: Array | None = None
    bias: Array | None = None
    order: Array | None = None


class Form(NamedTuple):
    """How a matrix is stored."""

    format: str
    group_size: int | None
    layout: str = "rows"


def pack_matrices(
    call: Call[Array],
    even: Stored[Any],
    odd: Stored[Any] | None,
    rows: Array | None,
    form: Form,
    columns: int,
) -> Packed[Any]:
    """`rows` is as in `_ops.pack_codes`. The codes may be None, to pack only the rest."""
    format, group_size, layout = form
    order: Any = even.order
    stacked = order is not None and order.shape[1] == 2
    groups = count_packed_groups(columns, group_size)

    def pack(name: str, groups: int, rows: Array | None) -> Array | None:
        first, second = getattr(even, name), None if odd is None else getattr(odd, name)
        if odd is not None and (first is None) != (second is None):
            raise ValueError(f"gate and up must both have {name}, or neither")
        if first is None:
            return None
        return call(_ops.pack_scales, (first, second, rows), (groups, stacked))[0]

    operands = even.codes, None if odd is None else odd.codes, rows, order
    return Packed(
        None if even.codes is None else call(_ops.pack_codes, operands, (format, layout))[0],
        pack("scales", groups, rows),
        pack("zeros", groups, rows),
        pack("global_scales", 2, None),
        pack("bias", 1, rows),
        order,
        group_size,
    )


def identify(call: Call[Array], gate_up: Packed[Array], down: Packed[Array]) -> Array:
    return call(_ops.identify, (gate_up.codes, gate_up.scales, down.codes, down.scales), ())[0]


def pack_experts(
    call: Call[Array],
    gate: Stored[Array] | None,
    up: Stored[Array],
    down: Stored[Array],
    *,
    format: str,
    group_size: int | None,
    hidden_size: int,
    intermediate_size: int,
    hidden_act: str = "silu",
    clamp: float | None = None,
    weight_inputs: bool = False,
    layout: str = "rows",
    down_form: Form | None = None,
    sliced: bool = False,
) -> Experts[Array]:
    """Packs gate and up as one matrix, their rows in the order in which down takes its columns.

    So act-order costs down nothing. `down_form` is given where it differs. With `sliced`,
    `down.order` picks `intermediate_size` of the stored channels, -1 giving an idle one, and
    down's scales are for those alone.
    """
    # Alternating rows put each gate and its up in one thread, so the GEMM can activate them.
    even, odd = (up, None) if gate is None else (gate, up)
    form = Form(format, group_size, layout)
    down_form = form if down_form is None else down_form
    gate_up = pack_matrices(call, even, odd, down.order, form, hidden_size)
    packed_down = pack_matrices(call, down, None, None, down_form, intermediate_size)
    return Experts(
        _gate_up=gate_up,
        _down=replace(packed_down, order=None) if sliced else packed_down,
        _identity=identify(call, gate_up, packed_down),
        format=format,
        down_format=down_form.format,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        hidden_act=hidden_act,
        clamp=clamp,
        weight_inputs=weight_inputs,
    )


def pack_weight(
    call: Call[Array],
    stored: Stored[Array],
    *,
    format: str,
    group_size: int | None,
    out_features: int,
    in_features: int,
    layout: str = "rows",
) -> Weight[Array]:
    """`stored` holds one matrix: E is 1."""
    packed = pack_matrices(call, stored, None, None, Form(format, group_size, layout), in_features)
    return Weight(_packed=packed, format=format, out_features=out_features, in_features=in_features)
