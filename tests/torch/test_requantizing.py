"""Overwriting a torch module's experts in place."""

import re
from dataclasses import replace

import pytest
import torch

import twinmoe.torch as tm
from tests.support.torch_cases import (
    H,
    assert_same,
    capture,
    make_block,
    make_inputs,
    make_weights,
)
from tests.support.torch_modules import addresses, load_module
from twinmoe._weights.formats import QUANTIZED_FORMATS


@pytest.mark.parametrize("format", QUANTIZED_FORMATS)
def test_requantizes_in_place(device, format):
    old, new = (make_weights(device, seed=seed) for seed in (0, 1))
    with torch.inference_mode():
        experts = tm.quantize_experts(*old, format)
    module = tm.MoeBlock(tm.Block(router=make_block(device).router, experts=experts))
    identity = experts._identity.clone()
    module.requantize(*(weight.requires_grad_() for weight in new))
    assert not any(tensor.requires_grad for tensor in module.buffers())
    want = tm.quantize_experts(*(weight.detach() for weight in new), format)
    assert_same(experts, replace(want, _identity=identity))


@pytest.mark.parametrize("dialect", ["gptq-order", "gptq-int8-orders", "ct-fp8-channel", "plain"])
def test_requantizes_what_a_tool_made(tmp_path, device, x, dialect):
    """With act-order, biases, and scales in a dtype that quantizing does not give."""
    module = load_module(tmp_path, dialect, device, biased=True)
    experts, before = module.block.experts, addresses(module)
    weights = [weight.bfloat16() for weight in make_weights(device)]
    names = "gate_bias", "up_bias", "down_bias"
    biases = {name: 4 * weight[..., 0] for name, weight in zip(names, weights, strict=True)}
    module.requantize(*weights, **biases)
    assert addresses(module) == before
    if dialect == "plain":
        assert_same(tm.dequantize(experts), tuple(weight.float() for weight in weights))
        return
    want = tm.quantize_experts(*weights, experts.format, experts.group_size, **biases)
    rtol = 2**-8 if "fp8" in dialect else 0  # its scales are rounded to bfloat16
    torch.testing.assert_close(tm.dequantize(experts), tm.dequantize(want), rtol=rtol, atol=0)
    got, want = (tm.moe(x, each, *make_inputs(device, 6)[1:]).float() for each in (experts, want))
    assert torch.dist(got, want) < 0.01 * want.norm()


def test_unquantized_experts_keep_their_dtype(tmp_path, device):
    module, weights = load_module(tmp_path, "plain", device), make_weights(device)
    module.requantize(*(weight.float() / 3 for weight in weights))
    want = tuple((weight.float() / 3).bfloat16().float() for weight in weights)
    assert_same(tm.dequantize(module.block.experts), want)


@pytest.mark.parametrize(
    ("weights", "biases", "message"),
    [
        (make_weights("cpu", experts=4), {}, "up must have shape [8, 64, 128]"),
        ([None, *make_weights("cpu")[1:]], {}, "gate must be given"),
        ([*make_weights("cpu")[:2], torch.ones(8, 128, 32)], {}, "down must have shape"),
        (make_weights("cpu"), {"down_bias": torch.ones(8, H)}, "down_bias must be None"),
        ([w.to("meta") for w in make_weights("cpu")], {}, "up is on meta"),
    ],
)
def test_wrong_weights_change_nothing(weights, biases, message):
    module = tm.MoeBlock(make_block("cpu", seed=1))
    with pytest.raises(ValueError, match=re.escape(message)):
        module.requantize(*weights, **biases)
    assert_same(module.block, make_block("cpu", seed=1))


def test_a_compiled_module_sees_new_weights(device, x):
    module = tm.MoeBlock(make_block(device))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    before = compiled(x)
    module.requantize(*make_weights(device, seed=1))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), module(x))
    assert not torch.equal(module(x), before)


@pytest.mark.gpu
def test_a_captured_graph_sees_new_weights():
    module, other = (tm.MoeBlock(make_block("cuda", seed)) for seed in (0, 2))
    x, graph = make_inputs("cuda", 6)[0], torch.cuda.CUDAGraph()
    before = module(x)
    with capture(graph):
        y = module(x)
    module.requantize(*make_weights("cuda", seed=1))
    graph.replay()
    assert_same(y, module(x))
    assert not torch.equal(y, before)
    module.load_state_dict(other.state_dict())
    graph.replay()
    assert_same(y, other(x))


@pytest.mark.parametrize(
    "dialect", ["gptq-order", "gptq-int8-orders", "ct-fp8-channel", "ct-int4", "plain"]
)
def test_requantizing_what_a_tool_made_changes_no_weight(tmp_path, device, dialect):
    module = load_module(tmp_path, dialect, device)
    weights = tm.dequantize(module.block.experts)
    module.requantize(*weights)
    assert all(map(torch.equal, tm.dequantize(module.block.experts), weights))


def test_takes_the_scales_of_training(device):
    weights = make_weights(device, seed=1)
    want = tm.quantize_experts(*weights, "int4", 32, scales=7)
    names = "experts.gate_proj", "experts.up_proj", "experts.down_proj"
    for change in (
        lambda module: module.requantize(*weights, scales=7),
        lambda module: module.requantize(*weights, scales=tm.unpack_experts(want)),
        lambda module: tm.update_weights(module, zip(names, weights, strict=True), scales=7),
    ):
        change(module := tm.MoeBlock(make_block(device)))
        assert_same(tm.dequantize(module.block.experts), tm.dequantize(want))
    with pytest.raises(TypeError, match="scales must be a number or None, not tuple"):
        tm.update_weights(module, {}, scales=tm.unpack_experts(want))
