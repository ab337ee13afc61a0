"""`scan` over stacked layers on a GPU, where XLA hands an op its slices without copying them."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import twinmoe.jax as tm

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="known only from JAX 0.11.2 on"),
]


def make_block(seed):
    gate, up, down = jax.random.normal(jax.random.key(seed), (3, 8, 256, 256), jnp.bfloat16) / 16
    experts = tm.quantize_experts(gate, up, down, "int4", 128)
    return tm.Block(router=tm.Router(weight=gate[:, 0], top_k=2), experts=experts)


def test_no_weights_are_copied():
    with jax.default_device(jax.devices("cuda")[0]):
        blocks, x = list(map(make_block, range(3))), jnp.ones((4, 256), jnp.bfloat16)
        stack = jax.tree.map(lambda *arrays: jnp.stack(arrays), *blocks)
        scan = jax.jit(lambda x, s: jax.lax.scan(lambda x, b: (tm.moe_block(x, b), None), x, s)[0])
        compiled = scan.lower(x, stack).compile()
        got = compiled(x, stack)
        for block in blocks:
            x = tm.moe_block(x, block)
    np.testing.assert_array_equal(got, x)
    slicing = [each for each in compiled.as_text().split("\n\n") if " dynamic-slice(" in each]
    assert len(slicing) == 1
    assert re.search(r'ROOT .*custom_call_target="twinmoe_', slicing[0])
