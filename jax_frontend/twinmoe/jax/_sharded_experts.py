"""What one device runs for a layer, forward or backward, where jit finds its experts sharded.

Every device takes all of its group's tokens through its own experts, and the results are summed.
"""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from twinmoe import _ops
from twinmoe._declare import Op, Option
from twinmoe._functional.gradients import run_named, within
from twinmoe._ops.layer import ExpertArrays
from twinmoe._ops.training import LORA_OPERANDS
from twinmoe.jax import _ffi
from twinmoe.jax._batching import batchable
from twinmoe.jax._kernel import Operands, Ranks, Results

_ROUTED = _ops.moe, _ops.moe_forward, _ops.moe_backward
_BY_TOKEN = "x", "x_scales", "dy"  # their other mapped operands go by slot


def list_expert_operands(op: Op, arrays: Operands) -> list[str]:
    """Those that may be sharded by expert."""
    routed = op is _ops.moe_block or (op in _ROUTED and "ids" in arrays)
    return [name for name in (*ExpertArrays._fields, *LORA_OPERANDS) if routed and name in arrays]


def _call(
    op: Op, operands: tuple[jax.Array | None, ...], options: tuple[Option, ...], /
) -> Results:
    """Runs an op on this device alone."""
    arrays = {n: a for n, a in zip(op.operands, operands, strict=True) if a is not None}
    mapped = frozenset(op.mapped).intersection(arrays)
    return batchable(partial(_ffi.run, op, options), mapped, bool(op.summed))(arrays)


def _begin_block(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `moe` needs beyond those of `moe_block`."""
    if "shared_up_codes" in given:
        made = run_named(_call, _ops.block_front, given)
    else:
        made = run_named(_call, _ops.route, within("router_", given) | {"x": given["x"]})
    return {"addend": made.pop("y", None), "x_quantized": False, **made}


def run_on_ranks(op: Op, options: tuple[Option, ...], ranks: Ranks, arrays: Operands) -> Results:
    given: dict[str, Any] = dict(zip(op.options, options, strict=True)) | arrays
    if op is _ops.moe_block:
        op, given = _ops.moe, given | _begin_block(given)
    ids, addend = given["ids"], given.pop("addend", None)
    if (table := given.pop("expert_map", None)) is not None:
        given["ids"] = ids = jnp.where((ids >= 0) & (ids < len(table)), table[ids], -1)
    by_slot, gathers = given["batch_invariant"], bool(ranks.token_axes and len(ids))

    tokens = {name: given[name] for name in op.mapped if name in given}
    if by_slot:
        # Each slot is a row, of which only one device has more than zeros, so the sum is exact.
        for name, rows in tokens.items():
            if name in _BY_TOKEN:
                tokens[name] = jnp.repeat(rows, ids.shape[1], axis=0)
            else:
                tokens[name] = rows.reshape(ids.size, 1, *rows.shape[2:])
    if gathers:
        tokens = jax.lax.all_gather(tokens, ranks.token_axes, tiled=True)
    count = len(given["up_codes"])
    own = tokens["ids"] - jax.lax.axis_index(ranks.axes) * count
    fill = (given.get("fill") or 1) / jax.lax.axis_size(ranks.axes)
    made = run_named(_call, op, given | tokens | {"ids": own, "fill": fill})

    def add_up(part: Any) -> Any:
        if gathers:
            part = jax.lax.psum_scatter(part, ranks.token_axes, tiled=True)
        return jax.lax.psum(part, tuple(a for a in ranks.axes if a not in ranks.token_axes))

    def join_slots(part: Any) -> Any:
        shape = *ids.shape, *part.shape[2:]
        if not part.size:
            return jnp.zeros_like(ids, part.dtype, shape)
        held = jnp.expand_dims((own >= 0) & (own < count), range(2, part.ndim))
        return add_up(jnp.where(held, part, 0)).reshape(shape)

    (_, y), *others = made.items()
    rest = (part if name in op.summed else join_slots(part) for name, part in others)
    if not by_slot:
        total = add_up(y.astype(jnp.float32))
        return (total if addend is None else total + addend).astype(y.dtype), *rest
    rows = jnp.arange(ids.size, dtype=jnp.int32).reshape(ids.shape)
    return *_call(_ops.sum_rows, (add_up(y), rows, None, addend, None, None), (False,)), *rest
