"""A whole transformers model whose experts are spread over processes."""

import math

import numpy as np
import pytest

pytest.importorskip("transformers")

import twinmoe.torch as tm
from tests.support import model_ranks
from tests.support.every_model import round_projections, save_any_model
from tests.support.processes import Ranks
from tests.support.small_models import read_model, write_model
from tests.support.torch_ranks import start


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    with Ranks(3, start, request.param, tmp_path_factory.mktemp("ranks") / "store") as started:
        yield started


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(
    ("model_type", "key", "count"),
    [
        ("qwen2_moe", "num_experts", 7),
        ("deepseek_v4", "n_routed_experts", 4),  # of 3 ranks, the last has none
        ("dots1", "n_routed_experts", 5),  # which keeps its own router
    ],
)
def test_the_bits_are_those_of_one_process(ranks, tmp_path, size, model_type, key, count):
    folder = save_any_model(tmp_path / "model", model_type, **{key: count})
    round_projections(folder)
    held = ranks.run(model_ranks.same_bits, size, folder, {})
    assert held[:size] == [{math.ceil(count / size)}] * size


def test_stacks_are_quantized_while_loading(ranks, tmp_path):
    folder = save_any_model(tmp_path, "gpt_oss", num_local_experts=5)
    ranks.run(model_ranks.same_bits, 3, folder, {"quantize": "nvfp4"})


def test_a_rank_reads_only_its_share(ranks, tmp_path):
    config, tensors = read_model(save_any_model(tmp_path, "dots1", n_routed_experts=6))
    share, folders = 6 // ranks.world, []
    for rank in range(ranks.world):
        own = {name: array.copy() for name, array in tensors.items()}
        for name, array in own.items():
            if ".experts." in name and int(name.split(".")[5]) // share != rank:
                array[...] = np.nan  # which a read refuses
        folders.append(write_model(tmp_path / str(rank), config, own))
    assert ranks.run(model_ranks.without_others_weights, folders) == [{share}] * ranks.world
    with pytest.raises(ValueError, match="holds NaN"):
        tm.from_pretrained(folders[0])


@pytest.mark.parametrize(
    ("key", "value"),
    [("max_new_tokens", -1), ("assistant_early_exit", 1), ("assistant_model", "itself")],
)
def test_a_bad_argument_on_one_rank_stops_no_other(ranks, tmp_path, key, value):
    folder = save_any_model(tmp_path, "qwen3_moe")
    first, *others = ranks.run(model_ranks.one_rank_fails, folder, {key: value})
    assert key in first
    assert not any(others)


@pytest.mark.parametrize(
    ("model_type", "key", "recorded"),
    [("qwen2_moe", "num_experts", [0, 1, 2]), ("dots1", "n_routed_experts", [None] * 3)],
)
def test_each_rank_updates_and_records_its_own(ranks, tmp_path, model_type, key, recorded):
    config, tensors = read_model(folder := save_any_model(tmp_path / "a", model_type, **{key: 5}))
    trained = write_model(
        tmp_path / "b", config, {n: np.flip(a, 0).copy() for n, a in tensors.items()}
    )
    assert ranks.run(model_ranks.update_and_record, folder, trained) == recorded


def test_a_rank_trains_its_own_experts_part_of_an_adapter(ranks, tmp_path):
    pytest.importorskip("peft")
    folder = save_any_model(tmp_path, "qwen2_moe", num_experts=5)
    assert max(ranks.run(model_ranks.adapted, folder)) < 0.02


def test_another_ranks_state_is_found_out(ranks, tmp_path):
    folder = save_any_model(tmp_path, "dots1", n_routed_experts=5)
    assert all("rank " in error for error in ranks.run(model_ranks.with_first_ranks_state, folder))


def test_a_group_must_be_a_process_group(tmp_path):
    with pytest.raises(TypeError, match="group must be a ProcessGroup"):
        tm.from_pretrained(tmp_path, group=2)
