"""Eager calls: awkward and wrong arguments, the cache, and the tools that watch ops."""

import contextlib
import dataclasses
import weakref

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._debug_mode import DebugMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import twinmoe.torch as tm
from tests.support import oracle
from tests.support.torch_cases import (
    E,
    H,
    assert_same,
    make_block,
    make_dense,
    make_experts,
    make_full_block,
    make_inputs,
    make_weights,
    moe_arguments,
    to,
)
from twinmoe import _native, _ops
from twinmoe.torch import _binding, _eager, _gradients

MOE = _gradients.find_overload(_ops.moe)
OPERANDS = ["x", "experts", "ids", "weights"]


@pytest.fixture
def arguments():
    """Of a call made before, so that the cache knows a near miss for whatever a test changes."""
    arguments = moe_arguments("cpu")
    tm.moe(**arguments)
    return arguments


def test_public_names():
    functions = {"load_block", "route", "moe", "moe_block", "quantize_experts", "dequantize"}
    functions |= {"linear", "load_blocks", "load_tensor", "load_weight", "quantize_weight"}
    functions |= {"from_pretrained", "save_block", "pack_experts", "unpack_experts"}
    functions |= {"nvfp4_quantize", "nvfp4_dequantize", "moe_batched"}
    functions |= {"masked_act_quant", "masked_quant", "masked_silu_mul"}
    functions |= {"expert_parallel_moe", "dispatch", "combine", "fused_buffer"}
    functions |= {"group_tokens", "grouped_matmul", "combine_tokens"}
    functions |= {"record_routing", "replay_routing", "set_options", "update_weights"}
    classes = {"Block", "Dispatched", "Experts", "FusedBuffer", "MoeBlock", "Router", "Weight"}
    classes |= {"Lora", "QuantizedMatrix"}
    public = {name for name in vars(tm) if not name.startswith("_")}
    assert public == set(tm.__all__) == functions | classes


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.ndim > 1 else tensor


def sliced(tensor):
    return torch.stack([tensor, torch.zeros_like(tensor)], -1)[..., 0]


def misaligned(tensor):
    flat = tensor.flatten()
    return torch.cat([flat[:1], flat])[1:].view(tensor.shape)


def lazily_negated(tensor):
    return torch._neg_view(-tensor)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("disguise", [transposed, sliced, misaligned, lazily_negated])
def test_any_memory_layout_gives_the_same_bits(device, disguise, mode):
    arguments, block = moe_arguments(device), make_block(device)
    x, dense = arguments["x"], make_weights(device)
    with mode():
        want, want_block = tm.moe(**arguments), tm.moe_block(x, block)
        for _ in range(2):
            for name in OPERANDS:
                changed = {name: tree_map(disguise, arguments[name])}
                assert_same(tm.moe(**arguments | changed), want)
            assert_same(tm.moe_block(disguise(x), tree_map(disguise, block)), want_block)
            assert_same(tm.quantize_experts(*map(disguise, dense), "int4", 32), block.experts)


@pytest.mark.parametrize("disguise", [transposed, sliced, misaligned])
def test_any_memory_layout_of_the_optional_arrays(device, disguise):
    x, block, weight = make_inputs(device)[0], make_full_block(device), make_dense(device)
    assert_same(tm.moe_block(x, tree_map(disguise, block)), tm.moe_block(x, block))
    assert_same(tm.linear(*tree_map(disguise, (x, weight))), tm.linear(x, weight))


def test_calls_that_differ_in_one_option_keep_their_own_plans(arguments):
    changes = {}, {"hidden_act": "gelu"}, {"clamp": 0.5}, {"clamp": 1}, {"weight_inputs": True}
    experts = arguments.pop("experts")
    plain = (arguments["x"].float(), *tm.dequantize(experts), *list(arguments.values())[1:])
    for change in changes + changes:
        y = tm.moe(experts=dataclasses.replace(experts, **change), **arguments)
        assert oracle.relative_error(y.float(), oracle.moe(*plain, **change)) < 0.01


def test_broadcast_operands(device):
    arguments = moe_arguments(device)
    repeated = {name: arguments[name][:1].expand(5, -1) for name in ("x", "ids", "weights")}
    want = tm.moe(**arguments | tree_map(torch.Tensor.contiguous, repeated))
    assert_same(tm.moe(**arguments | repeated), want)


def test_similar_calls_keep_their_own_plans(device):
    x, ids, weights = make_inputs(device, top_k=4, experts=2)
    cases = [
        (x.to(dtype), make_experts(device, experts=count), ids[:, :k].to(index), weights[:, :k])
        for dtype in (torch.bfloat16, torch.float16)
        for count in (2, 3)
        for k in (2, 4)
        for index in (torch.int32, torch.int64)
    ]
    for x, experts, ids, weights in cases + cases[::-1]:
        plain = (x.float(), *tm.dequantize(experts), ids, weights)
        want = oracle.moe(*to(plain, "cpu"))
        y = tm.moe(x, experts, ids, weights)
        assert y.dtype == x.dtype
        assert oracle.relative_error(y.float().cpu(), want) < 0.01


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_eager, "_MAX_KEYS", 4)
    _eager.CACHE.launches.clear()
    for tokens in range(10):
        for experts in range(1, 11):
            router = tm.Router(weight=torch.zeros(experts, H), top_k=1)
            tm.route(torch.zeros(tokens, H, dtype=torch.bfloat16), router)
    assert 0 < len(_eager.CACHE.launches) <= 4
    assert max(map(len, _eager.CACHE.launches.values())) == _eager._MAX_LAUNCHES_PER_KEY


def test_the_cache_keeps_no_tensor_alive():
    arguments = moe_arguments("cpu", tokens=31)
    references = [weakref.ref(tensor) for tensor in tree_leaves((arguments, tm.moe(**arguments)))]
    del arguments
    assert all(reference() is None for reference in references)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_a_repeated_call_skips_the_dispatcher(device, mode, monkeypatch):
    arguments = moe_arguments(device)
    with mode():
        want = tm.moe(**arguments)
        monkeypatch.setattr(_binding, "_OVERLOADS", {})
        assert_same(tm.moe(**arguments), want)


def test_so_does_the_op_that_compiled_code_calls(device, monkeypatch):
    arguments, made = moe_arguments(device), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            made.append(args)
            return function(*args)

    want, op = tm.moe(**arguments), MOE
    with Watch():
        tm.moe(**arguments)
        op(*made[0])
    assert len(made) == 2
    x, *rest = made[0]
    assert all(op(x.clone().requires_grad_(), *rest).requires_grad for _ in range(2))
    monkeypatch.setattr(_binding, "run", None)
    assert_same(op(x, *rest), want)


@pytest.mark.parametrize("name", ["x", "ids", "weights"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (torch.Tensor.tolist, "must be of type Tensor, not list"),
        (lambda tensor: tensor.float().numpy(), "must be of type Tensor, not ndarray"),
        (lambda tensor: 1.0, "must be of type Tensor, not float"),
        (torch.Tensor.to_sparse, "must be a dense tensor, not torch.sparse_coo"),
        (torch.Tensor.to_sparse_csr, "must be a dense tensor, not torch.sparse_csr"),
        (lambda t: t.float().to_mkldnn(), "must be a dense tensor, not torch._mkldnn"),
        (lambda t: torch.nested.as_nested_tensor(list(t)), "must be a dense tensor, not nested"),
        (torch.Tensor.double, "must have dtype .*, not float64"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage|invariant checks)")
def test_wrong_operands_are_named(arguments, name, spoil, message):
    with pytest.raises(TypeError, match=f"^{name} {message}"):
        tm.moe(**arguments | {name: spoil(arguments[name])})


def test_other_wrong_arguments_are_named(arguments):
    with pytest.raises(TypeError, match=r"^x must be of type Tensor, not NoneType"):
        tm.moe(**arguments | {"x": None})
    with pytest.raises(TypeError, match=r"^experts must be of type Tensor, not int"):
        tm.moe(**arguments | {"experts": tree_map(torch.numel, arguments["experts"])})
    with pytest.raises(ValueError, match=r"^x must have shape \[T, 128\], not \[10, 64\]"):
        tm.moe(**arguments | {"x": arguments["x"].view(10, 64)})
    gate, up, down = make_weights("cpu")
    with pytest.raises(TypeError, match=r"^up must be of type Tensor"):
        tm.quantize_experts(gate, up.numpy(), down, "int4")
    with pytest.raises(TypeError, match=r"^group_size must be of type int, not float"):
        tm.quantize_experts(gate, up, down, "int4", 32.0)


@pytest.mark.parametrize("value", [0, 0.0, None, "no", [], torch.tensor(False)])
def test_a_flag_must_be_a_bool(arguments, value):
    with pytest.raises(TypeError, match=r"^batch_invariant must be of type bool"):
        tm.moe(**arguments, batch_invariant=value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_k", 2.0),
        ("num_groups", True),
        ("scoring", None),
        ("renormalize", 1),
        ("scaling_factor", "2.5"),
        ("scaling_factor", torch.tensor(2.5)),
    ],
)
def test_wrong_router_options_are_named(arguments, name, value):
    router = make_block("cpu").router
    tm.route(arguments["x"], router)
    with pytest.raises(TypeError, match=f"{name} must be of type"):
        tm.route(arguments["x"], dataclasses.replace(router, **{name: value}))


def test_an_int_serves_as_a_float(arguments):
    router = make_block("cpu").router
    got, want = (dataclasses.replace(router, scaling_factor=factor) for factor in (2, 2.0))
    assert_same(tm.route(arguments["x"], got), tm.route(arguments["x"], want))


@pytest.mark.parametrize("other", ["meta", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_mixed_devices_are_named(arguments, other):
    for name in OPERANDS[1:]:
        with pytest.raises(ValueError, match=f"^{name} is on {other}, but x is on cpu"):
            tm.moe(**arguments | {name: to(arguments[name], other)})
        with pytest.raises(ValueError, match=f"^{name} is on cpu, but x is on {other}"):
            tm.moe(**to(arguments, other) | {name: arguments[name]})
    with pytest.raises(ValueError, match=rf"^router\.weight is on {other}"):
        tm.route(arguments["x"], to(make_block("cpu").router, other))
    gate, up, down = make_weights("cpu")
    with pytest.raises(ValueError, match=f"^down is on {other}, but gate is on cpu"):
        tm.quantize_experts(gate, up, down.to(other), "int4")


@pytest.mark.parametrize(
    ("where", "error", "message"),
    [("mps", ValueError, "CPU and CUDA devices only"), ("cuda", RuntimeError, "without CUDA")],
)
def test_devices_without_kernels_are_refused(where, error, message, monkeypatch):
    monkeypatch.setattr(_native, "cuda_architectures", lambda: "")
    with FakeTensorMode():
        x = torch.empty(3, H, dtype=torch.bfloat16, device=f"{where}:0")
        router = tm.Router(weight=torch.empty(E, H, device=f"{where}:0"), top_k=2)
        with pytest.raises(error, match=f"^x is on {where}.*{message}"):
            tm.route(x, router)


def test_meta_tensors_give_shapes(arguments):
    y = tm.moe(**to(arguments, "meta"))
    assert (y.shape, y.dtype, y.device.type) == ((5, H), torch.bfloat16, "meta")
    weight = tm.quantize_weight(torch.empty(48, H, device="meta"), "nvfp4")
    assert tm.linear(y, weight).shape == (5, 48)


def test_default_device_and_autocast_change_nothing(device):
    x, block = make_inputs(device)[0], make_block(device)
    want = tm.moe_block(x, block)
    for context in torch.device("meta"), torch.autocast(device, torch.float16):
        with context:
            got = tm.moe_block(x, block)
        assert_same(got, want)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("hidden_from_guards", [False, True])
def test_modes_see_every_call(arguments, base, mode, hidden_from_guards):
    seen = []

    class Recorder(base):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

        __torch_function__ = __torch_dispatch__

        @classmethod
        def ignore_compile_internals(cls):
            return hidden_from_guards

    with mode():
        want = tm.moe(**arguments)
        with Recorder():
            got = [tm.moe(**arguments) for _ in range(3)]
    assert seen.count(MOE) == 3
    assert_same(got, [want] * 3)


def test_fake_mode_runs_no_kernel(device):
    arguments = moe_arguments(device)
    want = tm.moe(**arguments)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert [type(tm.moe(**arguments)) for _ in range(3)] == [FakeTensor] * 3
    assert_same(tm.moe(**arguments), want)


def test_debug_mode_sees_every_call(arguments):
    with DebugMode() as mode:
        for _ in range(3):
            tm.moe(**arguments)
    assert mode.debug_string().count(f"{MOE.name()}(") == 3


def test_the_profiler_sees_every_call(arguments):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            tm.moe(**arguments)
    assert [event.name for event in profile.events()].count("twinmoe::moe") == 3


@pytest.mark.filterwarnings("ignore:.*profiler_legacy")
def test_the_legacy_profiler_sees_every_call(arguments):
    with torch.autograd.profiler_legacy.profile() as profile:
        for _ in range(3):
            tm.moe(**arguments)
    assert [event.name for event in profile.function_events].count("twinmoe::moe") == 3


def test_a_call_without_dispatch_hides_no_later_one_from_a_subclass(arguments):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            with no_dispatch():
                return function(*args, **kwargs or {})

    x = torch.Tensor._make_subclass(Watched, arguments.pop("x"))
    with no_dispatch():
        tm.moe(x, **arguments)
    for _ in range(3):
        tm.moe(x, **arguments)
    assert seen.count(MOE) == 3


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("missing_bytes", [1, None], ids=["shrunk", "freed"])
@pytest.mark.parametrize("disguise", [torch.clone, lambda t: torch.cat([t] * 5)[-len(t) :], sliced])
def test_a_resized_storage_is_named(device, disguise, missing_bytes, warm):
    arguments = moe_arguments(device)
    want = tm.moe(**arguments)
    for name in OPERANDS:
        changed = arguments | {name: tree_map(disguise, arguments[name])}
        for tensor in tree_leaves(changed[name]):
            if tensor is changed["experts"]._identity:
                continue  # which only expert parallelism reads
            tm.moe(**changed) if warm else _eager.CACHE.launches.clear()
            storage = tensor.untyped_storage()
            kept = storage.clone()
            used = len(storage) - tensor.element_size() * (disguise is sliced)
            storage.resize_(used - missing_bytes if missing_bytes else 0)
            try:
                with pytest.raises(ValueError, match=f"^{name} needs {used} bytes of storage"):
                    tm.moe(**changed)
            finally:  # or pytest would crash while printing the tensor
                storage.resize_(len(kept)).copy_(kept)
        assert_same(tm.moe(**changed), want)


def test_subclasses_see_every_call(arguments):
    class Tagged(torch.Tensor):
        pass

    x = arguments.pop("x")
    want = [tm.moe(x, **arguments), tm.moe(-x, **arguments)]
    for _ in range(2):
        assert type(tm.moe(x.as_subclass(Tagged), **arguments)) is Tagged
        pair = tm.moe(TwoTensor(x, -x), **arguments)
        assert_same([pair.a, pair.b], want)


@pytest.mark.filterwarnings("ignore:.*(batching rule|torch.jit)")
def test_tracers_and_transforms_see_the_op(arguments):
    x = arguments.pop("x")

    def layer(x):
        return tm.moe(x, **arguments)

    want = layer(-x)
    assert_same(torch.fx.experimental.proxy_tensor.make_fx(layer)(x)(-x), want)
    assert_same(torch.jit.trace(layer, x)(-x), want)
    assert_same(torch.func.functionalize(layer)(-x), want)
    assert_same(torch.vmap(layer)(torch.stack([x, -x]))[1], want)
    weight = make_dense("cpu")
    batched = torch.vmap(lambda x: tm.linear(x, weight))(torch.stack([x, -x]))
    assert_same(batched[1], tm.linear(-x, weight))


def test_leaves_are_tensors_and_static_fields_survive():
    block = make_block("cpu")
    bare = tm.Block(router=tm.Router(weight=block.router.weight, top_k=3), experts=block.experts)
    assert [len(tree_leaves(tree)) for tree in (block, bare)] == [12, 6]
    copy = tree_map(torch.clone, bare)
    assert (copy.shared, copy.router.selection_bias, copy.router.top_k) == (None, None, 3)
    assert (copy.experts.format, copy.experts.group_size) == ("int4", 32)
    weight = tree_map(torch.clone, make_dense("cpu"))
    assert [type(leaf) for leaf in tree_leaves(weight)] == [torch.Tensor] * 5
    assert (weight.format, weight.group_size, weight.in_features) == ("int4_asym", 64, H)


@pytest.mark.parametrize("make", [make_block, make_full_block])
def test_tree_maps_slice_permute_and_move_experts(device, make):
    experts = to(make("cpu").experts, device)
    dense = tm.dequantize(experts)
    for index in slice(3, 6), torch.tensor([3, 1, 7, 0, 2, 6, 5, 4], device=device):
        picked = tree_map(lambda tensor, index=index: tensor[index], experts)
        assert_same(tm.dequantize(picked), [weight[index] for weight in dense])
