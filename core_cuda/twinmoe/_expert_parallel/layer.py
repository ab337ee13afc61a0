"""The public functions, over a frontend's `call` and `Group`."""

from collections.abc import Callable

from twinmoe._declare import Call
from twinmoe._expert_parallel import fused, plan
from twinmoe._expert_parallel.buffer import FusedBuffer
from twinmoe._expert_parallel.group import Group
from twinmoe._expert_parallel.plan import Dispatched
from twinmoe._expert_parallel.terms import FUSED, Options, Started, Terms, Tokens
from twinmoe._functional import layer as _layer
from twinmoe._specs import ACTIVATION_DTYPES, check_array, check_type
from twinmoe._weights import Array, Block, Experts, Lora


def dispatch(
    call: Call[Array],
    group: Group[Array],
    x: Array,
    experts: Experts[Array],
    ids: Array,
    weights: Array,
    padding: Array | None,
    options: Options,
) -> Dispatched[Array]:
    tokens = Tokens(x, ids, weights, padding)

    def state() -> Terms:
        if options.mode == FUSED:
            raise ValueError("mode='fused' is one kernel, and has no dispatch of its own")
        return group.state_terms(tokens, experts, options)

    terms, capacity = group.agree(state)
    return plan.send(call, group, tokens, experts, terms, capacity, keep_global_scale=False)


def combine(
    call: Call[Array], group: Group[Array], outputs: Array, dispatched: Dispatched[Array]
) -> Array:
    check_type("dispatched", dispatched, Dispatched)
    try:
        specs = group.describe({"outputs": outputs, "dispatched": dispatched.x})
        check_array("outputs", specs["outputs"], specs["dispatched"].shape, specs["dispatched"][1:])
    except Exception:
        plan.answer_nans(call, group, dispatched)
        raise
    return plan.answer(call, group, outputs, dispatched, None, None)


def _run(
    call: Call[Array],
    group: Group[Array],
    options: Options,
    start: Callable[[], Started],
    lora: Lora[Array] | None,
) -> Array:
    """`start` does all that is local, so that the other ranks hear if any of it is refused."""

    def start_fused() -> Started:
        if lora is not None:
            raise ValueError("mode='fused' takes no lora; use another mode")
        return start()

    if options.mode == FUSED:
        return fused.run(call, group, options, start_fused)
    local: list[Started] = []

    def state() -> Terms:
        local.append(start())
        return local[0].terms

    terms, capacity = group.agree(state)
    tokens, experts, _, addend = local[0]
    sent = plan.send(call, group, tokens, experts, terms, capacity, keep_global_scale=True)
    x_quantized = terms.activations != "fp8_token"  # which alone travels in 16 bits
    hints = x_quantized, plan.estimate_fill(group, terms)
    settings = terms.activations, terms.batch_invariant
    try:
        if sent.counts is None:
            assert sent.ids is not None
            outputs = _layer.moe(
                call, sent.x, experts, sent.ids, sent.weights, *settings, hints=hints, lora=lora
            )
        else:
            outputs = _layer.moe_batched(
                call,
                sent.x,
                experts,
                sent.counts,
                *settings,
                sent.weights,
                None,
                hints=hints,
                lora=lora,
            )
    except Exception:
        plan.answer_nans(call, group, sent)
        raise
    return plan.answer(
        call, group, outputs, sent, addend, None if addend is None else tokens.padding
    )


def moe(
    call: Call[Array],
    group: Group[Array],
    x: Array,
    experts: Experts[Array],
    ids: Array,
    weights: Array,
    padding: Array | None,
    options: Options,
    lora: Lora[Array] | None = None,
) -> Array:
    tokens = Tokens(x, ids, weights, padding)

    def start() -> Started:
        return Started(tokens, experts, group.state_terms(tokens, experts, options), None)

    return _run(call, group, options, start, lora)


def block_options(
    group: object,
    mode: str | None,
    activations: str | None,
    batch_invariant: bool,
    max_tokens: int | None,
    padding: object,
    buffer: FusedBuffer | None,
) -> Options | None:
    """Those of `moe_block`, or None where it has no group."""
    if group is not None:
        mode = "low_latency" if mode is None else mode
        return Options(mode, activations, batch_invariant, max_tokens, buffer)
    if mode is not None or max_tokens is not None or padding is not None:
        raise ValueError("mode, max_tokens and padding need a group")
    if buffer is not None:
        raise ValueError("buffer needs a group")
    return None


def moe_block(
    call: Call[Array],
    group: Group[Array],
    x: Array,
    block: Block[Array],
    padding: Array | None,
    options: Options,
    token_ids: Array | None = None,
    lora: Lora[Array] | None = None,
) -> Array:
    def start() -> Started:
        _layer.check_block(block, group.size)
        if group.records():  # torch.compile would not let us catch the router's error
            spec = group.describe({"x": x})["x"]
            check_array("x", spec, ("T", block.experts.hidden_size), ACTIVATION_DTYPES)
        settings = options.activations, options.batch_invariant, token_ids
        ids, weights, shared = _layer.begin_block(call, x, block, *settings)
        tokens = Tokens(x, ids, weights, padding)
        terms = group.state_terms(tokens, block.experts, options)
        return Started(tokens, block.experts, terms, shared)

    return _run(call, group, options, start, lora)
