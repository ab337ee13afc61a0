"""`shard`, `tensor_shard` and `quantize`, alone and together."""

import numpy as np
import pytest
import torch
from torch.utils import _pytree

from tests.support import harness, oracle
from tests.support.small_checkpoints import BF16, Checkpoint
from tests.support.small_dialects import DIALECTS
from twinmoe._checkpoints import chunks, safetensors
from twinmoe._weights.formats import QUANTIZED_FORMATS
from twinmoe.torch import dequantize, load_block, moe_block, quantize_experts

HIDDEN = 80
X = np.random.default_rng(0).normal(size=(9, HIDDEN)).astype(BF16)


def make(model_type, dialect, intermediate, **options):
    return Checkpoint(
        model_type, dialect, count=4, hidden=HIDDEN, intermediate=intermediate, **options
    )


def load_shards(folder, device, world, **options):
    blocks = [
        load_block(folder, 1, device, tensor_shard=(rank, world), **options)
        for rank in range(world)
    ]
    (first, structure), *others = map(_pytree.tree_flatten, blocks)
    for leaves, other in others:
        assert other == structure
        assert [(a.shape, a.dtype) for a in leaves] == [(a.shape, a.dtype) for a in first]
    return blocks


def channels(experts):
    """[E, I, 3 H]: the weights of each channel."""
    gate, up, down = dequantize(experts)
    return torch.cat([gate, up, down.mT], dim=2).cpu().numpy()


def assert_partition(blocks, whole):
    """Each channel is on exactly one rank, unchanged, and the rest are idle."""
    joined = np.concatenate([channels(block.experts) for block in blocks], axis=1)
    for got, want in zip(joined, channels(whole), strict=True):
        live = got[got[:, : 2 * HIDDEN].any(axis=1)]
        np.testing.assert_array_equal(live[np.lexsort(live.T)], want[np.lexsort(want.T)])


def assert_sums_to(blocks, device, want):
    x = harness.Torch(device).put(X)
    y = sum(moe_block(x, block).float().cpu() for block in blocks)
    assert oracle.relative_error(y, want) < 0.01


@pytest.mark.parametrize(
    ("dialect", "quantize"),
    [*((dialect, None) for dialect in DIALECTS), *(("plain", f) for f in QUANTIZED_FORMATS)],
)
def test_a_rank_holds_the_bits_of_its_part_of_the_whole(tmp_path, dialect, quantize):
    folder = make("mixtral", dialect, 96, biased=True).save(tmp_path)
    whole, structure = _pytree.tree_flatten(load_block(folder, 1, quantize=quantize).experts)
    get = harness.Torch("cpu").get
    for rank in range(2):
        experts = load_block(folder, 1, shard=(rank, 2), quantize=quantize).experts
        assert _pytree.tree_structure(experts) == structure
        for got, want in zip(_pytree.tree_leaves(experts), whole, strict=True):
            harness.assert_same_bits(get(got), get(want.chunk(2)[rank]))


@pytest.mark.parametrize(("intermediate", "world"), [(288, 3), (240, 3), (144, 2)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_shards_sum_to_the_whole(device, tmp_path, dialect, intermediate, world):
    checkpoint = make("qwen2_moe", dialect, intermediate, quantize_shared=True, biased=True)
    blocks = load_shards(checkpoint.save(tmp_path), device, world)
    assert_partition(blocks, load_block(tmp_path, 1, device).experts)
    assert_sums_to(blocks, device, checkpoint.output(X))


@pytest.mark.parametrize("dialect", ["plain", "ct-mxfp4"])
def test_stacked_experts_in_shards_of_360(device, tmp_path, dialect):
    checkpoint = Checkpoint("gpt_oss", dialect, count=4, hidden=96, intermediate=1440).stack()
    blocks = load_shards(checkpoint.save(tmp_path), device, 4)
    assert blocks[0].experts.intermediate_size == 384
    x = np.random.default_rng(0).normal(size=(9, 96)).astype(BF16)
    y = sum(moe_block(harness.Torch(device).put(x), block).float().cpu() for block in blocks)
    assert oracle.relative_error(y, checkpoint.output(x)) < 0.01


@pytest.mark.parametrize(
    ("dialect", "intermediate", "world", "width", "down_group_size"),
    [
        ("gptq", 256, 2, 128, 128),
        ("gptq", 384, 2, 192, 64),
        ("fp8", 384, 4, 96, 32),
        ("awq", 240, 3, 96, 32),
        ("ct-int4", 352, 2, 192, 32),
        ("ct-nvfp4", 160, 2, 80, 16),
        ("ct-int8-channel", 160, 2, 80, None),
        ("ct-int4", 80, 1, 80, 32),
        ("ct-int4", 64, 64, 32, 32),
    ],
)
def test_width_of_a_shard(tmp_path, dialect, intermediate, world, width, down_group_size):
    checkpoint = make("mixtral", dialect, intermediate)
    experts = load_block(checkpoint.save(tmp_path), 1, tensor_shard=(world - 1, world)).experts
    assert (experts.intermediate_size, experts._down.group_size) == (width, down_group_size)
    if width * world == intermediate:
        np.testing.assert_array_equal(dequantize(experts)[2], checkpoint.experts[2][..., -width:])


def test_a_shard_reads_only_its_rows(tmp_path, monkeypatch):
    read_bytes, counts = safetensors.Tensor.read_bytes, []

    def counting(tensor, offset, out):
        counts.extend([len(out)] * tensor.name.endswith("gate_proj.weight"))
        read_bytes(tensor, offset, out)

    monkeypatch.setattr(safetensors.Tensor, "read_bytes", counting)
    folder = make("mixtral", "plain", 512).save(tmp_path)
    load_block(folder, 1, shard=(1, 2), tensor_shard=(1, 4), quantize="int4", group_size=64)
    assert counts == [min(HIDDEN, 256) * 2] * 4 + [128 * HIDDEN * 2] * 2  # fingerprints first


@pytest.mark.parametrize(
    ("format", "group_size"),
    [*((format, None) for format in QUANTIZED_FORMATS), ("int4_asym", 128), ("fp8_block", 32)],
)
def test_quantize(device, tmp_path, monkeypatch, format, group_size):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300_000)
    checkpoint = make("qwen2_moe", "plain", 288, biased=True)
    options = {"quantize": format, "group_size": group_size}
    block = load_block(checkpoint.save(tmp_path), 1, device, **options)
    assert (block.experts.format, block.shared.format) == (format, "unquantized")
    originals = [torch.tensor(w, device=device).bfloat16() for w in checkpoint.experts]
    want = quantize_experts(*originals, format, group_size)
    np.testing.assert_array_equal(channels(block.experts), channels(want))

    checkpoint.experts = [w.cpu().numpy() for w in dequantize(want)]
    assert_sums_to([block], device, checkpoint.output(X))
    for world in 3, 4:
        blocks = load_shards(tmp_path, device, world, **options)
        assert_partition(blocks, want)
        assert_sums_to(blocks, device, checkpoint.output(X))


@pytest.mark.parametrize(
    ("dialect", "options"),
    [("gptq-order", {}), ("plain", {"quantize": "int4_asym", "group_size": 128})],
)
def test_frameworks_agree_on_a_shard_of_a_shard(device, tmp_path, dialect, options):
    folder = make("mixtral", dialect, 240, biased=True).save(tmp_path)
    options = options | {"tensor_shard": (1, 3)}
    in_torch, in_jax = harness.Torch(device), harness.Jax(device)
    experts = harness.tree_map(
        in_torch.get, load_block(folder, 1, device, **options).experts, torch.Tensor
    )
    want = harness.tree_map(lambda array: array[2:], experts)
    for backend in in_torch, in_jax:
        block = backend.module.load_block(folder, 1, device, (1, 2), **options)
        harness.assert_same_bits(
            harness.tree_map(backend.get, block.experts, backend.array_type), want
        )
