"""The ops that move tokens to their experts and back, on one device or between ranks.

csrc/expert_parallel/ describes the messages that ranks send.
"""

from twinmoe._declare import declare
from twinmoe._ops.activations import FP8_GROUP, NVFP4_GROUP
from twinmoe._ops.layer import MAX_TOP_K, RECIPES, check_routing
from twinmoe._specs import (
    ACTIVATION_DTYPES,
    FLOAT_DTYPES,
    Spec,
    check_array,
    check_choice,
    check_range,
)
from twinmoe._weights import IDENTITY_WORDS
from twinmoe._weights.formats import FORMATS, HIDDEN_ACTS, MAX_EXPERTS, ceil_div, check_width

MAX_TOKENS = 2**20  # of a rank
STATEMENT_WORDS = 24  # see csrc/expert_parallel/statement.h
UNWATCHED = -1  # the monitor of the calls that give none; see csrc/api/monitors.h


def message_bytes(hidden: int, slots: int, activations: str | None, spread: int) -> int:
    """Of one token's row. The rank's statement is spread over so many rows, or is elsewhere."""
    check_choice("activations", activations, RECIPES)
    inputs = {
        None: 2 * hidden,
        "fp8": hidden + 4 * ceil_div(hidden, FP8_GROUP),
        "fp8_token": 2 * hidden,  # the rank that receives a token quantizes it
        "nvfp4": hidden // 2 + hidden // NVFP4_GROUP + ceil_div(hidden, FP8_GROUP),
    }[activations]
    statement = 4 * ceil_div(STATEMENT_WORDS, spread) if spread else 0
    return ceil_div(inputs + statement + 8 * slots, 16) * 16


def most_trips(top_k: int, world: int, per_slot: bool) -> int:
    """The rows that one token can take in a ragged exchange, either way."""
    return top_k if per_slot else min(top_k, world)


def check_padding(tokens: int, padding: Spec | None) -> None:
    if padding is not None:
        check_array("padding", padding, (tokens,), ("bool",))


def _check_tokens(x: Spec, ids: Spec, weights: Spec | None) -> tuple[int, ...]:
    check_array("x", x, ("T", "H"), ACTIVATION_DTYPES)
    check_routing(x.shape[0], ids, weights)
    check_width("the width of x", x.shape[1])
    return x.shape


@declare(results=("grouped", "counts", "rows"), mapped=(), labels={"experts": "num_experts"})
def group_tokens(ids: Spec, x: Spec | None, experts: int) -> tuple[Spec, Spec, Spec]:
    """Sorts slots by expert. Gives each one's row, and with `x` a copy of its token there."""
    if x is None:
        check_routing("T", ids, None)
        x = Spec((ids.shape[0], 0), "bfloat16")
    else:
        _check_tokens(x, ids, None)
    check_range("num_experts", experts, 1, MAX_EXPERTS)
    grouped = Spec((x.shape[0] * ids.shape[1], x.shape[1]), x.dtype)
    return grouped, Spec((experts,), "int32"), Spec(ids.shape, "int32")


@declare(
    results=("y",), mapped=("rows", "weights", "addend", "padding"), labels={"values": "outputs"}
)
def sum_rows(
    values: Spec,
    rows: Spec,
    weights: Spec | None,
    addend: Spec | None,
    padding: Spec | None,
    failed: Spec | None,
    skip_empty: bool,
) -> tuple[Spec]:
    """y = the weighted sum of each token's rows, in order, and then the addend unless `padding`.

    With `skip_empty` that of a token without rows is unspecified. If `failed` is set, y is NaN.
    """
    check_array("outputs", values, ("rows", "H"), ACTIVATION_DTYPES)
    check_width("the width of outputs", values.shape[1])
    check_array("rows", rows, ("T", "k"), ("int32",))
    check_range("the width of rows", rows.shape[1], 1, MAX_TOP_K)
    y = Spec((rows.shape[0], values.shape[1]), values.dtype)
    if weights is not None:
        check_array("weights", weights, rows.shape, FLOAT_DTYPES)
    if addend is not None:
        check_array("addend", addend, y.shape, (y.dtype,))
    check_padding(rows.shape[0], padding)
    if failed is not None:
        check_array("failed", failed, (1,), ("int32",))
    return (y,)


def check_seat(identity: Spec, traced_rank: Spec | None, experts: int | str = "E") -> int:
    """Gives the number of the rank's experts."""
    check_array("experts' identity", identity, (experts, IDENTITY_WORDS), ("int32",))
    check_range("the number of experts", identity.shape[0], 1, MAX_EXPERTS)
    if traced_rank is not None:
        check_array("rank", traced_rank, (), ("int32",))
    return identity.shape[0]


def _check_input_scales(input_scales: Spec | None) -> None:
    if input_scales is not None:
        check_array("experts' input scales", input_scales, ("E", 2), ("float32",))
        check_range("the number of experts", input_scales.shape[0], 1, MAX_EXPERTS)


@declare(
    results=("message", "answer_rows", "counts"),
    mapped=(),
    labels={"capacity": "max_tokens", "input_scales": "experts", "identity": "experts"},
)
def pack_tokens(
    x: Spec,
    ids: Spec,
    weights: Spec,
    padding: Spec | None,
    input_scales: Spec | None,
    identity: Spec,
    traced_rank: Spec | None,
    rank: int,
    world: int,
    monitor: int | None,
    spread: int,
    capacity: int | None,
    activations: str | None,
    ragged: bool,
    per_slot: bool,
    merge_repeats: bool,
    mode: str,
    format: str,
    intermediate_size: int,
    hidden_act: str,
    clamp: float | None,
    weight_inputs: bool,
) -> tuple[Spec, Spec, Spec]:
    """A message with a row for each of `capacity` tokens, and each slot's row among the answers.

    If `ragged` the rows are sorted by rank instead, and counted. The rank's statement follows those
    counts, or else is spread over `spread` rows. The options from `mode` on are only stated.
    """
    tokens, hidden = _check_tokens(x, ids, weights)
    check_padding(tokens, padding)
    check_range("the number of ranks", world, 1, MAX_EXPERTS)
    check_seat(identity, traced_rank)
    _check_input_scales(input_scales)
    for each in format.split("+"):  # see `name_formats`
        check_choice("format", each, FORMATS)
    check_choice("hidden_act", hidden_act, HIDDEN_ACTS)
    check_range("spread", spread, 1 - ragged, 0 if ragged else capacity or 1)
    top_k = ids.shape[1]
    if ragged:
        rows = tokens * most_trips(top_k, world, per_slot)
    else:
        rows = tokens if capacity is None else capacity
    width = message_bytes(hidden, 1 if ragged and per_slot else top_k, activations, spread)
    counts = Spec((world + STATEMENT_WORDS if ragged else 0,), "int32")
    return Spec((rows, width), "uint8"), Spec(ids.shape, "int32"), counts


@declare(
    results=("x", "weights", "places", "counts", "failed"),
    mapped=(),
    labels={"input_scales": "experts", "identity": "experts"},
    reports=True,
)
def unpack_tokens(
    message: Spec,
    sizes: Spec | None,
    input_scales: Spec | None,
    identity: Spec,
    traced_rank: Spec | None,
    rank: int,
    world: int,
    monitor: int | None,
    spread: int,
    slots: int,
    per_slot: bool,
    rows_per_token: int | None,
    activations: str | None,
    hidden_size: int,
    dtype: str,
) -> tuple[Spec, ...]:
    """The tokens for this rank's experts, with ids as `places`. `per_slot` makes each slot a token.

    With `rows_per_token` they form a batch for each expert instead, and `places` are their rows.

    It judges the ranks' statements, which are in the message, or in the `sizes` of a ragged one. If
    they do not fit it sets `failed` and tells the `monitor`. Without one it raises, or on a GPU
    may leave that to `_native.take_failure`.
    """
    check_width("the width of x", hidden_size)
    check_choice("dtype", dtype, ACTIVATION_DTYPES)
    check_range("slots", slots, 1, MAX_TOP_K)
    width = message_bytes(hidden_size, slots, activations, spread)
    check_array("message", message, ("rows", width), ("uint8",))
    check_range("the number of ranks", world, 1, MAX_EXPERTS)
    if sizes is not None:
        check_array("sizes", sizes, (world, world + STATEMENT_WORDS), ("int32",))
    experts_each = check_seat(identity, traced_rank)
    _check_input_scales(input_scales)
    rows = message.shape[0]
    if rows_per_token:
        places = rows, slots
        weights = experts_each, rows * rows_per_token
    else:
        weights = places = (rows * slots, 1) if per_slot else (rows, slots)
    return (
        Spec((*(weights if rows_per_token else weights[:1]), hidden_size), dtype),
        Spec(weights, "float32"),
        Spec(places, "int32"),
        Spec((experts_each if rows_per_token else 0,), "int32"),
        Spec((1,), "int32"),
    )
