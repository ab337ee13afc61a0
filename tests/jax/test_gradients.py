"""jax.grad through the ops, under JAX's transformations and beside torch."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax import P

import twinmoe.jax as tm
import twinmoe.torch
from tests.support.gradients import (
    assert_near,
    expected,
    lora_operands,
    plain_moe,
    plain_route,
    random_like,
    random_lora,
)
from tests.support.harness import HOST, Jax, Torch, assert_same_bits, leaves, tree_map
from tests.support.jax_ranks import make_mesh, place
from tests.support.layers import INT4_ASYM, Layer, random_dense, random_layer
from tests.support.mixed_checkpoints import three_formats
from tests.support.oracle import relative_error
from tests.support.small_checkpoints import Checkpoint
from twinmoe.jax.nnx import MoeBlock

ROUTED, SHARED = random_layer(4, 80, 48, bias="float32"), random_layer(1, 80, 32, INT4_ASYM)
X, IDS, WEIGHTS = ROUTED.inputs(16, 2)
DY, LORA = random_like(X), random_lora(ROUTED, dtype="float32")
ROUTER = tm.Router(weight=random_like(np.empty((4, 80), "float32")) / 9, top_k=2)
GATE = random_like(np.empty((1, 80), "float32"), 1) / 9
FROZEN = ROUTED.experts, SHARED.experts
adapted = pytest.mark.parametrize("lora", [None, LORA], ids=["plain", "lora"])


def block_of(module, frozen, x, weight, gate, lora, **options):
    router = replace(ROUTER, weight=weight)
    block = tm.Block(router=router, experts=frozen[0], shared=frozen[1], shared_gate=gate)
    return module.moe_block(x, block, lora=lora, **options)


def with_gradients(function, dy, *arguments):
    y, pull = jax.vjp(function, *arguments)
    return y, pull(dy)


def block_gradients(dy, frozen, *arguments, wrap=lambda function: function, **options):
    return with_gradients(wrap(partial(block_of, tm, frozen, **options)), dy, *arguments)


def on_host(tree):
    return tree_map(np.asarray, tree, jax.Array)


def in_torch(device, function, dy, frozen, *arguments):
    def run(dy, frozen, *arguments):
        tree_map(torch.Tensor.requires_grad_, arguments, torch.Tensor)
        (y := function(twinmoe.torch, frozen, *arguments)).backward(dy)
        return y.detach(), tree_map(lambda leaf: leaf.grad, arguments, torch.Tensor)

    return Torch(device).run(run, dy, frozen, *arguments)


def assert_alike(got, want):
    """For sums that were split over devices."""
    for a, b in zip(leaves(on_host(got)), leaves(on_host(want)), strict=True):
        assert a.dtype == b.dtype
        assert relative_error(a, b) < 0.006


@adapted
def test_a_block_matches_float64_and_has_torchs_bits(device, lora):
    arguments = DY, FROZEN, X, ROUTER.weight, GATE, lora
    y, (dx, d_weight, d_gate, d_lora) = got = Jax(device).run(jax.jit(block_gradients), *arguments)
    assert_same_bits(got, in_torch(device, block_of, *arguments))

    def plain(x, weight, gate, **lora):
        ids = HOST.route(X, ROUTER)[0]
        routed = plain_moe(ROUTED, ids, x, plain_route(ROUTER, ids, x, weight), LORA.scale, **lora)
        return routed + plain_moe(SHARED, 0 * ids[:, :1], x, (x @ gate.T).sigmoid())

    want = expected(plain, DY, x=X, weight=ROUTER.weight, gate=GATE, **lora_operands(lora))
    assert_near({"y": y, "x": dx, "weight": d_weight, "gate": d_gate} | lora_operands(d_lora), want)


def _linear(module, weight, x):
    return module.linear(x, weight)


def _batched(module, frozen, x, weights, lora):
    y = module.moe_batched(
        x.reshape(4, 4, 80), *frozen, weights=weights[:8].reshape(4, 4), lora=lora
    )
    return y.reshape(16, 80)


def _staged(module, frozen, x, weights):
    experts, ids = frozen
    grouped, counts, rows = module.group_tokens(x, ids, 4)
    raised = module.grouped_matmul(grouped, experts, counts, "gate_up")
    outputs = module.grouped_matmul(raised[:, 40:88], experts, counts, "down")
    return module.combine_tokens(outputs, rows, weights)


@pytest.mark.parametrize(
    ("function", "frozen", "arguments"),
    [
        (_linear, random_dense(80, 80).weight, (X,)),
        (_batched, (ROUTED.experts, np.full(4, 4, np.int32)), (X, WEIGHTS, LORA)),
        (_staged, (ROUTED.experts, IDS), (X, WEIGHTS)),
    ],
    ids=["linear", "moe_batched", "stages"],
)
def test_the_other_functions_have_torchs_bits(device, function, frozen, arguments):
    def run(dy, frozen, *arguments):
        return with_gradients(partial(function, tm, frozen), dy, *arguments)

    got = Jax(device).run(run, DY, frozen, *arguments)
    assert_same_bits(got, in_torch(device, function, DY, frozen, *arguments))


def test_scan_and_remat_keep_the_bits_and_copy_no_weights():
    stacked = jax.tree.map(lambda array: np.stack([array] * 2), (FROZEN, LORA))

    def layer(x, own):
        return block_of(tm, own[0], x, ROUTER.weight, GATE, own[1]), None

    def scanned(layer, frozen, x, loras):
        return jax.lax.scan(layer, x, (frozen, loras))[0]

    def unrolled(x, loras):
        for index in range(2):
            x, _ = layer(x, (FROZEN, jax.tree.map(lambda a, index=index: a[index], loras)))
        return x

    want = on_host(with_gradients(unrolled, DY, X, stacked[1]))
    for body in layer, jax.checkpoint(layer):
        run = jax.jit(
            lambda frozen, body=body: with_gradients(
                partial(scanned, body, frozen), DY, X, stacked[1]
            )
        )
        assert_same_bits(on_host(run(stacked[0])), want)
        forward = next(e for e in run.trace(stacked[0]).jaxpr.eqns if e.primitive.name == "scan")
        shapes = {each.aval.shape for each in forward.outvars}
        assert stacked[0][0]._down.codes.shape not in shapes


def test_vmap_gives_each_entry_its_own_sums():
    def run(dy, x):
        return block_gradients(dy, FROZEN, x, ROUTER.weight, GATE, LORA)

    got = on_host(jax.vmap(run)(DY.reshape(2, 8, 80), X.reshape(2, 8, 80)))
    assert_same_bits(tree_map(lambda array: array[1], got), on_host(run(DY[8:], X[8:])))


def test_a_jacobian_maps_only_the_gradient():
    def corner(x):
        return tm.moe(x, ROUTED.experts, IDS, WEIGHTS)[3, :2]

    want = jax.grad(lambda x: corner(x)[1])(X)
    assert_same_bits(on_host(jax.jacrev(corner)(X)[1]), on_host(want))


@pytest.mark.parametrize("kind", list(jax.sharding.AxisType)[:2], ids=lambda kind: kind.name)
@pytest.mark.parametrize(
    ("tokens", "experts", "invariant", "lora"),
    [
        (("a", "b"), None, False, LORA),
        (("a", "b"), "b", False, LORA),
        (("a", "b"), "b", True, None),
        ("a", "b", True, LORA),
    ],
    ids=["tokens", "both", "both-plain", "apart"],
)
def test_sharded_under_jit(kind, tokens, experts, invariant, lora):
    mesh = make_mesh((2, 2), ("a", "b"), kind)
    frozen = place(FROZEN[0], mesh, P(experts)), place(FROZEN[1], mesh, P())
    dy, x = place((DY, X), mesh, P(tokens))
    parameters = place((ROUTER.weight, GATE, lora), mesh, P())
    with jax.set_mesh(mesh):
        got = jax.jit(partial(block_gradients, batch_invariant=invariant))(
            dy, frozen, x, *parameters
        )
    assert_alike(got, block_gradients(DY, FROZEN, X, ROUTER.weight, GATE, lora))


def test_shard_map_sums_what_is_replicated():
    mesh = make_mesh((4,))
    specs = {"in_specs": (P("ep"), P(), P(), P()), "out_specs": P("ep")}
    wrap = partial(jax.shard_map, mesh=mesh, **specs)
    arguments = *place((X,), mesh, P("ep")), *place((ROUTER.weight, GATE, LORA), mesh, P())
    got = jax.jit(partial(block_gradients, place(DY, mesh, P("ep")), FROZEN, wrap=wrap))(*arguments)
    assert_alike(got, block_gradients(DY, FROZEN, X, ROUTER.weight, GATE, LORA))


@pytest.mark.parametrize("sharded", [False, True])
def test_a_module_has_its_adapters_as_params(sharded):
    mesh = make_mesh((2,), kind=jax.sharding.AxisType.Auto) if sharded else None
    block = tree_map(jnp.asarray, tm.Block(router=ROUTER, experts=ROUTED.experts))
    own = replace(block, experts=place(ROUTED.experts, mesh, P("ep"))) if sharded else block
    module = MoeBlock(own, mesh=mesh)
    module.set_lora(tree_map(jnp.asarray, LORA))
    got = nnx.jit(nnx.grad(lambda module: (module(X) * DY).sum()))(module)
    want = jax.grad(lambda lora: (tm.moe_block(X, block, lora=lora) * DY).sum())(LORA)
    assert list(got) == ["adapters"]
    assert_alike(tm.Lora(**nnx.to_pure_dict(got)["adapters"], scale=LORA.scale), want)


def test_gradients_pass_a_module_on_a_mesh():
    """Its router's ids then count as perturbed, and go to ops that have no derivative."""
    mesh = make_mesh((2,), kind=jax.sharding.AxisType.Auto)

    def run(experts, **options):
        def function(x, weight):
            block = tm.Block(router=replace(ROUTER, weight=weight), experts=experts)
            return MoeBlock(block, **options)(x)

        return with_gradients(function, DY, X, ROUTER.weight)

    spread = place(ROUTED.experts, mesh, P("ep"))
    assert_alike(jax.jit(partial(run, mesh=mesh, group="ep"))(spread), run(ROUTED.experts))


def test_mixed_formats_share_one_adapter(tmp_path):
    checkpoint = three_formats()
    layer = Layer(INT4_ASYM, (None,) * 3)
    layer.values = tuple(checkpoint.experts)
    (x, ids, weights), lora = layer.inputs(16, 2), random_lora(layer)
    experts, dy = tm.load_block(checkpoint.save(tmp_path), 1, "cpu").experts, random_like(x)

    def run(module, frozen, x, weights, lora):
        return module.moe(x, frozen[0], frozen[1], weights, lora=lora)

    plain = partial(plain_moe, layer, ids, scale=lora.scale)
    want = expected(plain, dy, x=x, weights=weights, **lora_operands(lora))
    for y, (dx, d_weights, d_lora) in (
        on_host(with_gradients(partial(run, tm, (experts, ids)), dy, x, weights, lora)),
        in_torch("cpu", run, dy, (on_host(experts), ids), x, weights, lora),
    ):
        assert_near({"y": y, "x": dx, "weights": d_weights} | lora_operands(d_lora), want)


@pytest.mark.parametrize("kind", list(jax.sharding.AxisType)[:2], ids=lambda kind: kind.name)
def test_channels_cut_over_a_mesh(tmp_path, kind):
    mesh, folder = (
        make_mesh((2, 2), ("ep", "tp"), kind),
        Checkpoint(intermediate=128).save(tmp_path),
    )
    x = random_like(np.empty((8, 128), "bfloat16"))

    def run(block, x):
        def function(x, weight):
            return tm.moe_block(x, replace(block, router=replace(block.router, weight=weight)))

        return with_gradients(function, x, x, block.router.weight)

    want = run(tm.load_block(folder, 1, "cpu"), x)
    block = tm.load_block(folder, 1, jax.NamedSharding(mesh, P("ep", "tp")))
    with jax.set_mesh(mesh):
        assert_alike(jax.jit(run)(block, place(x, mesh, P())), want)
        with pytest.raises(ValueError, match="lora cannot go with experts whose channels are cut"):
            tm.moe_block(x, block, lora=LORA)


def test_other_derivatives_raise():
    def total(x):
        return tm.moe(x, ROUTED.experts, IDS, WEIGHTS).sum()

    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(total, (X,), (X,))
    with pytest.raises(NotImplementedError, match="there are no second derivatives"):
        jax.grad(lambda x: jax.grad(total)(x).sum())(X)
