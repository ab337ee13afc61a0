"""The statements in ranks' messages, as each kernel writes and judges them."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.support.harness import assert_close, only, tree_map
from tests.support.layers import NVFP4, random_layer
from tests.support.parallel_cases import WRONG_EXPERTS, each_mode, loaded
from tests.support.threaded_ranks import find_errors, options_of, run_on_ranks, shard
from twinmoe import _expert_parallel

kernels = only("guarded", "emulated")
LAYER = random_layer(4, 32, 32)


@pytest.fixture
def errors_of(backend):
    def run(mode, wholes, tokens=3, dtypes=("bfloat16",) * 64):
        """Rank r takes its share of wholes[r]."""

        def body(call, group):
            x, ids, weights = LAYER.inputs(tokens, 2, dtypes[group.rank])
            own = shard(wholes[group.rank], group.rank, group.size)
            options = options_of(mode, max_tokens=tokens)
            return _expert_parallel.moe(call, group, x, own, ids, weights, None, options)

        return find_errors(backend, len(wholes), body)

    return run


@kernels
@each_mode
@pytest.mark.parametrize("case", WRONG_EXPERTS)
def test_wrong_experts_are_named(backend, errors_of, mode, case):
    change, message = WRONG_EXPERTS[case]
    errors = errors_of(mode, [loaded(LAYER.experts), change(loaded(LAYER.experts))])
    assert [message in error for error in errors] == [True, True]


@kernels
@pytest.mark.parametrize("tokens", [1, 2, 24, 300])
def test_every_differing_term_is_named(backend, errors_of, tokens):
    """The statement is spread over as many rows."""
    other = random_layer(4, 32, 48, NVFP4, weight_inputs=True).experts
    errors = errors_of("all_gather", [LAYER.experts, other], tokens, ("bfloat16", "float16"))
    names = "disagree on dtype, format, intermediate_size, weight_inputs"
    assert [names in error for error in errors] == [True, True]


@kernels
def test_more_ranks_and_experts_than_lanes(backend, errors_of):
    many = random_layer(80, 32, 16).experts
    wrong = tree_map(lambda a: a[[*range(78), 79, 78]], loaded(many))
    assert "rank 1 holds expert 79 of 80 as id 78" in errors_of("all_gather", [many, wrong])[0]
    # Layers are compared with the first rank that knows its own.
    wholes = [many] * 37 + [loaded(many), loaded(many), loaded(many, 4)]
    for error in errors_of("all_gather", wholes, tokens=1):
        assert "rank 37 holds experts of layer 3 and rank 39 of layer 4" in error


@kernels
@each_mode
def test_loaded_placed_and_unknown_experts_are_served(backend, mode):
    x, ids, weights = LAYER.inputs(6, 2)
    want, experts, order = LAYER.expected(x, ids, weights), loaded(LAYER.experts), [2, 0, 3, 1]
    partly = replace(experts, _identity=experts._identity * np.int32([[0], [1], [0], [0]]))
    moved = tree_map(lambda a: a[order], experts)
    for own, own_ids in [
        (experts, ids),
        (partly, ids),
        (moved.placed(), np.argsort(order)[ids]),
        (LAYER.experts.placed(layer=0), ids),
    ]:
        y = run_on_ranks(backend, own, (x, own_ids, weights), (2, 4), mode)
        assert_close(y, want, narrowings=4)


@kernels
@each_mode
def test_ranks_that_each_lack_files_compare_what_both_have(backend, errors_of, mode):
    first = loaded(LAYER.experts, unread=[2], common=[3])
    second = partial(loaded, LAYER.experts, unread=[0, 1])
    for error in errors_of(mode, [first, second(tuned=[3], common=[3])]):
        assert "rank 0 and rank 1 hold layer 3 of different checkpoints with one router" in error
    for common in [3], [2, 3], []:  # as copies that are filed differently have
        assert errors_of(mode, [first, second(common=common)]) == ["", ""]


@only("guarded")
def test_quantized_experts_can_be_given_a_layer(backend, errors_of):
    errors = errors_of("low_latency", [LAYER.experts.placed(n) for n in (0, 1)])
    assert "rank 0 holds experts of layer 0 and rank 1 of layer 1" in errors[0]


@only("emulated", "guarded-cuda")
def test_without_a_monitor_a_gpu_raises_or_keeps_the_failure(backend):
    """As in JAX. It raises at once unless good experts have had the same address."""
    inputs, experts = LAYER.inputs(3, 2), loaded(LAYER.experts)
    wrong = tree_map(lambda a: a[[1, 0, 2, 3]], experts)
    with pytest.raises(RuntimeError, match="rank 0 holds expert 1 of 4 as id 0"):  # noqa: PT012
        assert np.isnan(run_on_ranks(backend, wrong, inputs, (3,), "all_gather")).all()
        backend.monitors.take_failure(0)
    backend.monitors.take_failure(0)  # which has forgotten it
    y = run_on_ranks(backend, experts, inputs, (3,), "all_gather")
    assert_close(y, LAYER.expected(*inputs), narrowings=4)
