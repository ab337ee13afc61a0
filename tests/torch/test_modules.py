"""The torch module, its state, and requantizing in place."""

import copy
import hashlib
import io
import json
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch.utils._pytree import tree_leaves, tree_map

import twinmoe.torch as tm
from tests.support.interrupts import assert_all_or_nothing
from tests.support.small_checkpoints import PREFIX, Checkpoint
from tests.support.small_dialects import DIALECTS, Integers
from tests.support.torch_cases import (
    H,
    assert_same,
    capture,
    make_block,
    make_full_block,
    make_inputs,
    make_weights,
)
from twinmoe._weights.formats import LAYOUT_VERSION, QUANTIZED_FORMATS
from twinmoe.torch._load import to_numpy


def load_module(folder, dialect, device="cpu", **options):
    return tm.MoeBlock(
        tm.load_block(Checkpoint(dialect=dialect, **options).save(folder), 1, device)
    )


def blank(module):
    return tm.MoeBlock(tree_map(torch.zeros_like, module.block))


def addresses(module):
    return [tensor.data_ptr() for tensor in module.buffers()]


@pytest.fixture
def x(device):
    return make_inputs(device, 6)[0]


def test_takes_any_leading_axes(device, x):
    block = make_full_block(device)
    module, want = tm.MoeBlock(block), tm.moe_block(x, block, batch_invariant=True)
    assert addresses(module) == [tensor.data_ptr() for tensor in tree_leaves(block)]
    for index in ..., 0, slice(0), (0, 0), (slice(None), 1):
        got = module(x.view(2, 3, H)[index], batch_invariant=True)
        assert_same(got, want.view(2, 3, H)[index])


def test_compiles_and_exports(device, x):
    module = tm.MoeBlock(make_full_block(device))
    assert_same(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))
    assert_same(torch.export.export(module, (x,)).module()(x), module(x))


@pytest.mark.parametrize(
    "cast",
    [
        lambda model, device: model.to(device, torch.bfloat16),
        lambda model, device: model.half().double().to(device),
        lambda model, device: model.type(torch.float16).to(device),
        lambda model, device: model.to(device, memory_format=torch.channels_last),
    ],
)
def test_moves_but_is_never_cast(tmp_path, device, x, cast):
    module = load_module(tmp_path, "gptq-order")
    module(x.cpu())
    want = tree_map(lambda tensor: tensor.to(device, copy=True), module.block)
    cast(torch.nn.Sequential(module), device)
    assert_same(module.block, want)
    assert all(tensor.is_contiguous() for tensor in module.buffers())
    assert_same(module(x), tm.moe_block(x, want))


def test_follows_autocast_for_float32_alone(device, x):
    module = tm.MoeBlock(make_block(device))
    want = module(x.half()), module(x.bfloat16())
    with torch.autocast(device, torch.float16):
        assert_same((module(x.float()), module(x.bfloat16())), want)
    with pytest.raises(TypeError, match=r"^x must have dtype"):
        module(x.float())


def test_follows_swapped_buffers(device, x):
    first, second = (tm.MoeBlock(make_block(device, seed)) for seed in (0, 1))
    want = first(x)
    assert_same(torch.func.functional_call(first, dict(second.named_buffers()), x), second(x))
    assert_same(first(x), want)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_state_restores_every_bit(tmp_path, dialect):
    module = load_module(tmp_path, dialect, hidden=160, intermediate=96, biased=True)
    other = blank(module)
    other.block.experts._identity.copy_(module.block.experts._identity)  # a whole layer keeps it
    other.load_state_dict(load(save(module.state_dict())))
    assert_same(other.block, module.block)


def test_state_is_what_the_checkpoint_held(tmp_path):
    """So it cannot depend on the packed layout. This fixes version 1 for good."""
    checkpoint = Checkpoint("mixtral", "ct-int8-orders", biased=True)
    state = tm.MoeBlock(tm.load_block(checkpoint.save(tmp_path), 1)).state_dict()
    state = {name: to_numpy(tensor) for name, tensor in state.items()}
    assert json.loads(state.pop("description").tobytes()) == {
        "version": 1,
        "router.top_k": 3,
        "router.scoring": "softmax",
        "router.num_groups": 1,
        "router.top_groups": 1,
        "router.group_scoring": "top2",
        "router.renormalize": True,
        "router.scaling_factor": 1.0,
        "experts.format": "int8",
        "experts.group_size": 128,
        "experts.down_group_size": 128,
        "experts.hidden_size": 128,
        "experts.intermediate_size": 64,
        "experts.hidden_act": "silu",
        "experts.clamp": None,
        "experts.weight_inputs": False,
    }
    np.testing.assert_array_equal(state.pop("router.weight"), checkpoint.router["weight"])
    for part in "gate", "up", "down":
        for field, key in ("codes", "weight_packed"), ("scales", "weight_scale"), ("bias", "bias"):
            want = [checkpoint.tensors[f"{PREFIX}.experts.{e}.{part}_proj.{key}"] for e in range(8)]
            got = state.pop(f"experts.{part}.{field}")
            np.testing.assert_array_equal(got, np.reshape(want, (8, len(want[0]), -1)), strict=True)
    assert not state


def test_the_layout_has_its_version(tmp_path, monkeypatch):
    """If packing has changed, raise LAYOUT_VERSION and record the new digest."""
    # The arrays carry their order, so which one the loader picks within a group is no part of it.
    monkeypatch.setattr("twinmoe._checkpoints.experts.spread_over_banks", lambda order, _: order)
    digest = hashlib.sha256()
    for dialect in "plain", "gptq-order", "gptq-int8-orders", "ct-nvfp4", "ct-mxfp4", "fp8":
        module = load_module(tmp_path / dialect, dialect, hidden=256, biased=True)
        for tensor in tree_leaves((module.block.experts._gate_up, module.block.experts._down)):
            digest.update(to_numpy(tensor).tobytes())
    assert (LAYOUT_VERSION, digest.hexdigest()[:16]) == (2, "264b09adead01a4e")


def test_state_loads_in_place_within_a_model(device, x):
    source, model = (torch.nn.Sequential(tm.MoeBlock(make_block(device, s))) for s in (0, 1))
    file, before = io.BytesIO(), addresses(model)
    torch.save(source.state_dict(), file)
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location=device))
    assert addresses(model) == before
    assert_same(model(x), source(x))


def test_part_of_a_state_loads():
    source, module = (tm.MoeBlock(make_block("cpu", seed)) for seed in (0, 1))
    experts = copy.deepcopy(module).block.experts
    part = {"router.weight": source.block.router.weight, "other": torch.ones(1)}
    missing, unexpected = module.load_state_dict(part, strict=False)
    assert unexpected == ["other"]
    assert set(missing) == set(source.state_dict()) - set(part)
    assert_same(
        (module.block.router.weight, module.block.experts), (part["router.weight"], experts)
    )


def test_state_fills_a_module_on_the_meta_device():
    source = tm.MoeBlock(make_full_block("cpu"))
    state, module = source.state_dict(), copy.deepcopy(source).to("meta")
    specs = [
        {n: (t.shape, t.dtype) for n, t in each.items()} for each in (module.state_dict(), state)
    ]
    assert specs[0] == specs[1]
    with pytest.raises(RuntimeError, match="assign=True"):
        module.load_state_dict(state)
    module.load_state_dict(state, assign=True)
    assert_same(module.block, source.block)


def describe(state, **changes):
    text = json.dumps(json.loads(state["description"].numpy().tobytes()) | changes)
    return {"description": torch.tensor(list(text.encode()), dtype=torch.uint8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: describe(s, version=2), "version is 2 in the state, but 1 here"),
        (lambda s: describe(s, **{"experts.format": "fp8"}), "experts.format is 'fp8'"),
        (lambda s: describe(s, **{"router.top_k": 1}), "router.top_k is 1"),
        (
            lambda s: {"experts.up.scales": s["experts.up.scales"].bfloat16()},
            "up.scales must have dtype",
        ),
        (lambda s: {"experts.up.codes": s["experts.up.codes"][:4]}, "up.codes must have shape"),
        (
            lambda s: {"experts.gate.order": s["experts.gate.order"] // 2},
            "gate.order must hold each",
        ),
        (lambda s: {"router.weight": 1}, "router.weight must be of type Tensor"),
    ],
)
def test_a_wrong_state_changes_nothing(tmp_path, change, message):
    source = load_module(tmp_path, "gptq-int8-orders")
    state, module = source.state_dict(), blank(source)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        module.load_state_dict(state | change(state))
    assert not any(tensor.any() for tensor in module.buffers())


def with_orders(folder, shuffled):
    """A GPTQ module in which those of its first expert's gate, up and down have act-order."""
    dialect = Integers("gptq", 4, 32, shuffled=shuffled.__contains__)
    return load_module(folder, dialect)


@pytest.mark.parametrize("plain_dict", [False, True])  # as from a safetensors file
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ((0, 1, 2), (), "experts.gate.order gives act-order"),
        ((), (0, 1, 2), "experts.gate.order is missing"),
        ((0, 1, 2), (0, 1), "experts.down.order gives act-order"),
        ((0, 1), (0, 1, 2), "experts.down.order is missing"),
    ],
)
def test_a_state_that_differs_in_act_order_changes_nothing(
    tmp_path, theirs, ours, message, strict, plain_dict
):
    source, module = (with_orders(tmp_path, shuffled) for shuffled in (theirs, ours))
    torch.save(torch.nn.Sequential(source).state_dict(), tmp_path / "state.pt")
    state, before = torch.load(tmp_path / "state.pt"), copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=message):
        torch.nn.Sequential(module).load_state_dict(dict(state) if plain_dict else state, strict)
    assert_same(module.block, before.block)


@pytest.mark.parametrize("ours", [(), (0, 1, 2)])
def test_a_state_says_that_it_had_orders(tmp_path, ours):
    state = with_orders(tmp_path, (0, 1, 2)).state_dict()
    module = with_orders(tmp_path, ours)
    module.requantize(*make_weights("cpu"))
    before = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=r"gate\.order is missing, but the state was saved with"):
        module.load_state_dict({n: t for n, t in state.items() if "order" not in n}, strict=False)
    assert_same(module.block, before.block)


@pytest.mark.parametrize(
    ("name", "order"), [("up.scales", "gate"), ("gate.scales", "gate"), ("down.scales", "down")]
)
def test_scales_come_with_their_order(tmp_path, name, order):
    module, name = with_orders(tmp_path, (0, 1, 2)), f"experts.{name}"
    state, before, order = module.state_dict(), copy.deepcopy(module), f"experts.{order}.order"
    with pytest.raises(RuntimeError, match=f"{order} is missing"):
        module.load_state_dict({name: 2 * state[name]}, strict=False)
    assert_same(module.block, before.block)
    module.load_state_dict({name: 2 * state[name], order: state[order]}, strict=False)
    assert_same(module.state_dict(), type(state)(state | {name: 2 * state[name]}))


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("theirs", "ours", "message"), [(False, True, "Missing key"), (True, False, "Unexpected key")]
)
def test_a_state_that_strict_refuses_changes_nothing(tmp_path, theirs, ours, message, nested):
    source = load_module(tmp_path, "ct-int4", biased=theirs)
    module = blank(load_module(tmp_path, "ct-int4", biased=ours))
    wrap = torch.nn.Sequential if nested else lambda module: module
    with pytest.raises(RuntimeError, match=message):
        wrap(module).load_state_dict(wrap(source).state_dict())
    assert not any(tensor.any() for tensor in module.buffers())
    wrap(module).load_state_dict(wrap(source).state_dict(), strict=False)
    assert_same(tm.dequantize(module.block.experts), tm.dequantize(source.block.experts))


@pytest.mark.parametrize("action", ["load", "assign", "requantize"])
def test_ctrl_c_leaves_the_old_weights_or_the_new(device, action):
    old, state = tm.MoeBlock(make_block(device)), tm.MoeBlock(make_block(device, 1)).state_dict()
    state, weights = tree_map(lambda t: t.to(device), state), make_weights(device, seed=1)

    def change(module):
        if action == "requantize":
            module.requantize(*weights)
        else:
            module.load_state_dict(state, assign=action == "assign")

    def outcome(module):
        return b"".join(to_numpy(tensor).tobytes() for tensor in module.buffers())

    assert_all_or_nothing(lambda: copy.deepcopy(old), change, outcome)


def test_an_expanded_tensor_is_named_before_anything_is_written():
    block = make_block("cpu")
    expanded = tree_map(lambda tensor: tensor[:1].expand_as(tensor), block.experts._down)
    module = tm.MoeBlock(replace(block, experts=replace(block.experts, _down=expanded)))
    with pytest.raises(ValueError, match=r"down\.codes is an expanded view"):
        module.requantize(*make_weights("cpu", seed=1))
    assert_same(block, make_block("cpu"))


def test_an_act_order_state_loads_in_parts(tmp_path):
    source = with_orders(tmp_path, (0, 1, 2))
    module = copy.deepcopy(source)
    module.requantize(*make_weights("cpu"))
    state = source.state_dict()
    together = {name: state.pop(name) for name in list(state) if name.endswith(("scales", "order"))}
    for part in together, *({name: tensor} for name, tensor in state.items()):
        module.load_state_dict(part, strict=False)
    assert_same(module.block, source.block)


@pytest.mark.parametrize("into_orders", [False, True])
def test_plain_orders_may_be_left_out(tmp_path, into_orders):
    ordered, plain = with_orders(tmp_path, (0, 1, 2)), with_orders(tmp_path, ())
    ordered.requantize(*make_weights("cpu"))
    source, module = (plain, ordered) if into_orders else (ordered, plain)
    module.load_state_dict(source.state_dict(), strict=False)
    assert_same(tm.dequantize(module.block.experts), tm.dequantize(source.block.experts))


def test_weights_pickled_in_another_layout_are_refused(monkeypatch):
    weight = tm.quantize_weight(torch.eye(32), "int8")
    saved = pickle.dumps(weight)
    assert torch.equal(tm.dequantize(pickle.loads(saved)), tm.dequantize(weight))
    monkeypatch.setattr("twinmoe._weights.LAYOUT_VERSION", LAYOUT_VERSION + 1)
    with pytest.raises(ValueError, match="pickled by a release with another packed layout"):
        pickle.loads(saved)


def test_is_copied_but_not_pickled(device, x):
    module = tm.MoeBlock(make_block(device))
    want, twin = module(x), copy.deepcopy(module)
    module.requantize(*make_weights(device, seed=1))
    assert_same(twin(x), want)
    with pytest.raises(TypeError, match="save its state_dict"):
        torch.save(module, io.BytesIO())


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


def test_a_state_is_converted_on_the_host_where_the_device_has_no_room(device, monkeypatch):
    source, module = (tm.MoeBlock(make_block(device, seed)) for seed in (0, 1))

    def fail_once(name):
        def fail(*_):
            monkeypatch.undo()
            raise torch.OutOfMemoryError

        monkeypatch.setattr(f"twinmoe._weights.state.{name}", fail)

    fail_once("to_state")
    state = source.state_dict()
    fail_once("pack_like")
    module.load_state_dict(state)
    assert_same(tm.dequantize(module.block.experts), tm.dequantize(source.block.experts))
