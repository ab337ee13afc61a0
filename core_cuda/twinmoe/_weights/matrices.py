"""`QuantizedMatrix`, and the checks that name what is wrong with one."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple

from twinmoe._specs import (
    E4M3,
    FLOAT_DTYPES,
    Spec,
    check_array,
    check_choice,
    check_range,
    check_type,
)
from twinmoe._weights import STATIC, Array, layouts
from twinmoe._weights.formats import (
    FORMATS,
    FP8_BLOCK_ROWS,
    MAX_EXPERTS,
    ceil_div,
    check_width,
    count_groups,
    find_format,
)
from twinmoe._weights.frontend import Describe

# For each layout of a matrix, that of its codes.
LAYOUTS = {"rows": "rows", "gptq": "gptq", "gptq_v2": "gptq", "awq": "awq"}
_ARRAYS = (
    *("codes", "scales", "zeros", "order", "bias"),
    *("global_scale", "global_divisor", "input_scale"),
)


@dataclass(frozen=True, eq=False)
class QuantizedMatrix(Generic[Array]):
    """One projection of E experts, from K inputs to N outputs, as checkpoints hold it.

    A weight is (the value of its code - zero point) * scale * global_scale / global_divisor. With
    p codes to an int32 word, low bits first, and G groups of inputs:

        layout             codes         scales      zeros
        "rows"             [E, N, K/p]   [E, N, G]   uint8 [E, N, G], or words [E, N/p, G]
        "gptq", "gptq_v2"  [E, K/p, N]   [E, G, N]   words [E, G, N/p], less one in "gptq"
        "awq"              [E, K, N/p]   [E, G, N]   words [E, G, N/p], both in AWQ's field order

    Attributes:
        codes: words, or the weights if they are unquantized. In "rows", also float8_e4m3fn
            [E, N, K] for FP8, and uint8 for the other formats.
        scales: floats, but float8_e4m3fn or its bytes for "nvfp4", and E8M0 bytes for "mxfp4".
            "fp8_block" may have one row for each 128, and "fp8_tensor" one for all.
        zeros: the code that means zero, for the asymmetric formats.
        order: int32 [E, K], the inputs sorted by group, for act-order. The gate's stands for up
            too, unless up has its own.
        bias: [E, N].
        global_scale, global_divisor: float32 [E]. "nvfp4" needs either or both.
        input_scale: float32 [E], calibrated for "nvfp4". It multiplies the inputs.
        format, group_size: if `format` is given, these two stand for those of `pack_experts`.
            Only down's may differ from them.
    """

    codes: Array = field(repr=False)
    scales: Array | None = field(default=None, repr=False)
    zeros: Array | None = field(default=None, repr=False, kw_only=True)
    order: Array | None = field(default=None, repr=False, kw_only=True)
    bias: Array | None = field(default=None, repr=False, kw_only=True)
    global_scale: Array | None = field(default=None, repr=False, kw_only=True)
    global_divisor: Array | None = field(default=None, repr=False, kw_only=True)
    input_scale: Array | None = field(default=None, repr=False, kw_only=True)
    layout: str = field(default="rows", metadata=STATIC, kw_only=True)
    format: str | None = field(default=None, metadata=STATIC, kw_only=True)
    group_size: int | None = field(default=None, metadata=STATIC, kw_only=True)


class Scheme(NamedTuple):
    format: str
    group_size: int | None


def choose_scheme(format: str, group_size: int | None) -> Scheme:
    check_choice("format", format, FORMATS)
    if group_size is None:
        group_size = FORMATS[format].group_sizes[0]
    find_format(format, group_size)
    return Scheme(format, group_size)


def scheme_of(name: str, matrix: QuantizedMatrix[Any], scheme: Scheme) -> Scheme:
    check_type(name, matrix, QuantizedMatrix)
    if matrix.format is None and matrix.group_size is not None:
        raise ValueError(f"{name}.group_size needs {name}.format")
    own = scheme if matrix.format is None else choose_scheme(matrix.format, matrix.group_size)
    if own != scheme and name != "down":
        raise ValueError(
            f"{name} is {own.format} with group_size {own.group_size}, but the arguments say "
            f"{scheme.format} with {scheme.group_size}"
        )
    return own


def byte_dtype(format: str) -> str:
    return E4M3 if format.startswith("fp8") else "uint8"


def _check_codes(name: str, codes: Spec, format: str, layout: str) -> tuple[int, int, int]:
    """Returns E, N and K."""
    kind = FORMATS[format]
    known = LAYOUTS if format.startswith("int") else ("rows",)
    check_choice(f"{name}.layout for {format}", layout, known)
    bytewise = (byte_dtype(format),) if kind.scale_dtypes and layout == "rows" else ()
    check_array(f"{name}.codes", codes, ("E", "N", "K"), (*kind.code_dtypes, *bytewise))
    fields = kind.per_element // 4 if codes.dtype in bytewise else kind.per_element
    experts, major, minor = codes.shape
    rows, columns = {
        "rows": (major, minor * fields),
        "gptq": (minor, major * fields),
        "awq": (minor * fields, major),
    }[LAYOUTS[layout]]
    if layout == "awq" and fields != len(layouts.AWQ_FIELDS):
        raise ValueError(f"{name}.layout 'awq' is for 4 bits, not {format}")
    check_range(f"the number of experts in {name}.codes", experts, 1, MAX_EXPERTS)
    check_width(f"the number of outputs in {name}.codes", rows)
    check_width(f"the number of inputs in {name}.codes", columns)
    return experts, rows, columns


def check_matrix(
    name: str, specs: dict[str, Spec], layout: str, scheme: Scheme
) -> tuple[int, int, int]:
    """`specs` has the given arrays by field. Returns E, N and K."""
    format, kind = scheme.format, FORMATS[scheme.format]
    experts, rows, columns = _check_codes(name, specs["codes"], format, layout)
    groups = count_groups(columns, scheme.group_size)

    def by_group(height: int) -> tuple[int, ...]:
        return (experts, height, groups) if layout == "rows" else (experts, groups, height)

    def check(key: str, allowed: bool, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> None:
        if key in specs and not allowed:
            raise ValueError(f"{name}.{key} must be None for {format}")
        if key in specs:
            check_array(f"{name}.{key}", specs[key], shape, dtypes)

    for keys, needed in (
        (["scales"], bool(kind.scale_dtypes)),
        (["zeros"], kind.has_zeros),
        (["global_scale", "global_divisor"], kind.has_global_scales),
    ):
        if needed and not any(key in specs for key in keys):
            raise ValueError(f"{name}.{' or '.join(keys)} must be given for {format}")

    blocks = {"fp8_block": ceil_div(rows, FP8_BLOCK_ROWS), "fp8_tensor": 1}.get(format, rows)
    coarse = "scales" in specs and specs["scales"].shape[1:2] == (blocks,)
    scale_dtypes = kind.scale_dtypes + (E4M3,) * (format == "nvfp4")
    check("scales", bool(scale_dtypes), by_group(blocks if coarse else rows), scale_dtypes)
    in_words = layout != "rows" or ("zeros" in specs and specs["zeros"].dtype == "int32")
    zeros_shape = by_group(rows // kind.per_element if in_words else rows)
    check("zeros", kind.has_zeros, zeros_shape, ("int32",) if in_words else ("uint8", "int32"))
    check("order", bool(scale_dtypes), (experts, columns), ("int32",))
    check("bias", True, (experts, rows), FLOAT_DTYPES)
    for key in "global_scale", "global_divisor", "input_scale":
        check(key, kind.has_global_scales, (experts,), ("float32",))
    return experts, rows, columns


def _check_pair(gate: dict[str, Spec], up: dict[str, Spec]) -> None:
    """Gate and up are packed as one matrix."""
    for key in "scales", "bias":
        if (key in gate) != (key in up):
            raise ValueError(f"gate.{key} and up.{key} must be given together")
        if key in gate:
            check_array(f"up.{key}", up[key], up[key].shape, (gate[key].dtype,))
    if "order" in up and "order" not in gate:
        raise ValueError("gate.order must be given if up.order is")


def check_matrices(
    describe: Describe[Any], matrices: dict[str, QuantizedMatrix[Any]], schemes: dict[str, Scheme]
) -> tuple[int, int]:
    """Of "gate" if there is one, "up" and "down". Returns I and H."""
    described = describe(
        {
            f"{name}.{key}": getattr(matrix, key)
            for name, matrix in matrices.items()
            for key in _ARRAYS
            if key == "codes" or getattr(matrix, key) is not None
        }
    )
    specs = {
        name: {key: described[f"{name}.{key}"] for key in _ARRAYS if f"{name}.{key}" in described}
        for name in matrices
    }
    experts, intermediate, hidden = check_matrix(
        "up", specs["up"], matrices["up"].layout, schemes["up"]
    )
    for name, matrix in matrices.items():
        shape = check_matrix(name, specs[name], matrix.layout, schemes[name])
        wanted = (
            (experts, hidden, intermediate) if name == "down" else (experts, intermediate, hidden)
        )
        if shape != wanted:
            raise ValueError(
                f"{name}.codes must hold {list(wanted)} weights to go with up's, not {list(shape)}"
            )
        if schemes[name].format == "unquantized" == schemes["up"].format:
            codes = specs[name]["codes"]
            check_array(f"{name}.codes", codes, codes.shape, (specs["up"]["codes"].dtype,))
    if "gate" in matrices:
        check_choice("gate.layout, like up's,", matrices["gate"].layout, (matrices["up"].layout,))
        _check_pair(specs["gate"], specs["up"])
    return intermediate, hidden
