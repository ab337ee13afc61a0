"""Layers of real size, and offsets past 32 bits. Weights and batches are built on the device.

A batch repeats a small pool of tokens in random order, so the oracle can check every row of it.
"""

import numpy as np
import pytest
import torch

import twinmoe.torch as tm
from tests.support import oracle, quantizing_oracle
from tests.support.activation_cases import FP8_CORE_CASES, round_weights, thin_out
from tests.support.harness import Torch, assert_close, assert_same_bits, only, tree_map
from tests.support.layers import random_layer
from tests.support.storage import decode
from twinmoe import Block, Router
from twinmoe._weights import packing

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _release_memory():
    yield
    torch.cuda.empty_cache()


class Matrices:
    """Random int4 matrices in stored form. Indexing brings one expert's values to the host."""

    def __init__(self, backend, experts, rows, columns, group_size):
        self.backend, self.group_size = backend, group_size
        shape = experts, rows, columns // 2
        codes = torch.empty(shape, dtype=torch.uint8, device=backend.device).random_(0, 256)
        shape = experts, rows, -(-columns // (group_size or columns))
        size = 1 / (4.6 * columns**0.5)
        scales = codes.new_empty(shape, dtype=torch.bfloat16).uniform_(-1.7 * size, 1.7 * size)
        self.stored = packing.Stored(codes.view(torch.int32), scales)

    def __len__(self):
        return len(self.stored.codes)

    def __getitem__(self, expert):
        own = tree_map(lambda a: self.backend.get(a[int(expert)]), self.stored, torch.Tensor)
        return decode(own, "int4", self.group_size)


def check(device, sizes, group_size, dtype, top_k, token_counts, pool=64, used=None):
    """`sizes` is E, H and I. Tokens choose among the `used` experts, by default all."""
    count, hidden, intermediate = sizes
    backend, rng = Torch(device), np.random.default_rng(0)
    torch.manual_seed(0)
    shapes = (intermediate, hidden), (intermediate, hidden), (hidden, intermediate)
    matrices = [Matrices(backend, count, *shape, group_size) for shape in shapes]
    experts = packing.pack_experts(
        backend.call,
        *(matrix.stored for matrix in matrices),
        format="int4",
        group_size=group_size,
        hidden_size=hidden,
        intermediate_size=intermediate,
    )
    x = rng.standard_normal((pool, hidden), np.float32).astype(dtype)
    ids = np.array([rng.choice(used or count, top_k, replace=False) for _ in x], np.int32)
    weights = rng.uniform(0.1, 1, ids.shape).astype(np.float32)
    want = oracle.moe(x, *matrices, ids, weights)
    x, ids, weights, target = map(backend.put, (x, ids, weights, want.astype(np.float32)))

    for tokens in token_counts:
        rows = torch.randint(pool, (tokens,), device=device)
        for batch_invariant in (False, True):
            y = backend.module.moe(
                x[rows], experts, ids[rows], weights[rows], batch_invariant=batch_invariant
            )
            errors = [
                (part - target[index]).norm(dim=1) / target[index].norm(dim=1)
                for part, index in zip(y.split(2**15), rows.split(2**15), strict=True)
            ]
            # The host sees the last rows and the worst one, which is any NaN.
            worst = torch.cat(errors).nan_to_num(nan=torch.inf).argmax().item()
            sample = sorted({worst, *range(max(0, tokens - 32), tokens)})
            note = f"among rows {sample} at T={tokens}, {batch_invariant=}"
            assert_close(backend.get(y[sample]), want[backend.get(rows[sample])], note)


def test_more_slots_than_one_pass(device):
    """3 does not divide the 2^20 slots of a pass."""
    check(device, (5, 32, 32), 32, "float16", 3, [2**20 // 3 + 100])


@only("torch", "jax")
def test_block_of_more_slots_than_one_pass(backend):
    """The shared expert's output must move on with each pass as well."""
    layer, shared = random_layer(64, 32, 16), random_layer(1, 32, 16, seed=1)
    router = {"weight": layer.values[0][:, 0], "top_k": 60}
    block = Block(router=Router(**router), experts=layer.experts, shared=shared.experts)
    x = layer.inputs(64, 1)[0]
    want = layer.expected(x, *oracle.route(x, **router))
    want += oracle.expert(x, *(matrix[0] for matrix in shared.values))
    rows = np.random.default_rng(0).integers(len(x), size=2**20 // 60 + 100)
    assert_close(backend.moe_block(x[rows], block), want[rows])


@gpu
@pytest.mark.parametrize(
    ("sizes", "group_size", "dtype", "top_k"),
    [
        ((64, 2048, 768), 128, "bfloat16", 8),
        ((8, 7168, 2048), 32, "bfloat16", 2),
        ((16, 2880, 1408), None, "float16", 4),
    ],
    ids=str,
)
def test_real_sizes(sizes, group_size, dtype, top_k):
    check("cuda", sizes, group_size, dtype, top_k, [1, 8, 24, 50, 100, 700, 4096])


@gpu
@pytest.mark.parametrize(
    ("sizes", "top_k", "tokens"),
    [
        pytest.param((16, 7168, 64), 8, 37_450, id="routed outputs"),
        pytest.param((16, 64, 7168), 8, 37_450, id="activations"),
        pytest.param((4, 7168, 64), 1, 300_000, id="x and y"),
    ],
)
def test_more_than_2_to_the_31_elements(sizes, top_k, tokens):
    check("cuda", sizes, 32, "bfloat16", top_k, [tokens])


def repeated(layer, count):
    """The layer's one expert, so many times."""
    return tree_map(lambda a: Torch("cuda").put(a).repeat_interleave(count, 0), layer.experts)


@gpu
@pytest.mark.parametrize("count", [9, 10, 97, 98])
def test_batches_of_a_large_layer_on_each_side_of_its_passes(count):
    backend, layer = Torch("cuda"), random_layer(1, 1024, 512)
    x, ids, weights = layer.inputs(count, 1)
    batches = backend.put(np.pad(x, [(0, 120 - count), (0, 0)])).repeat(512, 1, 1)
    y = tm.moe_batched(batches, repeated(layer, 512), torch.full((512,), count, device="cuda"))
    want = layer.expected(x, ids, np.ones_like(weights))
    assert_close(backend.get(y[::73, :count].flatten(0, 1)), np.tile(want, (8, 1)))


@gpu
@pytest.mark.parametrize(("scheme", "activations"), FP8_CORE_CASES, ids=str)
@pytest.mark.parametrize("sizes", [(4096, 256), (2048, 768)], ids=str)
def test_fp8_tensor_cores_at_real_sizes(scheme, activations, sizes):
    backend, layer = Torch("cuda"), random_layer(1, *sizes, scheme)
    x, ids, weights = layer.inputs(64, 1)
    x = thin_out(x, 128 if activations == "fp8" else None)
    want, certain = quantizing_oracle.moe(round_weights(layer), x, ids, weights, activations)
    rows = np.random.default_rng(0).choice(np.flatnonzero(certain), 20_000)
    chosen = torch.randint(40, (len(rows), 1), device="cuda")
    y = tm.moe(
        backend.put(x[rows]), repeated(layer, 40), chosen, backend.put(weights[rows]), activations
    )
    assert_close(backend.get(y[::5].contiguous()), want[rows[::5]])


@gpu
def test_batches_of_more_than_2_to_the_31_elements():
    backend, layer = Torch("cuda"), random_layer(4, 7168, 64)
    rows = layer.inputs(40, 1)[0]
    x = torch.zeros(4, 110_000, 7168, dtype=torch.bfloat16, device="cuda")
    x[3, :40] = backend.put(rows)
    counts = torch.tensor([0, 1, 0, 40], device="cuda")
    for got, want in [
        (tm.nvfp4_quantize(x), quantizing_oracle.nvfp4(rows)),
        (tm.masked_quant(x, counts), quantizing_oracle.fp8(rows)),
    ]:
        assert_same_bits(tuple(backend.get(array[3, :40]) for array in got), want)
    y = tm.moe_batched(x, tree_map(backend.put, layer.experts), counts)
    assert_close(
        backend.get(y[3, :40]), layer.expected(rows, np.full((40, 1), 3), np.ones((40, 1)))
    )


@gpu
def test_weights_past_4_gib():
    """Gate and up take 8.5 GiB, more than 2^31 words, and down 4.25 GiB."""
    if torch.cuda.get_device_properties(0).total_memory < 36 * 2**30:
        pytest.skip("needs 36 GiB of GPU memory")
    # The experts that straddle 2, 4 and 8 GiB, and both ends.
    used = [0, 963, 1927, 3855, 4094, 4095]
    check("cuda", (4096, 2176, 1024), 128, "bfloat16", 2, [1, 200], pool=16, used=used)
