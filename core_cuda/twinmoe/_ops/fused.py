"""The ops of the fused mode of expert parallelism."""

from twinmoe._declare import declare
from twinmoe._ops.exchange import MAX_TOKENS, check_padding, check_seat
from twinmoe._ops.layer import (
    EXPERT_LABELS,
    ExpertArrays,
    ExpertOptions,
    check_experts,
    check_routing,
)
from twinmoe._specs import ACTIVATION_DTYPES, Spec, check_array, check_range
from twinmoe._weights.formats import MAX_EXPERTS, name_formats

FORMATS = "nvfp4", "int4"
MAX_RANKS = 32
MAX_SLOTS = 2**22  # of all ranks


def check_format(format: str, down_format: str, act_order: bool) -> None:
    if format not in FORMATS or down_format != format or act_order:
        given = "act-order" if act_order else repr(name_formats(format, down_format))
        raise ValueError(
            f"mode='fused' takes experts in {' or '.join(FORMATS)} without act-order, not "
            f"{given}; the other modes take any"
        )


def check_room(world: int, experts_each: int, top_k: int, max_tokens: int) -> None:
    check_range("the number of ranks", world, 1, MAX_RANKS)
    check_range("the number of all ranks' experts", world * experts_each, 1, MAX_EXPERTS)
    check_range("max_tokens", max_tokens, 1, min(MAX_SLOTS // (world * top_k), MAX_TOKENS))


@declare(results=("y",), mapped=(), meets_ranks=True)
def leave_fused(x: Spec, traced_rank: Spec | None, buffer: int, rank: int) -> tuple[Spec]:
    """Tells the other ranks of a buffer that this one cannot make their present call.

    `x` only names the device, and y has none of its rows.
    """
    if traced_rank is not None:
        check_array("rank", traced_rank, (), ("int32",))
    return (Spec((0, *x.shape[1:]), x.dtype),)


@declare(
    results=("y",),
    mapped=(),
    labels={**EXPERT_LABELS, "identity": "experts"},
    meets_ranks=True,
)
def fused_moe(
    x: Spec,
    ids: Spec,
    weights: Spec,
    padding: Spec | None,
    addend: Spec | None,
    identity: Spec,
    traced_rank: Spec | None,
    arrays: ExpertArrays,
    options: ExpertOptions,
    buffer: int,
    rank: int,
    world: int,
    max_tokens: int,
) -> tuple[Spec]:
    """`moe` over the experts of all the ranks that have joined the buffer of this number."""
    experts = check_experts(arrays, options)
    check_format(options.up_format, options.down_format, arrays.up_order is not None)
    if options.activations == "fp8_token":
        raise ValueError("mode='fused' takes no activations='fp8_token'; the other modes do")
    check_array("x", x, ("T", options.hidden_size), ACTIVATION_DTYPES)
    check_routing(x.shape[0], ids, weights)
    check_padding(x.shape[0], padding)
    check_room(world, experts, ids.shape[1], max_tokens)
    check_range("the number of tokens", x.shape[0], 0, max_tokens)
    if addend is not None:
        check_array("addend", addend, x.shape, (x.dtype,))
    check_seat(identity, traced_rank, experts)
    return (x,)
