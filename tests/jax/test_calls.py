"""The JAX frontend on one device: eager calls, transformations and refusals."""

import dataclasses
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import twinmoe.jax as tm
from tests.support import oracle
from tests.support.jax_cases import (
    H,
    K,
    assert_same,
    default_device,  # noqa: F401
    lowered,
    make_block,
    make_matrices,
    make_tokens,
    moe,
    moe_block,
    quantize,
    stack,
)
from twinmoe import _native
from twinmoe._declare import OPS, Op
from twinmoe.jax import _ffi


def test_import_starts_no_backend():
    # JAX refuses to change the device count once a backend has started.
    code = (
        "import sys, jax, twinmoe.jax; jax.config.update('jax_num_cpu_devices', 3);"
        "assert len(jax.devices('cpu')) == 3 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("version", [(0, 1000), (1000, 0)])
def test_other_ffi_version_is_refused_before_registering(monkeypatch, version):
    monkeypatch.setattr(_native, "xla_api_version", lambda: version)
    monkeypatch.delattr(jax.ffi, "register_ffi_target")
    with pytest.raises(ImportError, match=f"built for XLA FFI {version[0]}.{version[1]}"):
        _ffi.register(list(OPS.values()))


def test_eager_and_jit_agree(device):
    block, tokens = make_block(), make_tokens(5)
    y = moe(block.experts, *tokens)
    assert y.devices() == {jax.devices(device)[0]}
    want = oracle.moe(tokens[0], *tm.dequantize(block.experts), *tokens[1:])
    assert oracle.relative_error(y, want) < 0.01
    assert_same(jax.jit(moe)(block.experts, *tokens), y)
    assert_same(jax.jit(moe_block)(block, tokens[0]), moe_block(block, tokens[0]))
    assert_same(jax.jit(quantize)(*make_matrices()), block.experts)


def test_eager_calls_are_planned_once(monkeypatch):
    block, x = make_block(), make_tokens(11)[0]
    planned, plan = [], Op.plan
    monkeypatch.setattr(Op, "plan", lambda op, *args: planned.append(op.name) or plan(op, *args))
    tm.moe_block(x, block)
    assert set(planned) == {"moe_block"}
    planned.clear()
    tm.moe_block(make_tokens(11, seed=2)[0], make_block(1))
    assert not planned


def test_no_tokens(device):
    block = make_block()
    assert jax.jit(moe_block)(block, make_tokens(0)[0]).shape == (0, H)
    for shape in (0, 3), (3, 0):
        assert jax.vmap(moe_block, (None, 0))(block, make_tokens(*shape)[0]).shape == (*shape, H)


def test_export_round_trip(device):
    block, x = make_block(), make_tokens(5)[0]
    leaves, tree = jax.tree.flatten(block)
    allowed = [jax.export.DisabledSafetyCheck.custom_call(f"twinmoe_{n}") for n in ("route", "moe")]
    function = jax.jit(lambda leaves, x: moe_block(tree.unflatten(leaves), x))
    export = jax.export.export(function, platforms=[device], disabled_checks=allowed)
    assert_same(export(leaves, x).call(leaves, x), moe_block(block, x))
    with pytest.raises(ValueError, match="x must have a static shape"):
        export(leaves, jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"T, {H}"), x.dtype))


def test_one_device_lowers_to_bare_calls():
    text = lowered(moe_block, make_block(), make_tokens(5)[0])
    assert re.findall(r"custom_call @(\w+)", text) == ["twinmoe_moe"]


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, 0, None), (1, None, 2)])
def test_vmap_folds_into_tokens(device, axes):
    experts, batch = make_block().experts, make_tokens(3, 5)
    args = [a[0] if n is None else jnp.moveaxis(a, 0, n) for a, n in zip(batch, axes, strict=True)]
    want = [
        moe(experts, *(a[0 if n is None else i] for a, n in zip(batch, axes, strict=True)))
        for i in range(3)
    ]
    function = jax.vmap(moe, (None, *axes))
    assert_same(function(experts, *args), stack(want))
    text = lowered(function, experts, *args)
    assert f"(tensor<15x{H}xbf16>, tensor<15x{K}xi32>" in text
    assert "while" not in text


def test_nested_vmap_folds(device):
    block, x = make_block(), make_tokens(2, 3, 5)[0]
    function = jax.vmap(jax.vmap(moe_block, (None, 0)), (None, 0))
    assert_same(function(block, x), moe_block(block, x.reshape(30, H)).reshape(x.shape))
    assert "while" not in lowered(function, block, x)


def test_vmap_over_weights(device):
    blocks, x = [make_block(seed) for seed in range(3)], make_tokens(3, 5)[0]
    table = stack([stack([moe_block(block, row) for row in x]) for block in blocks])
    over_blocks, over_x = jax.vmap(moe_block, (0, None)), jax.vmap(moe_block, (None, 0))
    assert_same(jax.vmap(moe_block)(stack(blocks), x), table[range(3), range(3)])
    assert_same(jax.vmap(over_x, (0, None))(stack(blocks), x), table)
    assert_same(jax.vmap(over_blocks, (None, 0), 1)(stack(blocks), x), table)


def test_vmap_of_quantize_and_dequantize(device):
    layers = [make_matrices(seed) for seed in range(2)]
    experts = [quantize(*layer) for layer in layers]
    assert_same(jax.vmap(quantize)(*stack(layers)), stack(experts))
    assert_same(jax.vmap(tm.dequantize)(stack(experts)), stack(map(tm.dequantize, experts)))
    rest = layers[0][1:]
    gates = jax.vmap(quantize, (0, None, None))(stack(layers)[0], *rest)
    assert_same(gates, stack([quantize(layer[0], *rest) for layer in layers]))


def test_scan_over_stacked_layers(device):
    blocks, x = [make_block(seed) for seed in range(3)], make_tokens(2, 5)[0]

    def model(blocks, x):
        return jax.lax.scan(lambda x, block: (moe_block(block, x), None), x, blocks)[0]

    want = x.reshape(10, H)
    for block in blocks:
        want = moe_block(block, want)
    assert_same(jax.jit(model)(stack(blocks), x[0]), want[:5])
    assert_same(jax.vmap(model, (None, 0))(stack(blocks), x), want.reshape(x.shape))
    with pytest.raises(ValueError, match="experts must hold one layer"):
        moe(stack(blocks).experts, *make_tokens(5))


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, a: jax.grad(f)(a),
        lambda f, a: jax.jvp(f, (a,), (a,)),
        lambda f, a: jax.grad(jax.jit(f))(a),
        lambda f, a: jax.grad(jax.checkpoint(f))(a),
        lambda f, a: jax.grad(lambda a: jax.vmap(f)(a[None])[0])(a),
    ],
)
def test_weights_have_no_gradient(differentiate):
    experts, tokens, matrices = make_block().experts, make_tokens(5), make_matrices()

    def with_scales(scales):
        down = dataclasses.replace(experts._down, scales=scales)
        return moe(dataclasses.replace(experts, _down=down), *tokens).sum()

    for name, function, argument in [
        ("moe", with_scales, experts._down.scales),
        ("quantize", lambda w: tm.dequantize(quantize(w, *matrices[1:]))[0].sum(), matrices[0]),
    ]:
        with pytest.raises(NotImplementedError, match=f"{name} has no gradient"):
            differentiate(function, argument)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_gradients_may_go_around(wrap):
    block, x = make_block(), make_tokens(5)[0]
    y = moe_block(block, x)
    beside = wrap(lambda gain, block, x: (gain * moe_block(block, x)).sum())
    assert_same(jax.grad(beside)(jnp.ones_like(x), block, x), y)
    stopped = wrap(lambda x: (x * moe_block(block, jax.lax.stop_gradient(x))).sum())
    assert_same(jax.grad(stopped)(x), y)


def test_numpy_inputs(device):
    experts, (x, ids, weights) = make_block().experts, make_tokens(5)
    args = np.asfortranarray(x), np.asarray(ids, "int64"), np.asarray(weights, "float64")
    assert_same(moe(jax.device_get(experts), *args), moe(experts, x, ids, weights))
    assert_same(quantize(*(np.asarray(m, "float64") for m in make_matrices())), experts)


def test_wide_ids_never_wrap(device):
    experts, (x, ids, weights) = make_block().experts, make_tokens(5)
    wide = np.asarray(ids, "int64") + np.array([0, 2**32])
    with pytest.raises(ValueError, match="ids holds values that would wrap"):
        moe(experts, x, wide, weights)
    want = moe(experts, x, ids.at[:, 1].set(-1), weights)
    with jax.enable_x64():
        assert_same(moe(experts, x, wide, weights), want)


@pytest.mark.parametrize("value", [None, [[1.0]], 1.0, "x", np.array(["x"]), np.ones(2, ">f4")])
def test_non_arrays_are_refused_by_name(value):
    block, (x, ids, weights) = make_block(), make_tokens(5)
    with pytest.raises(TypeError, match=r"^x must"):
        moe(block.experts, value, ids, weights)
    with pytest.raises(TypeError, match=r"^experts must"):
        moe(jax.tree.map(lambda _: value, block.experts), x, ids, weights)
    with pytest.raises(TypeError, match=r"^router\.weight must"):
        tm.route(x, tm.Router(weight=value, top_k=K))
    with pytest.raises(TypeError, match=r"^down must"):
        quantize(*make_matrices()[:2], value)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_wrong_shapes_and_dtypes_are_refused_by_name(wrap):
    experts, (x, ids, weights) = make_block().experts, make_tokens(5)
    with pytest.raises(TypeError, match=r"^x must have dtype"):
        wrap(moe)(experts, x.astype("float32"), ids, weights)
    with pytest.raises(ValueError, match=r"^ids must have shape"):
        wrap(moe)(experts, x, ids[:4], weights)


def test_arrays_on_other_devices_are_refused_by_name(device):
    here, there = jax.devices(device)[0], jax.devices("cpu")[1]
    experts, (x, ids, weights) = make_block().experts, make_tokens(5)
    assert moe(experts, jax.device_put(x, there), ids, weights).devices() == {there}
    x = jax.device_put(x, here)
    with pytest.raises(ValueError, match=f"^experts is on {there}, but x is on {here}"):
        moe(jax.device_put(experts, there), x, ids, weights)
    with pytest.raises(ValueError, match=r"^weights is on"):
        moe(experts, x, ids, jax.device_put(weights, there))
    gate, up, down = make_matrices()
    with pytest.raises(ValueError, match=r"^down is on .*, but gate is on"):
        quantize(jax.device_put(gate, here), up, jax.device_put(down, there))


@pytest.mark.parametrize(
    ("option", "value"),
    [("top_k", 2.0), ("top_k", None), ("num_groups", True), ("renormalize", 1), ("scoring", [])],
)
def test_options_of_the_wrong_type_are_refused_by_name(option, value):
    router, x = make_block().router, make_tokens(5)[0]
    tm.route(x, router)  # an equal option of the right type is now cached
    with pytest.raises(TypeError, match=f"{option} must be of type"):
        tm.route(x, dataclasses.replace(router, **{option: value}))


def test_traced_options_are_refused_by_name():
    experts, (x, ids, weights) = make_block().experts, make_tokens(5)
    with pytest.raises(TypeError, match="batch_invariant must be of type bool"):
        jax.jit(tm.moe)(x, experts, ids, weights, batch_invariant=True)


def test_options_may_be_numpy_scalars():
    router, x = make_block().router, make_tokens(5)[0]
    loose = dataclasses.replace(router, top_k=np.int64(K), renormalize=np.True_, scaling_factor=1)
    assert_same(tm.route(x, loose), tm.route(x, router))
