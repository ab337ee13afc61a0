"""Every row of csrc/gemm/variants.h is reached by some layer, and computes it.

Each case is made from the variant's name. The plan for the same call and GPU shows that it ran.
"""

from pathlib import Path

import numpy as np
import pytest

from tests.support.activation_cases import check_on_fp8_cores, thin_out
from tests.support.fused_ranks import FusedRanks
from tests.support.harness import assert_close, describe_device, make_backend
from tests.support.layers import MXFP4, NVFP4, Scheme, random_dense, random_layer
from twinmoe._explain import Explainer, list_variants
from twinmoe._functional import layer as _layer

# A mean of rows for each expert at which a tile is chosen, by the tile's most tokens.
MEANS = {8: 2, 16: 8, 64: 40, 80: 50, 96: 66, 112: 90, 160: 140, 176: 150}
FP8_CORE_MEAN = 400


def choose_scheme(weights, traits, dtype):
    if weights.endswith("half"):
        other = {"bfloat16": "float16", "float16": "bfloat16"}[dtype]
        return Scheme("unquantized", None, dtype if weights == "same_half" else other)
    if weights in ("float32", "nvfp4", "mxfp4"):
        return {"nvfp4": NVFP4, "mxfp4": MXFP4}.get(weights, Scheme("unquantized", None, weights))
    if weights == "fp8":
        return Scheme("fp8_block", 128, "float32")
    if "folded" in traits:
        return Scheme(weights, 32, "bfloat16")
    return Scheme(weights, 32 if "short" in traits else 128, "float16")


def make_case(name, dtype, every_width):
    """A layer and its inputs. Slots with id -1 bring the mean up to the variant's."""
    _, weights, tile, *traits = name.split(".")
    tokens = int(tile.partition("x")[2])
    mean = FP8_CORE_MEAN if "fp8_cores" in traits else MEANS[tokens]
    load = [*(range(1, tokens, 8 + tokens // 256 * 8) if every_width else [3]), tokens + 1]
    load += [0] * (-(-sum(load) // mean) - len(load))
    layer = random_layer(len(load), 144, 80, choose_scheme(weights, traits, dtype))
    x, ids, routing_weights = layer.loaded_inputs([*load, mean * len(load) - sum(load)], dtype)
    return layer, (x, np.where(ids < len(load), ids, -1), routing_weights)


def check_dense(kind, explainer, name, dtype):
    """Only dense layers take this tile. The shapes reach several block heights, and stream-K."""
    _, weights, _, *traits = name.split(".")
    shapes = [(2064, 80, 512), (5008, 272, 250), (8208, 144, 230), (1040, 4112, 256)]
    for outputs, inputs, tokens in shapes if kind == "torch-cuda" else shapes[:1]:
        dense = random_dense(outputs, inputs, choose_scheme(weights, traits, dtype), bias="float32")
        x = dense.inputs(tokens, dtype)
        _layer.linear(explainer, x, dense.weight, False)
        dense.check(make_backend(kind), x)
    assert {launch.kernel for launch in explainer.launches if launch.block_rows} == {name}


def runs_on(name, gpu):
    """Hopper takes mma.sync for decode, and for weights that wgmma cannot take."""
    kernel, weights, tile, *_ = name.split(".")
    if kernel != "mma":
        return gpu.has_wgmma
    return not gpu.has_wgmma or tile.startswith("64x") or weights in ("other_half", "float32")


class ExplainedRank(FusedRanks):
    def call(self, rank, *arguments):
        self.explainer(*arguments)
        return super().call(rank, *arguments)


def list_cases():
    on_gpu = pytest.mark.gpu, pytest.mark.sanitizer
    for name, dtypes in list_variants().items():
        for dtype in dtypes:
            yield "emulated" if name.startswith("mma") else "emulated-hopper", name, dtype
            yield pytest.param("torch-cuda", name, dtype, marks=on_gpu)


@pytest.mark.parametrize(("kind", "name", "dtype"), list(list_cases()))
def test_variant(kind, name, dtype):
    explainer = Explainer(describe_device(kind))
    if not runs_on(name, explainer.gpu):
        pytest.skip("this GPU and build take the other kernel; see TWINMOE_ARCHS")
    if ".128x128" in name:
        return check_dense(kind, explainer, name, dtype)
    layer, (x, ids, weights) = make_case(name, dtype, every_width=kind == "torch-cuda")
    if name.startswith("fused"):
        ranks = ExplainedRank(kind, 1, layer.experts, 1, len(x))
        ranks.explainer = explainer
        assert_close(ranks.run((x, ids, weights), [len(x)]), layer.expected(x, ids, weights))
    elif name.endswith("fp8_cores"):
        _layer.moe(explainer, x, layer.experts, ids, weights, "fp8_token", False)
        x = thin_out(x, None)
        y = make_backend(kind).moe(x, layer.experts, ids, weights, activations="fp8_token")
        check_on_fp8_cores(y, layer, (x, ids, weights), "fp8_token")
    else:
        _layer.moe(explainer, x, layer.experts, ids, weights, None, False)
        layer.check(make_backend(kind), x, ids, weights)
    assert {launch.kernel for launch in explainer.launches if launch.block_rows} == {name}


def render_variants():
    """A row for each kind of weights, and a column for each kernel."""
    kernels, cells = ("mma", "wgmma", "fused"), {}
    for name, dtypes in list_variants().items():
        kernel, weights, rest = name.split(".", 2)
        only = "" if len(dtypes) == 2 else f" ({dtypes[0]})"
        cells.setdefault(weights, {each: [] for each in kernels})[kernel].append(rest + only)
    rows = [[weights, *map(", ".join, row.values())] for weights, row in cells.items()]
    return "\n".join(
        f"| {' | '.join(row)} |" for row in [["Weights", *kernels], ["---"] * 4, *rows]
    )


def test_the_manual_lists_the_variants():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert render_variants() in page, f"docs/architecture.md should have:\n{render_variants()}"
