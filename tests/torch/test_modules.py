"""Calling, moving and copying the torch module."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import twinmoe.torch as tm
from tests.support.torch_cases import (
    H,
    assert_same,
    make_block,
    make_full_block,
    make_weights,
)
from tests.support.torch_modules import addresses, load_module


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


def test_is_copied_but_not_pickled(device, x):
    module = tm.MoeBlock(make_block(device))
    want, twin = module(x), copy.deepcopy(module)
    module.requantize(*make_weights(device, seed=1))
    assert_same(twin(x), want)
    with pytest.raises(TypeError, match="save its state_dict"):
        torch.save(module, io.BytesIO())
