"""XLA records the calls in a CUDA graph, and replays them on other routing and other buffers."""

from functools import partial, reduce

import jax
import numpy as np
import pytest

import twinmoe.jax as tm
from tests.support.harness import tree_map
from tests.support.jax_cases import (
    assert_same,
    default_device,  # noqa: F401
    make_block,
    make_tokens,
    moe,
    moe_block,
    stack,
)
from tests.support.jax_ranks import make_mesh
from tests.support.parallel_cases import loaded

RECORD_EVERYTHING = {"xla_gpu_graph_min_graph_size": 1}


def custom_calls_recorded(thunks):
    """Whether each custom call in XLA's indented list of thunks lies under a command buffer."""
    recorded, buffer_indent = [], None
    for line in filter(str.strip, thunks.splitlines()):
        indent = len(line) - len(line.lstrip())
        if buffer_indent is not None and indent <= buffer_indent:
            buffer_indent = None
        if "kCommandBuffer" in line:
            buffer_indent = indent
        elif "kCustomCall" in line:
            recorded.append(buffer_indent is not None)
    return recorded


def assert_recorded(lowered, calls, folder):
    lowered.compile(RECORD_EVERYTHING | {"xla_dump_to": str(folder)})
    dumps = list(folder.glob("*thunk_sequence_after_thunk_passes*"))
    assert dumps, f"no command buffer was formed: {[path.name for path in folder.iterdir()]}"
    thunks = dumps[0].read_text()
    assert custom_calls_recorded(thunks) == [True] * calls, thunks


@pytest.mark.gpu
def test_calls_are_recorded_in_a_command_buffer(tmp_path):
    with jax.default_device(jax.devices("cuda")[0]):
        thrice = jax.jit(lambda b, x: moe_block(b, moe_block(b, moe_block(b, x))))
        assert_recorded(thrice.lower(make_block(), make_tokens(5)[0]), 3, tmp_path)


@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_replay_with_other_routing_and_buffers(device, tokens):
    cases = [(make_block(seed), make_tokens(tokens, seed=seed)[0]) for seed in range(3)]
    want = [np.asarray(moe_block(*case)) for case in cases]
    replay = jax.jit(moe_block).lower(*cases[0]).compile(RECORD_EVERYTHING)
    order = [0, 0, 0, 1, 2, 1, 1, 0]
    # Keeping every result alive gives each replay new output buffers.
    assert_same([replay(*cases[i]) for i in order], [want[i] for i in order])
    # Freeing each copy lets the next take its address, so the graph is replayed without an update.
    for i in order:
        block, x = jax.tree.map(lambda array: array.copy(), cases[i])
        assert_same(replay(block, x), want[i])
        del block, x


def on_one_rank(device, mode):
    """A model that loops over a list of layers, and scans a stack."""
    mesh = make_mesh((1,), devices=jax.devices(device))

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def model(layers, x, *routing):
        def layer(x, own):
            return tm.expert_parallel_moe(x, own, *routing, "ep", mode, batch_invariant=True), None

        if isinstance(layers, list):
            return reduce(lambda x, own: layer(x, own)[0], layers, x)
        return jax.lax.scan(layer, x, layers)[0]

    return model


def make_layers():
    return [loaded(tree_map(np.asarray, make_block(n).experts, jax.Array), n) for n in range(2)]


@pytest.mark.gpu
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="where the ranks' check is left out")
@pytest.mark.parametrize(("mode", "calls"), [("low_latency", 5), ("all_gather", 4)])
def test_expert_parallel_calls_are_recorded_whole(tmp_path, mode, calls):
    arguments = tree_map(np.asarray, (make_layers(), *make_tokens(5)), jax.Array)
    assert_recorded(on_one_rank("cuda", mode).lower(*arguments), 2 * calls, tmp_path)


@pytest.mark.parametrize(("mode", "join"), [("low_latency", list), ("all_gather", stack)])
def test_a_replay_with_wrong_experts_raises_by_the_next(device, mode, join):
    layers, (x, ids, weights) = make_layers(), make_tokens(5)
    ids = (ids[:, :1] + np.int32([0, 1])) % 8  # low_latency would merge repeated ids
    want = moe(layers[1], moe(layers[0], x, ids, weights), ids, weights)
    right, wrong = join(layers), join([layers[0], tree_map(lambda a: a[::-1], layers[1])])
    lowered = on_one_rank(device, mode).lower(right, x, ids, weights)
    replay = lowered.compile(RECORD_EVERYTHING)
    errors = jax.errors.JaxRuntimeError, ValueError  # JAX's fast path raises the second
    for _ in range(3):
        assert_same(replay(right, x, ids, weights), want)
        assert_same(replay(right, x, ids, weights), want)
        with pytest.raises(errors, match="holds expert 7 of 8"):  # noqa: PT012
            assert np.isnan(np.asarray(replay(wrong, x, ids, weights), "f4")).all()
            assert device == "cuda"
            replay(right, x, ids, weights).block_until_ready()
