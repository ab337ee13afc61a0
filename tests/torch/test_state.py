"""A torch module's `state_dict` and `load_state_dict`."""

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
    assert_same,
    make_block,
    make_full_block,
    make_weights,
)
from tests.support.torch_modules import addresses, blank, load_module
from twinmoe._weights.formats import LAYOUT_VERSION
from twinmoe.torch._load import to_numpy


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
