"""What ranks must agree on before they exchange anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from twinmoe._expert_parallel.buffer import FusedBuffer
from twinmoe._functional.layer import check_routed, find_recipe
from twinmoe._ops.exchange import MAX_TOKENS, check_padding
from twinmoe._ops.layer import check_routing
from twinmoe._specs import ACTIVATION_DTYPES, check_array, check_choice, check_type
from twinmoe._weights import Array, Experts, MixedExperts
from twinmoe._weights.formats import name_formats
from twinmoe._weights.frontend import Describe
from twinmoe._weights.mixed import list_parts

MODES = "low_latency", "high_throughput", "all_gather"  # over collectives
FUSED = "fused"
EXCESS = "x has more tokens than max_tokens"


class Tokens(NamedTuple):
    """A rank's own, as arrays of its framework. `padding` may be None."""

    x: Any
    ids: Any
    weights: Any
    padding: Any


class Options(NamedTuple):
    mode: str
    activations: str | None
    batch_invariant: bool
    max_tokens: int | None
    buffer: FusedBuffer | None = None


class Terms(NamedTuple):
    """One rank's call. All but its `tokens` must equal the other ranks'. The numbers come first."""

    tokens: int
    hidden_size: int
    top_k: int
    num_experts: int
    intermediate_size: int
    max_tokens: int | None
    clamp: float | None
    mode: str
    activations: str | None
    batch_invariant: bool
    dtype: str
    format: str
    hidden_act: str
    weight_inputs: bool
    calibrated: bool

    def has_excess(self) -> bool:
        return self.max_tokens is not None and self.tokens > self.max_tokens


class Started(NamedTuple):
    """A rank's checked arguments. `addend` is the shared expert's output, or None."""

    tokens: Tokens
    experts: Experts[Any]
    terms: Terms
    addend: Any


def _check_mixed(experts: MixedExperts[Any], options: Options) -> None:
    list_parts(experts)
    if options.mode not in ("high_throughput", "all_gather"):  # in which rows have ids
        raise ValueError(
            "experts in mixed formats need mode 'high_throughput' or 'all_gather', not "
            f"{options.mode!r}"
        )
    if options.activations == "nvfp4":  # each format has its own calibration, or none
        raise ValueError("experts in mixed formats take 'nvfp4_dynamic' between ranks, not 'nvfp4'")


def state_terms(
    describe: Describe[Array], own: Tokens, experts: Experts[Array], options: Options
) -> Terms:
    """Checks a rank's arguments."""
    x, ids, weights, padding = own
    check_choice("mode", options.mode, (*MODES, FUSED))
    if options.mode != FUSED and options.buffer is not None:
        raise ValueError(f"buffer is for mode='fused', not {options.mode!r}")
    check_type("batch_invariant", options.batch_invariant, bool)
    most: Any = options.max_tokens
    if most is not None and (
        isinstance(most, bool) or not isinstance(most, int) or not 0 <= most <= MAX_TOKENS
    ):
        raise ValueError(f"max_tokens must be None or an int from 0 to {MAX_TOKENS}, not {most!r}")
    check_routed("experts", experts)
    if isinstance(experts, MixedExperts):
        _check_mixed(experts, options)
    _, input_scales = find_recipe(experts, options.activations)
    arrays = {"x": x, "ids": ids, "weights": weights, "experts": experts._identity}
    specs = describe(arrays if padding is None else arrays | {"padding": padding})
    check_array("x", specs["x"], ("T", experts.hidden_size), ACTIVATION_DTYPES)
    tokens = specs["x"].shape[0]
    check_routing(tokens, specs["ids"], specs["weights"])
    check_padding(tokens, specs.get("padding"))
    return Terms(
        tokens=tokens,
        hidden_size=experts.hidden_size,
        top_k=specs["ids"].shape[1],
        num_experts=experts.num_experts,
        intermediate_size=experts.intermediate_size,
        max_tokens=most,
        clamp=None if experts.clamp is None else float(experts.clamp),
        mode=options.mode,
        activations=options.activations,
        batch_invariant=options.batch_invariant,
        dtype=specs["x"].dtype,
        format=name_formats(experts.format, experts.down_format),
        hidden_act=experts.hidden_act,
        weight_inputs=experts.weight_inputs,
        calibrated=input_scales is not None,
    )


def compare(stated: Sequence[Terms | str], same_tokens: bool) -> int:
    """Takes each rank's terms or its error, and returns the tokens to leave room for."""
    ranks = []
    for rank, terms in enumerate(stated):
        if isinstance(terms, str):
            raise ValueError(f"rank {rank} was given a bad argument: {terms}")
        ranks.append(terms)
    first = ranks[0]
    for rank, terms in enumerate(ranks):
        for name, ours, theirs in zip(Terms._fields[1:], first[1:], terms[1:], strict=True):
            if ours != theirs:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {ours!r} and rank {rank} {theirs!r}"
                )
        if terms.has_excess():
            raise ValueError(f"{EXCESS} on rank {rank}: {terms.tokens} against {terms.max_tokens}")
        if same_tokens and terms.max_tokens is None and terms.tokens != first.tokens:
            raise ValueError(
                f"rank 0 has {first.tokens} tokens and rank {rank} has {terms.tokens}; compiled "
                "code needs max_tokens for that"
            )
    return max(terms.tokens for terms in ranks) if first.max_tokens is None else first.max_tokens
