"""Autograd through the ops. A derivative that they lack raises."""

import dataclasses
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

import twinmoe.torch as tm
from tests.support.gradients import pull_back, random_like, random_lora
from tests.support.harness import Torch
from tests.support.harness import tree_map as map_arrays
from tests.support.layers import random_layer
from tests.support.torch_cases import (
    INTER,
    E,
    H,
    K,
    assert_same,
    make_block,
    make_full_block,
    make_inputs,
    make_weights,
    moe_arguments,
)
from twinmoe._functional import layer as core


def refused(name=r"\w+"):
    # torch 2.14's compiler quotes the message, and escapes its apostrophe.
    return pytest.raises(RuntimeError, match=rf"twinmoe\\*'s {name} has no gradient")


@pytest.fixture(params=["eager", "compiled"])
def wrap(request):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend="aot_eager")


def trainable(tree):
    return tree_map(lambda tensor: tensor.detach().clone().requires_grad_(), tree)


def gradients(function, *trees):
    """The result, and the gradient of each tensor in `trees`."""
    trees = trainable(trees)
    y = function(*trees)
    dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y.detach(), torch.autograd.grad(y, tree_leaves(trees), dy)


def make_lora(device, experts=E):
    return map_arrays(
        Torch(device).put, random_lora(random_layer(experts, H, INTER), dtype="float32")
    )


def block_function(block):
    def run(x, weight, bias, gate, lora=None):
        router = dataclasses.replace(block.router, weight=weight, bias=bias)
        return tm.moe_block(
            x, dataclasses.replace(block, router=router, shared_gate=gate), lora=lora
        )

    return run, (block.router.weight, block.router.bias, block.shared_gate)


def test_the_layer_has_the_cores_gradients_and_the_bits_of_inference(device, wrap):
    layer, torch_backend = random_layer(E, H, INTER), Torch(device)
    inputs = layer.inputs(5, 2)
    x, experts, ids, weights = map_arrays(
        torch_backend.put, (inputs[0], layer.experts, *inputs[1:])
    )
    dy = random_like(inputs[0])
    want = pull_back(
        torch_backend, core.moe, dy, inputs[0], layer.experts, *inputs[1:], None, False
    )
    plain, moe = tm.moe(x, experts, ids, weights), wrap(tm.moe)
    for _ in range(2):
        x, weights = trainable((x, weights))
        with torch.no_grad():
            assert not moe(x, experts, ids, weights).requires_grad
        y = moe(x, experts, ids, weights)
        assert_same(y, plain)
        y.mul_(1).backward(torch_backend.put(dy))  # a caller may overwrite the result
        assert_same([x.grad, weights.grad], [torch_backend.put(want[n]) for n in ("x", "weights")])


@pytest.mark.parametrize("adapted", [False, True])
def test_a_block_is_the_same_compiled_and_checkpointed(device, adapted):
    run, parameters = block_function(make_full_block(device))
    arguments = make_inputs(device)[0], *parameters, *[make_lora(device)] * adapted
    want = gradients(run, *arguments)
    assert_same(want[0], run(*arguments))
    checkpointed = partial(checkpoint, run, use_reentrant=False)
    torch.compiler.reset()
    for function in (
        checkpointed,
        torch.compile(run, fullgraph=True),
        torch.compile(lambda *given: checkpointed(*given), fullgraph=True, backend="aot_eager"),
    ):
        assert_same(gradients(function, *arguments), want)


def test_one_graph_serves_every_token_count():
    run, parameters = block_function(make_full_block("cpu"))
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: run(x, *parameters), fullgraph=True, backend=counter)
    for tokens in 5, 17, 257:
        x = make_inputs("cpu", tokens)[0]
        assert_same(gradients(compiled, x), gradients(lambda x: run(x, *parameters), x))
    assert counter.frame_count == 2  # the first is for a fixed count


def test_the_stages_add_up_to_the_layer(device, wrap):
    arguments = moe_arguments(device, tokens=9)
    experts, ids = arguments["experts"], arguments["ids"]
    ids[0, 0] = -1

    def staged(x, weights):
        grouped, counts, rows = tm.group_tokens(x, ids, E)
        gate, up = tm.grouped_matmul(grouped, experts, counts, "gate_up").chunk(2, 1)
        outputs = tm.grouped_matmul(torch.nn.functional.silu(gate) * up, experts, counts, "down")
        return tm.combine_tokens(outputs, rows, weights)

    inputs = arguments["x"], arguments["weights"]
    want = gradients(lambda x, weights: tm.moe(x, experts, ids, weights), *inputs)
    for got, array in zip(gradients(wrap(staged), *inputs)[1], want[1], strict=True):
        assert (got - array).norm() < 0.012 * array.norm()


def test_only_x_the_preactivations_and_the_routing_are_saved(device):
    x, block = make_inputs(device, 64)[0].requires_grad_(), make_block(device)
    block, saved = dataclasses.replace(block, shared=None), {}

    def note(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        with torch.no_grad():
            tm.moe_block(x, block)
        assert not saved
        tm.moe_block(x, block)
    for weight in tree_leaves(block):
        saved.pop(weight.data_ptr(), None)
    assert sum(saved.values()) == 2 * 64 * (H + 2 * K * INTER) + 8 * 64 * K


def test_a_module_trains_its_own_adapters(device):
    module, x = tm.MoeBlock(make_block(device)), make_inputs(device, 32)[0]
    lora = make_lora(device)
    target = module(x, lora=lora).float()
    module.set_lora(dataclasses.replace(lora, down_b=torch.zeros_like(lora.down_b)))
    assert [name for name, _ in module.named_parameters()][:1] == ["adapters.down_a"]
    optimizer, losses = torch.optim.Adam(module.parameters(), 0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(loss := (module(x).float() - target).square().mean())
        loss.backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 4

    twin = tm.MoeBlock(make_block(device, seed=1))
    twin.set_lora(make_lora(device))
    twin.load_state_dict(module.state_dict())
    assert_same(twin(x), module(x))
    torch.compile(twin, fullgraph=True, backend="aot_eager")(x).sum().backward()
    assert_same(twin.lora.up_a.grad, *torch.autograd.grad(module(x).sum(), module.lora.up_a))
    assert twin.bfloat16().lora.up_a.dtype == torch.bfloat16
    twin.set_lora(None)
    assert_same(twin(x), tm.moe_block(x, module.block))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: {"up_b": None}, "lora.up_a and lora.up_b must be given together"),
        (lambda a: {"up_a": a.up_a[1:]}, r"lora.up_a must have shape \[8, rank, 128\]"),
        (lambda a: {"down_b": a.down_b.mT}, r"lora.down_b must have shape \[8, 128, 8\]"),
        (lambda a: {"down_a": a.down_a.half()}, "lora.down_a must have dtype float32"),
        (lambda a: {"scale": float("nan")}, "lora.scale must be finite"),
        (lambda a: {"gate_a": a.gate_a.numpy()}, "lora.gate_a must be of type Tensor"),
    ],
)
def test_a_wrong_adapter_is_named(change, message):
    lora = make_lora("cpu")
    with pytest.raises((TypeError, ValueError), match=message):
        tm.moe(**moe_arguments("cpu"), lora=dataclasses.replace(lora, **change(lora)))


def test_what_lora_cannot_go_with():
    arguments = moe_arguments("cpu") | {"lora": make_lora("cpu")}
    with pytest.raises(ValueError, match="out must be None with lora"):
        tm.moe(**arguments, out=torch.empty_like(arguments["x"]))
    arguments |= {"x": arguments["x"].to(torch.float8_e4m3fn), "x_scales": torch.ones(5, 1)}
    with pytest.raises(ValueError, match="lora on gate or up cannot go with x_scales"):
        tm.moe(**arguments)


def test_tokens_in_fp8_have_no_gradient():
    arguments = moe_arguments("cpu") | {"x_scales": torch.ones(5, 1)}
    arguments["x"] = arguments["x"].to(torch.float8_e4m3fn).requires_grad_()
    with refused("moe"):
        tm.moe(**arguments).sum().backward()


def test_packed_weights_are_frozen(device, wrap):
    arguments = moe_arguments(device)
    arguments["experts"]._down.scales.requires_grad_()
    y = wrap(tm.moe)(**arguments)
    with refused("moe"):
        y.sum().backward()


def test_linear_with_a_bias_that_is_a_parameter():
    x, dense = make_inputs("cpu")[0], make_weights("cpu")[0][0]
    bias = torch.nn.Parameter(dense[:, 0].clone())
    with refused("linear"):
        tm.linear(x, tm.quantize_weight(dense, "fp8", bias=bias)).sum().backward()


def test_quantizing_weights_that_require_grad(device):
    weights = [weight.requires_grad_() for weight in make_weights(device)]
    gate, _, _ = tm.dequantize(tm.quantize_experts(*weights, "int4"))
    with refused("dequantize"):
        gate.sum().backward()


@pytest.fixture
def layer():
    """The layer as a function of x alone, and an x that it has seen."""
    x, block = make_inputs("cpu")[0], make_block("cpu")
    tm.moe_block(x, block)
    return lambda x: tm.moe_block(x, block), x


def test_later_layers_still_train(layer):
    function, x = layer
    scale = torch.ones_like(x, requires_grad=True)
    (function(x.requires_grad_()) * scale).sum().backward(inputs=[scale])
    assert_same(scale.grad, function(x))


@pytest.mark.filterwarnings("ignore:.*(batching rule|torch.jit)")
def test_function_transforms(layer):
    function, x = layer

    def total(x):
        return function(x).sum()

    (want,) = torch.autograd.grad(total(leaf := trainable(x)), leaf)
    torch.compiler.reset()
    compiled = torch.compile(torch.func.grad(total), backend="aot_eager", fullgraph=True)
    for derivative in torch.func.grad(total), torch.func.jacrev(total), compiled:
        assert_same(derivative(x), want)


def test_a_second_derivative_raises(layer):
    function, x = layer
    (first,) = torch.autograd.grad(function(x.requires_grad_()).sum(), x, create_graph=True)
    with refused():
        first.sum().backward()


@pytest.mark.filterwarnings("ignore:.*(batching rule|torch.jit)")
@pytest.mark.parametrize("transform", ["jacfwd", "hessian"])
def test_forward_transforms_raise(layer, transform):
    function, x = layer
    with refused():
        getattr(torch.func, transform)(lambda x: (x + function(x)).sum())(x[:1])


def test_an_inner_transform_does_not_hide_the_op_from_an_outer_one(layer):
    function, x = layer

    def auxiliary(x):
        return torch.func.grad(lambda x: (x.sum(), function(x)), has_aux=True)(x)[1]

    assert_same(auxiliary(x), function(x))
    want = torch.func.grad(lambda x: function(x).sum())(x)
    assert (torch.func.grad(lambda x: auxiliary(x).sum())(x) - want).norm() < 0.01 * want.norm()
    with refused():
        torch.func.jvp(auxiliary, (x,), (x,))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises(layer, wrap, mode):
    function, x = layer
    want, function = function(x), wrap(function)
    with mode(), forward_ad.dual_level():
        assert_same(function(x), want)
        with refused():
            function(forward_ad.make_dual(x, x))


def test_a_compiled_forward_transform_raises(layer):
    function, x = layer
    torch.compiler.reset()
    with refused():
        torch.compile(
            lambda x: torch.func.jvp(function, (x,), (x,)), backend="aot_eager", fullgraph=True
        )(x)
