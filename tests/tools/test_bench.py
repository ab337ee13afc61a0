"""The benchmark's cases, workloads and contenders."""

import dataclasses
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

from bench.contenders import marlin, registry, twinmoe_torch
from bench.contenders.layer import Layer
from bench.harness import jobs, runner, timing
from bench.suites import linear_workload, workload
from bench.suites.cases import (
    CASES,
    FORMAT_BYTES,
    LAYER_CASES,
    LINEAR_CASES,
    OTHER_CASES,
    LinearCase,
    Settings,
)
from tests.support import oracle
from tests.support.bench_cases import ON_CPU, SMALL, SMALL_LINEAR

# The floors recorded with the peers' H100 times: at 1, 512, 2048 and 8192 tokens. The routing there
# touched k experts at 1 token and all of them from 512 up.
FLOORS = {
    "qwen3-30b-int4": [6.3, 101.8, 193.3, 773.1],
    "qwen3-30b-nvfp4": [6.9, 110.9, 193.3, 773.1],
    "qwen3-30b-fp8": [12.2, 196.2, 200.2, 773.1],
    "kimi-k2-int4": [63.9, 3073.3, 3087.5, 7215.5],
    "glm-5-nvfp4": [54.8, 1757.5, 1769.7, 6184.8],
    "deepseek-v3-tp8-awq": [7.4, 240.9, 255.1, 901.9],
    "mixtral-awq": [59.1, 451.0, 1803.9, 7215.5],
    "qwen1.5-moe-int4": [5.8, 87.7, 177.2, 708.7],
}


@pytest.mark.parametrize("name", CASES)
def test_floor_matches_the_recorded_one(name):
    case = CASES[name]
    floors = [case.floor_us(1, case.top_k)]
    floors += [case.floor_us(tokens, case.experts) for tokens in (512, 2048, 8192)]
    assert floors == pytest.approx(FLOORS[name], abs=0.051)


def test_floor_counts_the_experts_that_uniform_routing_touches():
    row = jobs.floor(CASES["qwen3-30b-int4"], Settings(tokens=(8, 32), device="cpu"))
    assert row.microseconds == pytest.approx([41.1, 88.2], rel=0.04)  # another random generator


@pytest.mark.parametrize(("tokens", "count"), [(1, 32), (8, 32), (9, 8), (512, 8), (513, 2)])
def test_batches_differ_from_each_other_but_not_between_calls(tokens, count):
    batches, again = (workload.make_batches(SMALL, tokens, ON_CPU) for _ in range(2))
    assert len(batches) == count
    torch.testing.assert_close(batches, again, rtol=0, atol=0)
    assert any(not torch.equal(batch.ids, batches[0].ids) for batch in batches)
    x, ids, weights = batches[0]
    assert (x.dtype, ids.dtype, weights.dtype) == (torch.bfloat16, torch.int32, torch.float32)
    assert (ids[:, 0] != ids[:, 1]).all()
    torch.testing.assert_close(weights.sum(1), torch.ones(tokens))


def test_skewed_routing():
    case = dataclasses.replace(SMALL, experts=4, top_k=1, hidden=16)
    zipf = workload.make_batches(case, 20_000, dataclasses.replace(ON_CPU, routing="zipf"))[0]
    shares = zipf.ids.flatten().bincount().sort(descending=True).values / 20_000
    assert shares.tolist() == pytest.approx([12 / 25, 6 / 25, 4 / 25, 3 / 25], abs=0.01)
    same = workload.make_batches(SMALL, 9, dataclasses.replace(ON_CPU, routing="same"))
    assert all((batch.ids == batch.ids[0]).all() for batch in same)
    assert any(not torch.equal(batch.ids, same[0].ids) for batch in same)


@pytest.mark.parametrize(
    "changes",
    [
        *({"format": format} for format in FORMAT_BYTES),
        {"biased": True, "hidden_act": "swiglu_oai", "clamp": 0.7},
    ],
    ids=str,
)
def test_dense_layer_agrees_with_the_oracle_and_keeps_magnitudes(changes):
    case = dataclasses.replace(SMALL, **changes)
    extras = workload.make_extras(case, ON_CPU)
    dense = workload.make_weights(case, "cpu").dense()._replace(extras=extras)
    biases = [
        b if b is None else workload.tile(b.float(), case.experts).numpy() for b in extras[:3]
    ]
    options = {"biases": biases, "hidden_act": case.hidden_act, "clamp": case.clamp}
    batch = workload.make_batches(case, 9, ON_CPU)[0]
    gate_up, down = (workload.tile(w, case.experts) for w in dense[:2])
    operands = batch.x.float(), *gate_up.chunk(2, dim=1), down, batch.ids, batch.weights
    y = torch.from_numpy(oracle.moe(*(t.numpy() for t in operands), **options))
    assert workload.relative_error(y, batch, dense) < 1e-5
    assert workload.relative_error(1.5 * y, batch, dense) == pytest.approx(0.5, abs=1e-4)
    assert 0.05 < y.std() < 20


def test_marlin_type_ids_are_those_of_vllm():
    assert marlin.TYPE_IDS == {
        "int4": 1125899907892224,
        "int4_asym": 1125899906843648,
        "nvfp4": 562949953487106,
        "fp8_block": 2814749767172868,
    }


def test_twinmoe_is_checked_and_timed_from_jax(device):
    row = jobs.measure("twinmoe-jax", SMALL, dataclasses.replace(ON_CPU, device=device))
    assert (row.failure, row.skipped) == (None, None)
    assert len(row.microseconds) == len(row.errors) == 2
    assert 0 < max(row.errors) < 0.01


def test_queued_clock_spans_the_second_program_of_each_pair():
    kernels = []
    for pair, length in enumerate([70, 40, 900, 50, 60]):
        start = 1000 * pair
        kernels += [(start, start + 5), (start + 3, start + 9)]
        kernels += [(start + 20, start + 20 + length), (start + 21, start + 30)]
    assert timing.queued_span(kernels[::-1]) == 60
    for seen in kernels[1:], []:
        with pytest.raises(RuntimeError, match=f"saw {len(seen)} kernels"):
            timing.queued_span(seen)


def test_jax_program_keeps_every_call_and_copies_no_output(device):
    import jax

    from bench.contenders import twinmoe_jax

    settings = dataclasses.replace(ON_CPU, device=device)
    layer = twinmoe_torch.build(SMALL, settings)
    experts = twinmoe_torch.make_experts(SMALL, settings)
    batches = workload.make_batches(SMALL, 9, settings)
    want = [layer.run(batch).cpu() for batch in batches]
    experts, inputs = twinmoe_jax.to_jax((experts, [tuple(batch) for batch in batches]))
    donated = [jax.numpy.copy(x) for x, _, _ in inputs]
    program = twinmoe_jax.in_sequence.lower(False, experts, inputs, donated).compile()
    assert program.as_text().count(" custom-call(") == len(batches)
    assert " copy(" not in program.as_text()
    outputs = jax.block_until_ready(program(experts, inputs, donated))
    torch.testing.assert_close([torch.from_dlpack(y).cpu() for y in outputs], want, rtol=0, atol=0)


def check_triton(device, dtype):
    from bench.contenders import triton_int4

    settings = Settings(dtype=dtype, device=device)
    for group_size, tokens in (32, 1), (32, 40), (128, 190), (128, 1100):  # each tiling
        case = dataclasses.replace(SMALL, group_size=group_size)
        matrices = []
        for matrix in workload.make_weights(case, device):
            by_row = 2.0 ** (torch.arange(matrix.codes.shape[1], device=device) % 3 - 1)
            matrices.append(dataclasses.replace(matrix, scales=matrix.scales * by_row[:, None]))
        layer = triton_int4.build(case, settings, workload.Weights(*matrices))
        batch = workload.make_batches(case, tokens, settings)[0]
        assert workload.relative_error(layer.run(batch), batch, layer.dense()) < 0.01


@pytest.mark.skipif(not find_spec("triton"), reason="needs triton")
def test_triton_baseline(device):
    if device == "cuda":
        check_triton(device, "bfloat16")
        return
    # The interpreter is chosen at import, and does no bfloat16 arithmetic.
    path = os.pathsep.join(sys.path)
    subprocess.run(
        [sys.executable, "-c", f"import {__name__} as t; t.check_triton('cpu', 'float16')"],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path},
        check=True,
    )


def shrunk(case):
    if isinstance(case, LinearCase):
        return dataclasses.replace(case, inputs=256, outputs=192)
    return dataclasses.replace(case, experts=11, hidden=256, intermediate=256)


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *(("twinmoe", label) for label in CASES | OTHER_CASES | LINEAR_CASES),
        ("twinmoe", "qwen3-30b-bf16"),
        *(("twinmoe-act-order", label) for label in CASES if CASES[label].format.startswith("int")),
        ("twinmoe-gate-apart", "qwen3-30b-int4"),
    ],
)
def test_twinmoe_runs_every_case(monkeypatch, device, name, label):
    case = shrunk((LAYER_CASES | LINEAR_CASES)[label])
    if device == "cpu":
        monkeypatch.setattr(jobs.timing, "graph_us", lambda run, batches: len(run(batches[-1])))
    assert registry.obstacle(name, case, None) is None
    row = jobs.measure(name, case, dataclasses.replace(ON_CPU, device=device))
    assert row.failure is None
    assert len(row.microseconds) == len(row.errors) == 2
    assert 0 < max(row.errors) < 0.01


@pytest.mark.gpu
def test_twinmoe_is_timed_on_the_clock_of_jax():
    row = jobs.measure("twinmoe-queued", SMALL, dataclasses.replace(ON_CPU, device="cuda"))
    assert row.failure is None
    assert len(row.microseconds) == len(row.errors) == 2


def test_act_order_experts_take_their_columns_in_different_orders():
    experts = twinmoe_torch.make_act_order_experts(SMALL, ON_CPU)
    for packed, width in (experts._gate_up, SMALL.hidden), (experts._down, SMALL.intermediate):
        assert packed.order.shape == (SMALL.experts, 1, width)
        assert (packed.order.sort().values == torch.arange(width)).all()
        assert len(packed.order.unique(dim=0)) == workload.DISTINCT


def test_linear_floor_and_copies():
    case = LINEAR_CASES["4096x4096-int4"]
    floors = jobs.floor(case, Settings(tokens=(1, 4096))).microseconds
    assert floors == pytest.approx([(2**23 + 2**18 + 2**14) / 3.1e6, 2**37 / 800e6])
    for case in LINEAR_CASES.values():
        assert case.copies * case.weight_bytes >= 500e6


def test_each_linear_call_has_its_own_weight(monkeypatch):
    layer = twinmoe_torch.linear(SMALL_LINEAR, ON_CPU)
    batches = linear_workload.make_batches(SMALL_LINEAR, 9, ON_CPU)
    error = linear_workload.relative_error(1.5 * layer.run(batches[0]), batches[0], layer.dense())
    assert error == pytest.approx(0.5, abs=0.01)
    monkeypatch.setattr(twinmoe_torch.tm, "linear", lambda x, weight, **_: weight._packed.codes)
    assert len({layer.run(batch).data_ptr() for batch in batches}) == SMALL_LINEAR.copies


@pytest.mark.parametrize(
    ("factor", "failure"), [(1.0, None), (1.03, "differs from"), (float("nan"), "not finite")]
)
def test_a_wrong_answer_is_a_failure(monkeypatch, factor, failure):
    right = jobs._build("twinmoe", SMALL, ON_CPU)
    layer = Layer(lambda batch: factor * right.run(batch), right.dense, clock=len)
    monkeypatch.setattr(jobs, "_build", lambda *_: layer)
    row = jobs.measure("twinmoe", SMALL, dataclasses.replace(ON_CPU, host_time=True))
    if failure:
        assert failure in row.failure
    else:
        assert row.failure is None
        assert row.host_microseconds > 0


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "find_spec", lambda package: package == "triton" or None)
    assert registry.obstacle("marlin", SMALL, tmp_path) == "not installed: needs vllm 0.33"
    for name in registry.VLLM_LIBRARIES:
        (tmp_path / name).touch()
    assert registry.obstacle("marlin", SMALL, tmp_path) is None
    assert registry.obstacle("humming", SMALL, tmp_path) == "not installed: needs humming"
    assert registry.obstacle("triton", CASES["glm-5-nvfp4"], None) == "lacks the format nvfp4"
    lacking = [registry.obstacle("marlin", case, tmp_path) for case in OTHER_CASES.values()]
    assert lacking == ["lacks the format mxfp4", None, "lacks the format int8", None]
    assert "biases" in registry.obstacle(
        "marlin", dataclasses.replace(SMALL, biased=True), tmp_path
    )

    compiled = runner.compile_jobs(list(registry.CONTENDERS), CASES, Settings(peers=tmp_path))
    assert sorted((name, case.format) for name, case in compiled) == [
        *(("marlin", format) for format in sorted(registry.PEER_FORMATS)),
        *[("triton", "int4")] * 3,
    ]


def test_peers_take_only_what_their_kernels_do(monkeypatch):
    monkeypatch.setattr(registry, "find_spec", lambda _: True)
    monkeypatch.setattr(registry, "find_vllm", lambda _: True)
    labels = "mixtral-int4", "kimi-k2-int4", "qwen1.5-moe-int4"
    assert [registry.obstacle("cutlass-w4a8", LAYER_CASES[label], None) for label in labels] == [
        None,
        "lacks groups of 32",
        "needs sizes that are multiples of 256",
    ]
    case = CASES["qwen3-30b-fp8"]
    assert registry.obstacle("deepgemm", case, None, "float16") == "lacks the dtype float16"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("deepgemm", "qwen3-30b-fp8"),
        ("vllm-triton", "qwen3-30b-fp8"),
        ("cutlass-w4a8", "mixtral-int4"),
        ("matmul-ogs", "gpt-oss-mxfp4"),
        ("matmul-ogs", "qwen3-30b-bf16"),
    ],
)
def test_peers_from_vllm_compute_the_layer(name, label):
    case = dataclasses.replace(LAYER_CASES[label], experts=16, hidden=1024, intermediate=512)
    if reason := registry.obstacle(name, case, None):
        pytest.skip(reason)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    row = jobs.measure(name, case, Settings(tokens=(1, 600), check=True))
    assert (row.failure, len(row.errors)) == (None, 2)
