"""The launches that csrc/layer/plan*.cpp makes, for GPUs that need not be present."""

import itertools
from dataclasses import replace
from itertools import pairwise, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layers import KERNELS, SCHEMES, Scheme
from twinmoe import Block, Experts, Router, Weight
from twinmoe._explain import GPUS, Explainer, list_variants
from twinmoe._functional import layer as _layer
from twinmoe._specs import Spec
from twinmoe._weights import Packed
from twinmoe._weights.formats import FORMATS, count_packed_groups, count_panels, packed_codes_shape

INT4 = Scheme("int4", 128)
QWEN3, KIMI, MIXTRAL = (128, 8, 2048, 768), (384, 8, 7168, 2048), (8, 2, 4096, 14336)


def describe_matrix(experts, parts, rows, columns, scheme, orders=0):
    """The shapes of a packed projection, without its gigabytes."""
    kind, stacked = FORMATS[scheme.format], orders == 2
    panels = count_panels(rows, parts, stacked)
    by_group = experts, panels, count_packed_groups(columns, scheme.group_size), 64
    code_dtype = kind.code_dtypes[0] if kind.scale_dtypes else scheme.dtype
    by_matrix = experts, count_panels(1, parts, stacked), 2, 64
    return Packed(
        codes=Spec(packed_codes_shape(kind, experts, panels, columns), code_dtype),
        scales=Spec(by_group, scheme.dtype) if kind.scale_dtypes else None,
        zeros=Spec(by_group, "uint8") if scheme.format.endswith("asym") else None,
        global_scales=Spec(by_matrix, "float32") if scheme.format == "nvfp4" else None,
        bias=None,
        order=Spec((experts, orders, columns), "int32") if orders else None,
        group_size=scheme.group_size,
    )


def describe_experts(count, hidden, intermediate, scheme=INT4, orders=0, down=None):
    return Experts(
        _gate_up=describe_matrix(count, 2, intermediate, hidden, scheme, orders),
        _down=describe_matrix(count, 1, hidden, intermediate, down or scheme),
        _identity=None,
        format=scheme.format,
        down_format=(down or scheme).format,
        hidden_size=hidden,
        intermediate_size=intermediate,
        hidden_act="silu",
        clamp=None,
        weight_inputs=False,
    )


def plan_moe(shape, tokens, scheme=INT4, gpu="h100", dtype="bfloat16", orders=0, **options):
    count, top_k, hidden, intermediate = shape
    experts, explainer = (
        describe_experts(count, hidden, intermediate, scheme, orders, options.pop("down", None)),
        Explainer(GPUS[gpu]),
    )
    routing = Spec((tokens, top_k), "int32"), Spec((tokens, top_k), "float32")
    options = {"activations": None, "batch_invariant": False} | options
    _layer.moe(explainer, Spec((tokens, hidden), dtype), experts, *routing, **options)
    return explainer.launches


def plan_linear(inputs, outputs, tokens, scheme=INT4):
    packed, explainer = describe_matrix(1, 1, outputs, inputs, scheme), Explainer(GPUS["h100"])
    weight = Weight(_packed=packed, format=scheme.format, out_features=outputs, in_features=inputs)
    _layer.linear(explainer, Spec((tokens, inputs), "bfloat16"), weight, False)
    return explainer.launches


def kernels(launches):
    return [launch.kernel for launch in launches]


def gemms(launches):
    return [launch for launch in launches if launch.block_rows]


def test_decode_sorts_inside_the_gemms_and_overlaps_them():
    launches = plan_moe(QWEN3, 2)
    assert kernels(launches) == ["mma.int4.64x8", "mma.int4.64x8", "combine"]
    assert [launch.waits_for for launch in launches] == ["all", "inputs", "inputs"]


def test_a_few_long_tiles_that_cannot_be_split_take_an_sm_each():
    up = plan_moe((256, 8, 7168, 256), 1, batch_invariant=True)[0]
    assert (up.grid[0], up.split_k) == (64, 1)
    assert 2 * (up.shared_bytes + 1024) > GPUS["h100"].shared_per_sm


def test_down_combines_a_lone_token_where_clusters_fit():
    _, down = plan_moe(QWEN3, 1)
    assert (down.combines, down.grid, down.cluster) == (True, [32, 8, 1], 8)
    assert plan_moe(KIMI, 1)[-1].cluster == 4
    for launches in plan_moe(MIXTRAL, 1), plan_moe(QWEN3, 1, gpu="a100"):
        assert kernels(launches)[-1] == "combine"
        assert not any(launch.combines for launch in launches)


@pytest.mark.parametrize(("rows", "tile"), [(8, "64x8"), (256, "128x128"), (8192, "256x160")])
def test_a_dense_layer_with_few_tiles_takes_narrow_ones(rows, tile):
    assert tile in plan_linear(4096, 6144, rows, Scheme("fp8_block", 128, "float32"))[-1].kernel


@pytest.mark.parametrize(("rows", "passes"), [(64, 0), (1024, 1), (8192, 4)])
def test_a_dense_layer_folds_its_scales_in_passes(rows, passes):
    names = kernels(plan_linear(4096, 6144, rows, Scheme("int4", 32, "bfloat16")))
    assert names.count("to_float16") == sum("folded" in name for name in names) == passes


@pytest.mark.parametrize(
    ("tokens", "tile"),
    [(512, "256x64.long"), (1024, "256x112.long"), (8192, "256x176.long")],
)
def test_the_tile_grows_with_an_experts_rows(tokens, tile):
    gemm = f"wgmma.int4.{tile}"
    assert kernels(plan_moe(QWEN3, tokens)) == ["group", gemm, gemm, "combine"]


def test_short_groups_fold_their_scales_in_large_batches():
    folded, scheme = "wgmma.int4.256x96.folded", Scheme("int4", 32, "bfloat16")
    launches = plan_moe(KIMI, 2048, scheme)
    assert kernels(launches) == ["group", "to_float16", folded, "to_float16", folded, "combine"]
    assert {(gemm.block_rows, gemm.stages) for gemm in gemms(launches)} == {(72, 3)}
    assert "to_float16" not in kernels(plan_moe(KIMI, 2048, scheme, dtype="float16"))
    for launches in plan_moe(KIMI, 8, scheme), plan_moe(KIMI, 2048, scheme, batch_invariant=True):
        assert not any("folded" in kernel for kernel in kernels(launches))


def test_zero_points_fold_where_a_pass_can_sum_the_inputs():
    scheme = Scheme("int4_asym", 32, "bfloat16")
    assert set(kernels(gemms(plan_moe(QWEN3, 4096, scheme)))) == {"wgmma.int4_asym.256x176.folded"}
    for tokens, folds in (768, False), (1024, True):
        assert ("to_float16" in kernels(plan_moe(QWEN3, tokens, scheme))) == folds
    unfolded = gemms(plan_moe(QWEN3, 4096, scheme, dtype="float16"))
    assert set(kernels(unfolded)) == {"wgmma.int4_asym.256x176.short"}


def test_fp8_activations_take_the_fp8_cores_with_many_rows():
    scheme = Scheme("fp8_block", 128, "float32")
    many, few = (plan_moe(QWEN3, tokens, scheme, activations="fp8") for tokens in (8192, 256))
    assert kernels(gemms(many)) == ["wgmma.fp8.256x128.fp8_cores"] * 2
    assert kernels(gemms(few)) == ["wgmma.fp8.256x112"] * 2
    # One pass quantizes x and sorts it. The first GEMM quantizes down's inputs.
    assert kernels(many).count("rows") == 1


@pytest.mark.parametrize(
    ("outputs", "split_k", "cluster"), [(512, 8, 4), (4096, 4, 2), (8192, 4, 1), (16384, 2, 1)]
)
def test_fewer_tiles_split_k_further(outputs, split_k, cluster):
    (gemm,) = plan_linear(7168, outputs, 1)
    assert (gemm.split_k, gemm.cluster) == (split_k, cluster)
    assert plan_linear(2048, outputs, 1)[0].split_k == 1


def test_gate_and_up_in_different_orders_run_side_by_side_in_decode():
    _, gate, up, down, _ = plan_moe(QWEN3, 4, orders=2)
    assert [gemm.waits_for for gemm in (gate, up, down)] == ["inputs", "outputs", "inputs"]
    assert kernels(plan_moe(QWEN3, 1, orders=1)) == kernels(plan_moe(QWEN3, 1))


def test_a_shared_expert_runs_beside_the_router_in_decode():
    router = Router(weight=Spec((128, 2048), "bfloat16"), top_k=8)
    experts, shared = (describe_experts(count, 2048, 768) for count in (128, 1))
    block = Block(router=router, experts=experts, shared=shared)
    for tokens, waits_for in (16, "nothing"), (17, "all"):
        explainer = Explainer(GPUS["h100"])
        _layer.moe_block(explainer, Spec((tokens, 2048), "bfloat16"), block, None, False)
        assert kernels(explainer.launches)[:2] == ["router_logits", "router_top_k"]
        assert explainer.launches[2].waits_for == waits_for


@pytest.mark.parametrize(("shared", "prefetches"), [(0, True), (256, True), (5632, False)])
def test_the_router_prefetches_experts_unless_a_shared_one_keeps_memory_busy(shared, prefetches):
    block = Block(
        router=Router(weight=Spec((128, 2048), "bfloat16"), top_k=8),
        experts=describe_experts(128, 2048, 768),
        shared=describe_experts(1, 2048, shared) if shared else None,
    )
    explainer = Explainer(GPUS["h100"])
    _layer.moe_block(explainer, Spec((4, 2048), "bfloat16"), block, None, False)
    assert (explainer.launches[1].grid[1] > 1) == prefetches


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_routers_plan_fits_its_gpu(gpu, dtype):
    for tokens, experts, hidden in product((1, 100, 600, 9000), (1, 256, 1024, 4096), (16, 7168)):
        groups = {"num_groups": experts, "top_groups": experts, "top_k": min(experts, 1024)}
        router, explainer = (
            Router(weight=Spec((experts, hidden), dtype), **groups),
            Explainer(GPUS[gpu]),
        )
        _layer.route(explainer, Spec((tokens, hidden), "bfloat16"), router)
        assert max(each.shared_bytes for each in explainer.launches) <= GPUS[gpu].shared_per_block


@pytest.mark.parametrize(("hint", "passes"), [(None, 4), (30, 1)])
def test_batches_without_a_hint_have_a_pass_for_each_tile(hint, passes):
    explainer, x = Explainer(GPUS["h100"]), Spec((32, 1024, 2048), "bfloat16")
    experts, counts = describe_experts(32, 2048, 768), Spec((32,), "int32")
    _layer.moe_batched(explainer, x, experts, counts, None, False, None, hint)
    assert len(set(kernels(gemms(explainer.launches)))) == passes


def test_up_and_down_may_take_different_variants_of_one_tile():
    experts = describe_experts(128, 2048, 768, Scheme("int4", 128, "float16"))
    short = describe_matrix(128, 1, 2048, 768, Scheme("int4", 32, "float16"))
    explainer, routing = (
        Explainer(GPUS["h100"]),
        (Spec((512, 8), "int32"), Spec((512, 8), "float32")),
    )
    x = Spec((512, 2048), "float16")
    _layer.moe(explainer, x, replace(experts, _down=short), *routing, None, False)
    assert kernels(gemms(explainer.launches)) == [
        "wgmma.int4.256x64.long",
        "wgmma.int4.256x64.short",
    ]


@pytest.mark.parametrize(
    ("gpu", "tokens", "up", "down"),
    [
        ("h100", 1, "mma.int4.64x8", "mma.int8.64x8"),
        ("h100", 512, "wgmma.int4.256x64.long", "wgmma.int8.256x112"),
        ("h100", 8192, "wgmma.int4.256x176.long", "wgmma.int8.256x160"),
        ("a100", 512, "mma.int4.256x80", "mma.int8.256x80"),
    ],
)
def test_a_down_in_another_format_takes_the_most_similar_tile(gpu, tokens, up, down):
    launches = plan_moe(QWEN3, tokens, gpu=gpu, down=Scheme("int8", 128))
    assert kernels(gemms(launches)) == [up, down]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_any_two_formats_have_kernels_on_hopper(dtype):
    """Its code has the mma.sync prefill kernels only for weights that wgmma cannot take."""
    for up, down, tokens in itertools.product(KERNELS, KERNELS, (300, 8192)):
        if up.format == down.format and up != down:
            continue  # unquantized experts have one dtype
        launches = gemms(plan_moe(QWEN3, tokens, up, dtype=dtype, down=down))
        portable = [s.format == "unquantized" and s.dtype != dtype for s in (up, down)]
        assert [name.startswith("mma") for name in kernels(launches)] == portable


@pytest.mark.parametrize("gpu", ["a100", "l40s", "b200", "rtx5090"])
def test_other_gpus_decode_as_hopper_does_and_prefill_without_wgmma(gpu):
    assert kernels(plan_moe(MIXTRAL, 1, gpu=gpu)) == kernels(plan_moe(MIXTRAL, 1))
    assert kernels(plan_moe(MIXTRAL, 512, gpu=gpu))[1:3] == ["mma.int4.256x80"] * 2


widths = st.integers(1, 1024).map(lambda sixteens: 16 * sixteens)


@settings(max_examples=600, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(st.integers(1, 1024), st.integers(1, 16), widths, widths),
    tokens=st.floats(0, 14).map(lambda power: round(2**power)),
    scheme=st.sampled_from(SCHEMES),
    down=st.none() | st.sampled_from(SCHEMES),
    gpu=st.sampled_from(list(GPUS)),
    dtype=st.sampled_from(["bfloat16", "float16"]),
    orders=st.integers(0, 2),
    activations=st.sampled_from([None, "fp8", "fp8_token", "nvfp4"]),
    batch_invariant=st.booleans(),
)
def test_every_plan_fits_its_gpu(gpu, **call):
    if call["down"] and call["down"].format == call["scheme"].format == "unquantized":
        call["down"] = None  # plain weights have one dtype
    launches, facts = plan_moe(gpu=gpu, **call), GPUS[gpu]
    assert launches[0].waits_for == "all", "an op's first kernel may rely on nothing"
    for launch in launches:
        assert min(launch.grid) >= 1
        assert max(launch.grid[1:]) < 2**16
        assert launch.threads in range(32, 1025, 32)
        assert launch.shared_bytes <= facts.shared_per_block
    for gemm in gemms(launches):
        assert call["dtype"] in list_variants()[gemm.kernel]
        assert gemm.stages >= 2
        assert facts.has_wgmma or gemm.kernel.startswith("mma")
        assert gemm.cluster == 1 or facts.major in (9, 10)
        assert not call["batch_invariant"] or (gemm.split_k, gemm.stream_k) == (1, False)
    for first, second in pairwise(gemms(launches)):
        assert first.block_rows == second.block_rows
