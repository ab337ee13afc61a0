"""Remembers which expert-parallel calls have passed their checks, which take a fifth of a call."""

from weakref import WeakKeyDictionary

from torch import Tensor
from twinmoe._expert_parallel.terms import Options, Terms, Tokens, state_terms
from twinmoe._weights import Experts
from twinmoe.torch._arguments import describe_all

_MAX_CALLS = 256  # for each layer's experts

# Experts are frozen, so the object stands for its fields.
_PASSED: WeakKeyDictionary[Experts[Tensor], dict[object, Terms]] = WeakKeyDictionary()


def recall_terms(own: Tokens, experts: Experts[Tensor], options: Options) -> Terms:
    """`state_terms`, for eager calls."""
    try:
        # The types tell 1 from True.
        key: list[object] = [options, type(options.batch_invariant), type(options.max_tokens)]
        for each in (*own, experts._identity):
            if each is not None:
                key += type(each), each.shape, each.dtype, each.device, each.layout
            else:
                key.append(None)
        passed = _PASSED.get(experts) or _PASSED.setdefault(experts, {})
        terms = passed.get(call := tuple(key))
    except (AttributeError, RuntimeError, TypeError):  # a wrong type, or a symbolic size
        passed, call, terms = {}, (), None
    if terms is None:
        if len(passed) >= _MAX_CALLS:
            passed.clear()
        terms = passed[call] = state_terms(describe_all, own, experts, options)
    return terms
