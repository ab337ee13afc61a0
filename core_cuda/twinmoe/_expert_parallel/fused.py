"""The fused mode's call. It needs no collective, and the kernel compares the ranks' terms."""

from collections.abc import Callable

from twinmoe import _layer, _native, _ops
from twinmoe._declare import Call
from twinmoe._expert_parallel.buffer import FusedBuffer, Shape
from twinmoe._expert_parallel.group import Group, split_rank
from twinmoe._expert_parallel.terms import Options, Started, Terms
from twinmoe._weights import Array


def _find_room(group: Group[Array], terms: Terms, buffer: FusedBuffer) -> int:
    """Checks a call against its buffer, and gives the tokens to leave room for."""
    if group.identity != buffer._group:
        raise ValueError("buffer was made for another group")
    given = group.size, terms.num_experts, terms.hidden_size, terms.top_k
    for name, made, wanted in zip(Shape._fields, buffer._sizes, given, strict=False):
        if made != wanted:
            raise ValueError(f"buffer was made for {name} {made}, but the call has {wanted}")
    if terms.max_tokens is None:
        return buffer.max_tokens
    if terms.max_tokens > buffer.max_tokens:
        raise ValueError(f"max_tokens is {terms.max_tokens}, but buffer holds {buffer.max_tokens}")
    return terms.max_tokens


def _launch(
    call: Call[Array], group: Group[Array], started: Started, buffer: FusedBuffer, room: int
) -> Array:
    tokens, experts, terms, addend = started
    # Too many tokens are never staged, but their rank still serves the others.
    overflows = bool(terms.tokens > room)
    own = tuple(a if a is None or not overflows else a[:0] for a in (*tokens, addend))
    arrays, options = _layer.expert_arguments(experts, terms.activations, terms.batch_invariant)
    traced, known = split_rank(group)
    options = *options, buffer._id, known, group.size, max(room, 1), overflows
    return call(_ops.fused_moe, (*own, traced, *arrays), options)[0]


def run(
    call: Call[Array], group: Group[Array], options: Options, start: Callable[[], Started]
) -> Array:
    buffer = options.buffer
    if not isinstance(buffer, FusedBuffer):
        given = type(buffer).__name__
        raise TypeError(f"mode='fused' needs a buffer from fused_buffer, not {given}")
    try:
        started = start()
        room = _find_room(group, started.terms, buffer)
        y = _launch(call, group, started, buffer, room)
    except Exception:
        if not group.records():
            # This rank's next call must not meet the others' present one.
            _native.note_refusal(buffer._id, split_rank(group)[1])
        raise
    if started.terms.tokens > room:
        limit = "buffer's max_tokens" if options.max_tokens is None else "max_tokens"
        return group.refuse(
            y, started.tokens.ids, f"x has more tokens than {limit}, which is {room}"
        )
    return y
