"""`MoeBlock` with its channels, and perhaps its experts, spread over processes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

import twinmoe.torch as tm
from tests.support import oracle
from tests.support.harness import assert_close, assert_same_bits
from tests.support.processes import Ranks
from tests.support.small_checkpoints import BF16, Checkpoint
from tests.support.torch_ranks import start
from twinmoe.torch._load import from_numpy, to_numpy

X = np.random.default_rng(0).standard_normal((12, 128)).astype(BF16)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    with Ranks(4, start, request.param, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


def find_device():
    return "cuda" if dist.get_backend() == "nccl" else "cpu"


def _run(rank, world, folder, cuts):
    """Ranks that follow one another hold the channels of the same experts."""
    (row, cut), rows = divmod(rank, cuts), world // cuts
    tensor_group, _ = dist.new_subgroups(cuts)
    group, _ = dist.new_subgroups_by_enumeration([[*range(n, world, cuts)] for n in range(cuts)])
    block = tm.load_block(folder, 1, find_device(), (row, rows), tensor_shard=(cut, cuts))
    module = tm.MoeBlock(block, group=group if rows > 1 else None, tensor_group=tensor_group)
    x = from_numpy(X).chunk(rows)[row].to(find_device())
    invariant = module(x, batch_invariant=True)
    assert torch.equal(module(x[1:3], batch_invariant=True), invariant[1:3])
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, batch_invariant=True), invariant)
    assert module(x[:0], batch_invariant=True).shape == module(x[:0]).shape == (0, 128)
    mixed_up = x.clone()
    mixed_up[0], mixed_up[1, 0] = x[0 if cut else 2], -1e-9 if cut else 1e-9
    for y in module(mixed_up), compiled(mixed_up, batch_invariant=True):
        assert y[0].isnan().all()  # which the ranks have different tokens for
        assert y[1:].isfinite().all()
    return to_numpy(module(x)), to_numpy(invariant)


@pytest.mark.parametrize("cuts", [2, 4])
def test_shards_add_up_to_the_whole(ranks, tmp_path, cuts):
    checkpoint = Checkpoint("qwen2_moe", intermediate=128, biased=True)
    results = ranks.run(_run, checkpoint.save(tmp_path), cuts)
    for rank, own in enumerate(results):
        assert_same_bits(own, results[rank - rank % cuts])
    for ys in zip(*results[::cuts], strict=True):
        assert_close(np.concatenate(ys), checkpoint.output(X), narrowings=5)


def _differentiate(rank, world, folder):
    """The gradients of x, the router and the shared gate: of a shard, and of the whole."""
    found = []
    for shard, group in ((rank, world), dist.group.WORLD), (None, None):
        block = tm.load_block(folder, 1, find_device(), tensor_shard=shard)
        inputs = from_numpy(X).to(find_device()).half(), block.router.weight, block.shared_gate
        for tensor in inputs:
            tensor.requires_grad_()
        y = tm.MoeBlock(block, tensor_group=group)(inputs[0])
        found.append(list(map(to_numpy, torch.autograd.grad(y.float().square().sum(), inputs))))
    return found


def test_every_rank_gets_the_whole_gradient(ranks, tmp_path):
    folder = Checkpoint("qwen2_moe", intermediate=128).save(tmp_path)
    for own, whole in ranks.run(_differentiate, folder):
        assert max(map(oracle.relative_error, own, whole)) < 0.01


def _make(rank, world, folders, shards):
    block = tm.load_block(folders[rank % 2], 1, find_device(), tensor_shard=shards[rank])
    try:
        tm.MoeBlock(block, tensor_group=dist.group.WORLD)
    except ValueError as error:
        return str(error)


def test_the_wrong_shards_are_refused_on_every_rank(ranks, tmp_path):
    one, other = (
        Checkpoint("mixtral", dialect, intermediate=256).save(tmp_path / dialect)
        for dialect in ("ct-int4", "awq")
    )
    for folders, shards, message in (
        ([one, one], [None] * 4, "rank 0 of tensor_group holds 1/1 of the channels, not 1/4"),
        ([one, one], [(n, 8) for n in range(4)], "holds 1/8"),
        ([one, one], [(n // 2, 4) for n in range(4)], "the same channels"),
        ([one, other], [(n, 4) for n in range(4)], "other experts than rank 0"),
    ):
        assert all(message in error for error in ranks.run(_make, folders, shards))
