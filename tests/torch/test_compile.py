"""The ops under opcheck, torch.compile and torch.export."""

import dataclasses
import io

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import twinmoe.torch as tm
from bench.suites.kernels.lone_rank import LoneRank
from bench.suites.kernels.stream_ranks import local_buffer
from tests.support.harness import Torch
from tests.support.layers import random_layer
from tests.support.torch_cases import (
    INTER,
    E,
    H,
    assert_same,
    make_block,
    make_dense,
    make_experts,
    make_full_block,
    make_inputs,
    make_weights,
)
from twinmoe import _expert_parallel
from twinmoe._declare import OPS
from twinmoe._expert_parallel.buffer import state_shape
from twinmoe._weights import unpacking
from twinmoe._weights.formats import LAYOUT_VERSION
from twinmoe.torch import _gradients

TOKENS = 2, 17, 257


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.made = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.made.append((function, args))
        return function(*args, **kwargs or {})


def train(x, experts, ids, weights, counts):
    block, rows = make_full_block(x.device.type), torch.zeros_like(ids)
    lora = tm.Lora(up_a=x.new_ones(E, 8, H), up_b=x.new_ones(E, INTER, 8))
    outputs = (
        tm.moe_block(x, block, lora=lora),
        tm.moe_batched(x[None], experts, counts),
        tm.combine_tokens(tm.grouped_matmul(x, experts, counts, "gate_up"), rows, weights),
        tm.linear(x, make_dense(x.device.type)),
    )
    sum(y.sum() for y in outputs).backward()
    tm.moe_block(x.detach(), block, lora=lora)


def call_the_other_ops(device):
    """Every row counts, since opcheck compares whole results."""
    (x, ids, weights), experts = make_inputs(device, experts=1), make_experts(device, experts=1)
    counts = torch.tensor([len(x)], device=device)
    codes, scales = tm.nvfp4_quantize(x, weights[0, 0])
    tm.nvfp4_dequantize(codes, scales.view(torch.uint8), 2.0)  # opcheck cannot compare FP8 operands
    tm.masked_silu_mul(x[None], counts)
    tm.masked_act_quant(x[None], counts, 64)
    tm.masked_quant(x[None], counts, format="nvfp4")
    tm.moe_batched(x[None], experts, counts, "fp8")
    grouped, counts, rows = tm.group_tokens(x, ids, 1)
    tm.combine_tokens(tm.grouped_matmul(grouped, experts, counts, "gate_up"), rows, weights)
    train(x.clone().requires_grad_(), experts, ids, weights, counts)
    call = tm._binding.call
    alone, options = (
        LoneRank(0, 1, ()),
        _expert_parallel.Options("high_throughput", None, False, None),
    )
    alone.gather_sizes, alone.exchange = lambda counts: counts[None], lambda rows, *_: rows
    _expert_parallel.dispatch(call, alone, x, experts, ids, weights, None, options)
    buffer = local_buffer(state_shape(1, experts, 2, len(x)), x.get_device(), timeout=10)
    options = _expert_parallel.Options("fused", None, False, None, buffer)
    _expert_parallel.moe(call, alone, x, experts, ids, weights, None, options)
    call(OPS["leave_fused"], (x, None), (buffer._id, 0))


@pytest.mark.parametrize("name", OPS)
def test_opcheck(device, name):
    with Calls() as calls:
        x, dense = make_inputs(device)[0], make_weights(device, experts=1)[0][0]
        for block in make_block(device), make_full_block(device):
            tm.moe_block(x, block)
            tm.moe(x, block.experts, *tm.route(x, block.router))
            tm.dequantize(block.experts)
            unpacking.unpack(tm._binding.call, block.experts)
        for weight in make_dense(device), tm.quantize_weight(dense, "nvfp4"):
            tm.linear(x, weight)
        tm.quantize_weight(dense, "int8_asym")
        random_layer(2, 64, 32, act_order="apart").pack(Torch(device))
        call_the_other_ops(device)
    op = _gradients.find_overload(OPS[name])
    # One call for each format and choice of optional operands.
    samples = {
        tuple(arg if isinstance(arg, str) else arg is None for arg in args): args
        for function, args in calls.made
        if function is op
    }
    assert samples, f"no call above reaches {name}"
    for args in samples.values():
        args = [arg.detach() if isinstance(arg, torch.Tensor) else arg for arg in args]
        torch.library.opcheck(op, args)
        # The test left out compares gradients.
        torch.library.opcheck(
            op,
            [with_grad(arg) for arg in args],
            test_utils=("test_schema", "test_autograd_registration", "test_faketensor"),
        )


def with_grad(arg):
    floating = isinstance(arg, torch.Tensor) and arg.is_floating_point()
    return arg.clone().requires_grad_() if floating else arg


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("dynamic", [True, None])
def test_one_graph_serves_every_token_count(device, closed_over, dynamic):
    block = make_block(device)

    def layers(x, block):
        return tm.moe_block(x, block), tm.moe(x, block.experts, *tm.route(x, block.router))

    function, rest = ((lambda x: layers(x, block)), ()) if closed_over else (layers, (block,))
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic)
    for tokens in TOKENS:
        x = make_inputs(device, tokens)[0]
        if not dynamic:
            torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("default" if tokens == TOKENS[0] else "fail_on_recompile"):
            assert_same(compiled(x, *rest), layers(x, block))


def test_one_graph_serves_linear_and_every_option(device):
    gate, up, down = make_weights(device)
    biases = {"gate_bias": gate[..., 0], "up_bias": up[..., 0], "down_bias": down[..., 0]}
    experts = tm.quantize_experts(gate, up, down, "nvfp4", clamp=1.5, hidden_act="gelu", **biases)
    block = dataclasses.replace(make_block(device), experts=experts, shared_gate=gate[0, :1])
    weight = tm.quantize_weight(gate[0], "int8_asym", 32, bias=up[0, :, 0])

    def layers(x, block, weight):
        return tm.linear(tm.moe_block(x, block), weight)

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for tokens in TOKENS:
        x = make_inputs(device, tokens)[0]
        with torch.compiler.set_stance("default" if tokens == TOKENS[0] else "fail_on_recompile"):
            assert_same(compiled(x, block, weight), layers(x, block, weight))


def test_one_graph_serves_quantizing_batches_and_stages(device):
    experts = make_experts(device, experts=3)

    def layers(x, ids, weights, batches, counts):
        masked = tm.masked_act_quant(
            batches, counts, 64, column_major_scales=True, zero_padding=True
        )
        grouped, sizes, rows = tm.group_tokens(x, ids, 3)
        raised = tm.grouped_matmul(grouped, experts, sizes, "gate_up")
        return (
            tm.nvfp4_dequantize(*tm.nvfp4_quantize(x, 0.5)),
            masked[0].view(torch.uint8),
            masked[1],
            tm.moe(x, experts, ids, weights, "fp8"),
            tm.moe_batched(batches, experts, counts, "nvfp4")[:, :1],
            tm.moe_batched(batches, experts, counts, expected_count=2)[:, :1],
            tm.combine_tokens(raised, rows, weights),
        )

    compiled = torch.compile(layers, fullgraph=True, dynamic=True)
    for tokens in 6, 17, 257:
        x, ids, weights = make_inputs(device, tokens, experts=3)
        inputs = x, ids, weights, x.repeat(3, 1, 1), torch.tensor([1, 300, 2], device=device)
        with torch.compiler.set_stance("default" if tokens == 6 else "fail_on_recompile"):
            assert_same(compiled(*inputs), layers(*inputs))


@pytest.mark.parametrize("format", ["int4", "int8_asym", "fp8_block", "nvfp4"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_quantizing_compiles_into_one_graph(format, dynamic):
    """What a format lacks is an empty result of the op."""

    def convert(gate, up, down):
        experts = tm.quantize_experts(gate, up, down, format, down_bias=down[..., 0], clamp=7.0)
        weight = tm.quantize_weight(gate[0], format, bias=up[0, :, 0])
        return experts, weight, tm.dequantize(experts), tm.dequantize(weight)

    backend = "aot_eager" if dynamic else "inductor"
    compiled = torch.compile(convert, backend=backend, fullgraph=True, dynamic=dynamic)
    weights = make_weights("cpu")
    assert_same(compiled(*weights), convert(*weights))


def test_one_graph_serves_a_loaded_block(device, checkpoints):
    block = tm.load_block(checkpoints / "dsv3_ct_int4_g32", 1, device)
    compiled = torch.compile(tm.moe_block, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in TOKENS:
        x = make_inputs(device, tokens, hidden=block.experts.hidden_size)[0]
        with torch.compiler.set_stance("default" if tokens == TOKENS[0] else "fail_on_recompile"):
            assert_same(compiled(x, block), tm.moe_block(x, block))


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_compiled_function_follows_its_weights(device, dynamic):
    compiled = torch.compile(tm.moe_block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    x, block = make_inputs(device)[0], make_block(device)
    for other in (
        block,
        make_block(device, seed=1),
        dataclasses.replace(block, shared=None),
        dataclasses.replace(block, experts=make_experts(device, intermediate=96)),
        dataclasses.replace(block, router=dataclasses.replace(block.router, top_k=3)),
        dataclasses.replace(block, router=dataclasses.replace(block.router, scaling_factor=0.5)),
        dataclasses.replace(block, router=dataclasses.replace(block.router, scaling_factor=4.0)),
    ):
        assert_same(compiled(x, other), tm.moe_block(x, other))


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_compiled_function_follows_its_options(dynamic):
    compiled = torch.compile(tm.moe_block, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    x, block = make_inputs("cpu")[0], make_full_block("cpu")
    for change in {}, {"clamp": 0.5}, {"clamp": 0.25}, {"clamp": None}, {"hidden_act": "gelu"}:
        other = dataclasses.replace(block, experts=dataclasses.replace(block.experts, **change))
        assert_same(compiled(x, other), tm.moe_block(x, other))


def test_compiled_views_and_inference_mode(device):
    block = make_block(device)
    wide = make_inputs(device, hidden=256)[0]

    def layer(wide):
        return tm.moe_block(wide[:, 1:129], block)

    with torch.inference_mode():
        assert_same(torch.compile(layer, fullgraph=True)(wide), layer(wide))


def test_compiling_names_a_wrong_argument():
    compiled = torch.compile(tm.moe_block, backend="aot_eager", fullgraph=True)
    x, block = make_inputs("cpu")[0], make_block("cpu")
    with pytest.raises(RuntimeError, match="x must have dtype bfloat16 or float16"):
        compiled(x.float(), block)
    with pytest.raises(RuntimeError, match="batch_invariant must be of type bool"):
        compiled(x, block, batch_invariant=1)


class Layer(torch.nn.Module):
    def __init__(self, block=None):
        super().__init__()
        self.block = block

    def forward(self, x, block=None):
        return tm.moe_block(x, block or self.block)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("as_input", [False, True])
def test_export_with_a_dynamic_token_count(device, strict, as_input):
    block = dataclasses.replace(make_block(device), shared=None)
    layer, rest = (Layer(), (block,)) if as_input else (Layer(block), ())
    x = make_inputs(device)[0]
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("T")}
    program = torch.export.export(layer, (x, *rest), dynamic_shapes=shapes, strict=strict)
    program.example_inputs = None  # these would be pickled
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    rest = tree_map(lambda tensor: tensor.flip(0), rest)
    for module in program.run_decompositions().module(), torch.export.load(file).module():
        for tokens in 0, 1, *TOKENS:
            x = make_inputs(device, tokens)[0]
            assert_same(module(x, *rest), layer(x, *rest))


@pytest.mark.parametrize("name", [*OPS, "moe_out", "moe_batched_out"])
def test_a_program_for_another_layout_finds_no_op(name):
    """An exported program names the overload, which was "default" for layout 1."""
    assert getattr(torch.ops.twinmoe, name).overloads() == [f"layout{LAYOUT_VERSION}"]


class BlockThenLinear(torch.nn.Module):
    def forward(self, x, block, weight):
        return tm.linear(tm.moe_block(x, block), weight)


@pytest.mark.parametrize("strict", [False, True])
def test_export_of_linear_and_every_optional_array(strict):
    layer, x = BlockThenLinear(), make_inputs("cpu")[0]
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("T")}
    args = x, make_full_block("cpu"), make_dense("cpu")
    program = torch.export.export(layer, args, dynamic_shapes=shapes, strict=strict)
    program.example_inputs = None
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    module = torch.export.load(file).module()
    for tokens in 0, 1, *TOKENS:
        args = make_inputs("cpu", tokens)[0], make_full_block("cpu", 1), make_dense("cpu", 1)
        assert_same(module(*args), layer(*args))
