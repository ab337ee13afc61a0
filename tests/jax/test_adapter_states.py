"""The states of modules that hold adapters, in both frameworks."""

import jax
import numpy as np
import pytest
import torch

pytest.importorskip("flax")

import twinmoe.jax
import twinmoe.torch
from tests.support.harness import assert_same_bits
from tests.support.small_checkpoints import Checkpoint
from twinmoe.jax import nnx
from twinmoe.torch._load import from_numpy, to_numpy

X = np.random.default_rng(0).standard_normal((4, 128)).astype("f2")


@pytest.fixture
def make(tmp_path):
    """Gives a module whose router and adapters depend on a seed."""
    Checkpoint("mixtral").save(tmp_path)

    def make(in_jax, seed, rank=4, scale=2.0):
        tm, random = twinmoe.jax if in_jax else twinmoe.torch, np.random.default_rng(seed)
        put = (lambda a: jax.device_put(a, jax.devices("cpu")[0])) if in_jax else torch.from_numpy
        block = tm.load_block(tmp_path, 1, "cpu")
        shapes = (8, 128), (8, rank, 128), (8, block.experts.intermediate_size, rank)
        router, a, b = (put(random.standard_normal(shape, "f4") / 8) for shape in shapes)
        block = tm.Block(router=tm.Router(weight=router, top_k=2), experts=block.experts)
        module = (nnx if in_jax else tm).MoeBlock(block)
        module.set_lora(tm.Lora(up_a=a, up_b=b, scale=scale))
        return module

    return make


def run(module):
    in_torch = isinstance(module, torch.nn.Module)
    return to_numpy(module(from_numpy(X))) if in_torch else np.asarray(module(X))


def test_adapters_pass_between_the_frameworks(make):
    first, second, third = make(False, 0), make(True, 1), make(False, 2)
    second.load_state_dict({name: to_numpy(each) for name, each in first.state_dict().items()})
    third.load_state_dict({name: from_numpy(each) for name, each in second.state_dict().items()})
    assert_same_bits((run(second), run(third)), (run(first),) * 2)


@pytest.mark.parametrize("in_jax", [False, True])
def test_a_state_that_is_refused_changes_nothing(make, in_jax):
    module, good = make(in_jax, 0), make(in_jax, 1).state_dict()
    before = run(module)
    for state, message in (
        (make(in_jax, 1, scale=1.0).state_dict(), r"lora_scale is \[1.0\] in the state"),
        (make(in_jax, 1, rank=8).state_dict(), r"adapters\.up_. must"),
        ({n: a for n, a in good.items() if n != "adapters.up_b"}, r"adapters\.up_b"),
        ({n: a for n, a in good.items() if n != "experts.up.codes"}, r"experts\.up\.codes"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            module.load_state_dict(state)
        assert_same_bits(run(module), before)


def test_an_exported_state_knows_its_scale(make):
    saved, module = make(True, 0), make(True, 1)
    nnx.import_state(module, state := nnx.export_state(saved))
    assert_same_bits(run(module), run(saved))
    with pytest.raises(ValueError, match="lora_scale is"):
        nnx.import_state(make(True, 1, scale=1.0), state)
