"""Training across ranks: expert parallelism in both frameworks, and DDP and FSDP2."""

from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import twinmoe.torch as tm
from tests.support.gradients import assert_near, lora_operands, pull_back, random_like, random_lora
from tests.support.harness import HOST, Torch, assert_same_bits, tree_map
from tests.support.layers import full_block, random_layer
from tests.support.threaded_ranks import own_rows, shard
from tests.support.torch_cases import INTER, E, H, make_block, make_inputs
from tests.support.torch_ranks import put, ranks, two_ranks  # noqa: F401
from twinmoe import _ops
from twinmoe._functional import layer as core

COLLECTIVE = pytest.mark.parametrize("mode", ["low_latency", "high_throughput", "all_gather"])


def make_case(weight_inputs=False):
    """Ten tokens, with repeated and absent ids and padding, and their gradients on one device."""
    layer = random_layer(8, 80, 48, bias="float32", weight_inputs=weight_inputs)
    x, ids, weights = layer.inputs(10, 3)
    ids[1], ids[2, 0], ids[6, 1:], ids[7] = (5, 2, 5), -1, 8, (0, 1, 1)
    padding, dy, lora = np.arange(10) == 4, random_like(x), random_lora(layer)
    unpadded = np.where(padding[:, None], -1, ids)
    want = pull_back(HOST, core.moe, dy, x, layer.experts, unpadded, weights, None, True, lora=lora)
    return layer.experts, lora, (dy, x, ids, weights, padding), want


def as_named(y, dx, d_weights, d_lora):
    return {"y": y, "x": dx, "weights": d_weights, **lora_operands(d_lora)}


def _differentiate(rank, world, counts, compiled=False, weight_inputs=False, **options):
    experts, lora, tokens, _ = make_case(weight_inputs)
    dy, x, ids, weights, padding = put(tuple(own_rows(tokens, counts, rank)))
    experts, lora = put((shard(experts, rank, world), shard(lora, rank, world)))
    leaves = tree_map(torch.Tensor.requires_grad_, (x, weights, lora), torch.Tensor)

    def layer(x, weights, lora):
        group = dist.group.WORLD
        return tm.expert_parallel_moe(
            x, experts, ids, weights, group, padding=padding, lora=lora, **options
        )

    if compiled:
        torch.compiler.reset()
        layer = torch.compile(
            layer, fullgraph=options["mode"] != "high_throughput", backend="aot_eager"
        )
    (y := layer(*leaves)).backward(dy)
    found = y.detach(), *tree_map(lambda leaf: leaf.grad, leaves, torch.Tensor)
    return as_named(*tree_map(Torch(x.device.type).get, found, torch.Tensor))


def on_ranks(ranks, counts, body=_differentiate, **options):  # noqa: F811
    each = ranks.run(partial(body, counts=counts, **options))
    return {name: np.concatenate([own[name] for own in each]) for name in each[0]}


def assert_right(got, weight_inputs=False):
    assert_near(
        got, {name: array.astype(float) for name, array in make_case(weight_inputs)[3].items()}
    )


@two_ranks
@COLLECTIVE
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_expert_parallelism(ranks, mode, batch_invariant):  # noqa: F811
    options = {"mode": mode, "batch_invariant": batch_invariant}
    for counts in (3, 7), (0, 10):
        assert_right(on_ranks(ranks, counts, **options))
    assert_right(on_ranks(ranks, (4, 6), weight_inputs=True, **options), weight_inputs=True)


@two_ranks
@COLLECTIVE
def test_compiled(ranks, mode):  # noqa: F811
    run = partial(on_ranks, ranks, (3, 7), mode=mode, max_tokens=8)
    assert_same_bits(run(compiled=True), run())


def in_jax(mode, batch_invariant=False):
    import jax  # which the ranks' processes need not load

    import twinmoe.jax
    from tests.support.jax_ranks import make_mesh, sharded

    def run(experts, lora, tokens):
        dy, x, ids, weights, padding = tokens

        def layer(x, weights, lora):
            options = {"padding": padding, "lora": lora, "batch_invariant": batch_invariant}
            return twinmoe.jax.expert_parallel_moe(x, experts, ids, weights, "ep", mode, **options)

        y, pull = jax.vjp(layer, x, weights, lora)
        return y, *pull(dy)

    function, arguments = sharded(run, make_mesh((2,)), make_case()[:3])
    return as_named(*tree_map(np.asarray, function(*arguments), jax.Array))


@pytest.mark.parametrize("ranks", [("cpu", 2)], indirect=True, ids=["cpu-2"])
@COLLECTIVE
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_jax_has_the_same_bits(ranks, mode, batch_invariant):  # noqa: F811
    got = in_jax(mode, batch_invariant)
    assert_same_bits(got, on_ranks(ranks, (5, 5), mode=mode, batch_invariant=batch_invariant))


def failing_calls(frontend):
    """Only a GPU returns from a call that has failed, so here the op's verdict is replaced."""

    def failing(op, operands, options):
        results = call(op, operands, options)
        return (*results[:-1], results[-1] + 1) if op is _ops.unpack_tokens else results

    call = frontend._expert_parallel.call
    return mock.patch.object(frontend._expert_parallel, "call", failing)


def assert_failed(got):
    """The loss is linear. Only what no token reaches keeps its gradient, which is zero."""
    _, _, ids, _, padding = make_case()[2]
    routed = (ids >= 0) & (ids < 8) & ~padding[:, None]
    reached = {"y": True, "x": True, "weights": routed}
    busy = np.isin(np.arange(8), ids[routed])[:, None, None]
    for name, array in got.items():
        want = np.broadcast_to(np.where(reached.get(name, busy), np.nan, 0), array.shape)
        np.testing.assert_array_equal(array.astype(float), want, name)


def _differentiate_a_failure(rank, world, **options):
    with failing_calls(tm):
        return _differentiate(rank, world, **options)


@two_ranks
@COLLECTIVE
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_a_failed_call_has_nan_gradients(ranks, mode, batch_invariant):  # noqa: F811
    options = {"mode": mode, "batch_invariant": batch_invariant}
    for weight_inputs in False, True:
        assert_failed(
            on_ranks(
                ranks, (3, 7), _differentiate_a_failure, weight_inputs=weight_inputs, **options
            )
        )


@COLLECTIVE
def test_a_failed_call_has_nan_gradients_in_jax(mode):
    import twinmoe.jax

    with failing_calls(twinmoe.jax):
        assert_failed(in_jax(mode))


def _block(rank, world):
    block, x = put(full_block(4, 80, 48)), put(random_like(np.empty((5, 80), "bfloat16"), rank))

    def run(block, **options):
        leaves = [array.clone().requires_grad_() for array in (x, block.router.weight)]
        block = replace(block, router=replace(block.router, weight=leaves[1]))
        return torch.autograd.grad(tm.moe_block(leaves[0], block, **options), leaves, x)

    own = replace(block, experts=put(shard(full_block(4, 80, 48).experts, rank, world)))
    for got, want in zip(run(own, group=dist.group.WORLD), run(block), strict=True):
        assert (got - want).norm() < 0.01 * want.norm()
    with pytest.raises(ValueError, match="pass them as lora="):
        tm.MoeBlock(own, group=dist.group.WORLD).set_lora(tm.Lora())


@two_ranks
def test_a_block_over_ranks(ranks):  # noqa: F811
    ranks.run(_block)


def _data_parallel(rank, world, kind):
    lora = put(random_lora(random_layer(E, H, INTER), dtype="float32"))
    device = lora.up_a.device

    def make():
        torch.manual_seed(0)
        block = tm.MoeBlock(make_block(device.type))
        block.set_lora(tree_map(torch.clone, lora, torch.Tensor))
        return torch.nn.Sequential(torch.nn.Linear(H, H, device=device), block)

    def step(model, seed):
        with torch.autocast(device.type, torch.bfloat16):
            model(make_inputs(device, seed=seed)[0].float()).float().square().sum().backward()

    alone, model = make(), make()
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
        for module in model[1], model:
            fully_shard(module, mesh=mesh)
    for first in 0, world:  # the second step finds the gathered parameters freed and made anew
        step(model, first + rank)
    for seed in range(2 * world):
        step(alone, seed)
    for got, want in zip(model.parameters(), alone.parameters(), strict=True):
        whole = got.grad.full_tensor() if kind == "fsdp" else got.grad
        torch.testing.assert_close(whole, want.grad / world, rtol=1e-4, atol=1e-4)


@two_ranks
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_data_parallelism(ranks, kind):  # noqa: F811
    ranks.run(_data_parallel, kind)
