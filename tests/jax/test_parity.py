"""PyTorch and JAX give the same bits, eager and compiled."""

import numpy as np
import pytest

from tests.support.harness import Jax, Torch, assert_same_bits
from tests.support.layers import Scheme, full_block, random_dense, random_layer
from twinmoe import Block, Router


def everything(module):
    def run(x, block):
        ids, weights = module.route(x, block.router)
        return (
            ids,
            weights,
            module.moe(x, block.experts, ids, weights),
            module.moe(x, block.experts, ids, weights, batch_invariant=True),
            module.moe_block(x, block),
        )

    return run


def test_layer(device):
    torch, jax = Torch(device), Jax(device)
    layer = random_layer(16, 528, 144)
    router = Router(
        weight=layer.values[0][:, 0],
        selection_bias=np.linspace(0, 0.1, 16, dtype=np.float32),
        top_k=4,
        scoring="sigmoid",
        num_groups=4,
        top_groups=2,
        scaling_factor=2.827,  # not exact in float32, and passed differently by each frontend
    )
    shared = random_layer(1, 528, 80, Scheme("unquantized", None)).experts
    block = Block(router=router, experts=layer.experts, shared=shared)
    in_torch, in_jax = everything(torch.module), everything(jax.module)
    others = [
        (torch, torch.torch.compile(in_torch, fullgraph=True, dynamic=False)),
        (jax, in_jax),
        (jax, jax.jax.jit(in_jax)),
    ]
    for tokens, dtype in (3, "bfloat16"), (150, "float16"):
        x = layer.inputs(tokens, 1, dtype)[0]
        want = torch.run(in_torch, x, block)
        assert np.isfinite(want[-1].astype(np.float32)).all()
        for backend, function in others:
            assert_same_bits(backend.run(function, x, block), want)


def test_every_option(device):
    torch, jax = Torch(device), Jax(device)
    block, dense = full_block(4, 208, 80), random_dense(80, 208, bias="float32", act_order=True)
    x = dense.inputs(70)
    assert_same_bits(
        jax.run(jax.jax.jit(jax.module.moe_block), x, block), torch.moe_block(x, block)
    )
    assert_same_bits(jax.linear(x, dense.weight), torch.linear(x, dense.weight))


@pytest.mark.parametrize(
    "scheme", [("int4", 64), ("int4", None), ("int8_asym", 32), ("nvfp4", None)], ids=str
)
def test_quantizing(device, scheme):
    torch, jax = Torch(device), Jax(device)
    weights = random_layer(2, 144, 80, Scheme("unquantized", None, "float32")).values
    want = torch.quantize_experts(*weights, *scheme)
    compiled = jax.jax.jit(jax.module.quantize_experts, static_argnums=(3, 4))
    assert_same_bits(jax.run(compiled, *weights, *scheme), want)
    assert_same_bits(jax.run(jax.jax.jit(jax.module.dequantize), want), torch.dequantize(want))


def test_the_frontends_have_the_same_functions():
    import inspect

    import twinmoe.jax
    import twinmoe.torch

    of_models = {"MoeBlock", "from_pretrained", "set_options", "update_weights"}
    of_models |= {"record_routing", "replay_routing"}
    assert set(twinmoe.torch.__all__) - of_models == set(twinmoe.jax.__all__)
    for name in twinmoe.jax.__all__:
        ours, theirs = (
            [
                (p.name, p.kind, str(p.default).removeprefix("torch."))
                for p in inspect.signature(getattr(module, name)).parameters.values()
                if p.name != "out"  # JAX's arrays cannot be written to
            ]
            for module in (twinmoe.torch, twinmoe.jax)
        )
        assert ours == theirs, name
