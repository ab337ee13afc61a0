"""Who is timed, and what each needs. Nothing here imports a framework."""

import math
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from bench.suites.cases import FORMAT_BYTES, AnyCase, Case, Settings

# They use torch's stable ABI, so they load without the rest of vLLM and its slow import.
VLLM_LIBRARIES = ("_moe_C_stable_libtorch.abi3.so", "_C_stable_libtorch.abi3.so")
VLLM_OPS = "vllm 0.33"  # among a contender's needs, those libraries alone
NO_VLLM = f"not installed: needs {VLLM_OPS}"
# Those for which this benchmark can hand the peers their weights.
PEER_FORMATS = ("int4", "int4_asym", "nvfp4", "fp8_block")


@dataclass(frozen=True)
class Contender:
    """
    Attributes:
        builder: "module:function" in bench.contenders, from a case and the settings to a `Layer`.
        needs: the packages that it uses beside torch.
        formats: the formats that it runs.
        compiles: whether first use compiles once for each format, or for each case.
        linear_builder: like `builder`, for the dense layer.
        extras: whether it takes biases, a clamp and other activations than SiLU.
        activations: the type to which a peer quantizes them. twinmoe follows the settings.
        dtypes: of the activations that it is given.
        group_size: the only one that it takes, if it is limited to one.
        multiple: of which H and I must be.
        changes: to the run's settings, so that an option takes turns with the layer without it.
    """

    builder: str
    needs: tuple[str, ...]
    formats: Collection[str] = PEER_FORMATS
    compiles: Literal["format", "case"] | None = None
    linear_builder: str | None = None
    extras: bool = False
    activations: str | None = None
    dtypes: Collection[str] = ("bfloat16", "float16")
    group_size: int | None = None
    multiple: int = 1
    changes: Mapping[str, Any] = field(default_factory=dict)


def _twinmoe(builder: str, *needs: str) -> Contender:
    return Contender(builder, ("twinmoe", *needs), tuple(FORMAT_BYTES), extras=True)


def _with_fp8(humming: Contender) -> Contender:
    # It has no Hopper kernel for NVFP4 weights with FP8 activations.
    formats = [format for format in humming.formats if format != "nvfp4"]
    return replace(humming, builder=f"{humming.builder}_fp8", formats=formats, activations="fp8")


def _vllm_fp8(builder: str, format: str, **fields: Any) -> Contender:
    needs = "vllm", VLLM_OPS, "triton"
    return Contender(builder, needs, (format,), activations="fp8", group_size=128, **fields)


CONTENDERS = {
    "twinmoe": replace(_twinmoe("twinmoe_torch:build"), linear_builder="twinmoe_torch:linear"),
    "twinmoe-act-order": Contender(
        "twinmoe_torch:act_order", ("twinmoe",), formats=("int4", "int4_asym")
    ),
    "twinmoe-gate-apart": Contender(
        "twinmoe_torch:act_order_apart", ("twinmoe",), formats=("int4", "int4_asym")
    ),
    "twinmoe-queued": _twinmoe("twinmoe_torch:queued"),
    "twinmoe-jax": _twinmoe("twinmoe_jax:build", "jax"),
    # vLLM ships Marlin as PTX, which the driver compiles for Hopper.
    "marlin": Contender(
        "marlin:build", (VLLM_OPS,), compiles="format", linear_builder="marlin:linear"
    ),
    "humming": Contender("humming:indexed", ("humming", VLLM_OPS, "triton"), compiles="case"),
    "humming-grouped": Contender("humming:grouped", ("humming", VLLM_OPS), compiles="case"),
    "triton": Contender("triton_int4:build", ("triton",), formats=("int4",), compiles="case"),
    "matmul-ogs": Contender(
        "matmul_ogs:build",
        ("vllm", "triton"),
        ("mxfp4", "unquantized"),
        compiles="case",
        extras=True,
        dtypes=("bfloat16",),
    ),
    "deepgemm": _vllm_fp8("block_fp8:deepgemm", "fp8_block", dtypes=("bfloat16",), compiles="case"),
    "vllm-triton": _vllm_fp8("block_fp8:triton", "fp8_block", compiles="case"),
    "cutlass-w4a8": _vllm_fp8("cutlass_w4a8:build", "int4", dtypes=("bfloat16",), multiple=256),
}
CONTENDERS["humming-a8"] = _with_fp8(CONTENDERS["humming"])
CONTENDERS["humming-a8-grouped"] = _with_fp8(CONTENDERS["humming-grouped"])
_OPTIONS: dict[str, dict[str, object]] = {
    "twinmoe-zipf": {"routing": "zipf"},
    "twinmoe-same": {"routing": "same"},
    "twinmoe-invariant": {"batch_invariant": True},
    "twinmoe-float16": {"dtype": "float16"},
    "twinmoe-fp8": {"activations": "fp8"},
    "twinmoe-fp8-token": {"activations": "fp8_token"},
}
CONTENDERS |= {
    name: replace(_twinmoe("twinmoe_torch:build"), changes=changes)
    for name, changes in _OPTIONS.items()
}
# Block FP8 has "fp8" for its own recipe, and unquantized weights have no use for FP8 tensor cores.
CONTENDERS["twinmoe-fp8-token"] = replace(
    CONTENDERS["twinmoe-fp8-token"], formats=FORMAT_BYTES.keys() - {"fp8_block", "unquantized"}
)


def activations_of(name: str, settings: Settings) -> str | None:
    contender = CONTENDERS[name]
    return settings.activations if "twinmoe" in contender.needs else contender.activations


def default_names(activations: str | None) -> list[str]:
    """With quantized activations, twinmoe and the peers that quantize them alike."""
    kind = activations and activations.removesuffix("_token")
    alike = [n for n, c in CONTENDERS.items() if c.activations == kind and not c.changes]
    return ["twinmoe", *alike] if activations else alike


def expose_peers(peers: Path | None) -> None:
    """Makes a folder's packages importable, here and in the processes that this one starts."""
    if peers:
        folder = str(peers.resolve())
        sys.path.insert(0, folder)  # workers inherit it, but Humming's builders do not
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.getenv("PYTHONPATH")]))


def find_vllm(peers: Path | None) -> Path | None:
    """The folder with vLLM's kernel libraries: its own if it has them, as importing loads those."""
    spec = find_spec("vllm")
    folders = [*map(Path, (spec and spec.submodule_search_locations) or ())]
    folders += [peers] if peers else []
    return next((f for f in folders if all((f / name).is_file() for name in VLLM_LIBRARIES)), None)


def obstacle(name: str, case: AnyCase, peers: Path | None, dtype: str = "bfloat16") -> str | None:
    """Why a contender cannot run a case, as far as that is known without trying."""
    contender = CONTENDERS[name]
    for package in contender.needs:
        if package == VLLM_OPS:
            if not find_vllm(peers):
                return NO_VLLM
        elif not find_spec(package):
            return f"not installed: needs {package}"
    if case.format not in contender.formats:
        return f"lacks the format {case.format}"
    if dtype not in contender.dtypes:
        return f"lacks the dtype {dtype}"
    if contender.group_size not in (None, case.group_size):
        return f"lacks groups of {case.group_size}"
    if isinstance(case, Case):
        if math.gcd(case.hidden, case.intermediate) % contender.multiple:
            return f"needs sizes that are multiples of {contender.multiple}"
        if not case.plain and not contender.extras:
            return "is timed without biases, clamps and other activations"
    return None
