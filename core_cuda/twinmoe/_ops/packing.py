"""The ops that convert weights. `_weights.packing.Stored` describes their unpacked arrays."""

from typing import NamedTuple

from twinmoe._declare import declare
from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_choice, check_range
from twinmoe._weights import IDENTITY_WORDS
from twinmoe._weights.formats import (
    ATOM,
    FORMATS,
    QUANTIZED_FORMATS,
    check_packed,
    check_width,
    count_experts,
    count_groups,
    count_packed_groups,
    count_panels,
    find_format,
    is_stacked,
    packed_codes_shape,
)


def _count_panels(
    even: Spec, odd: Spec | None, rows: int, chosen: Spec | None, stacked: bool
) -> int:
    if odd is not None:
        check_array("odd", odd, even.shape, (even.dtype,))
    elif stacked:
        raise ValueError("odd must be given to be stacked")
    if chosen is not None:
        check_array("rows", chosen, (even.shape[0], 1, "N"), ("int32",))
        rows = chosen.shape[2]
    return count_panels(rows, 1 if odd is None else 2, stacked)


@declare(results=("packed",), mapped=("even", "odd", "rows", "order"), converts=True)
def pack_codes(
    even: Spec, odd: Spec | None, rows: Spec | None, order: Spec | None, format: str, layout: str
) -> tuple[Spec]:
    """Stored codes to packed form, as one matrix with `odd` if that is given.

    `rows` [E, 1, N] and `order` [E, 1 or 2, K] say which stored rows and columns to take, in which
    order. An index out of range gives zeros.
    """
    check_choice("format", format, FORMATS)
    kind = FORMATS[format]
    check_choice("layout", layout, ("rows", "gptq", "awq") if kind.per_element > 1 else ("rows",))
    check_array("even", even, ("E", "N", "K"), kind.code_dtypes)
    experts, major, minor = even.shape
    height, width = {
        "rows": (major, minor * kind.per_element),
        "gptq": (minor, major * kind.per_element),
        "awq": (minor * kind.per_element, major),
    }[layout]
    check_width("the width of even", width)
    if order is not None:
        check_array("order", order, (experts, 1 + is_stacked(order), "K"), ("int32",))
        width = order.shape[2]
    panels = _count_panels(even, odd, height, rows, is_stacked(order))
    return (Spec(packed_codes_shape(kind, experts, panels, width), even.dtype),)


@declare(results=("packed",), mapped=("even", "odd", "rows"), converts=True)
def pack_scales(
    even: Spec, odd: Spec | None, rows: Spec | None, groups: int, stacked: bool
) -> tuple[Spec]:
    """Any [E, N, G] values that go with the rows of `pack_codes`, padded to `groups`."""
    check_array("even", even, ("E", "N", "G"), (*FLOAT_DTYPES, "uint8"))
    check_range("the width of even", even.shape[2], 1, groups)
    panels = _count_panels(even, odd, even.shape[1], rows, stacked)
    return (Spec((even.shape[0], panels, groups, ATOM), even.dtype),)


class Grid(NamedTuple):
    """Those of `Packed` that say which values its codes stand for."""

    scales: Spec
    zeros: Spec | None
    global_scales: Spec | None


_GIVEN = tuple(f"given_{name}" for name in Grid._fields)


@declare(
    results=("codes", *Grid._fields),
    mapped=("even", "odd", *_GIVEN),
    labels={"even": "weight", "odd": "up"} | dict.fromkeys(_GIVEN, "scales"),
    converts=True,
)
def quantize(
    even: Spec,
    odd: Spec | None,
    given_grid: Grid | None,
    format: str,
    group_size: int | None,
    steps: float | None,
    only_exact: bool,
) -> tuple[Spec, ...]:
    """[E, N, K] weights to packed form, as one matrix with `odd` if that is given.

    A given grid replaces the recipe's, with `only_exact` only where it changes no weight. `steps`
    replaces what divides an integer format's range. What the format lacks comes back empty.
    """
    check_choice("format", format, QUANTIZED_FORMATS)
    kind = find_format(format, group_size)
    check_array("weight", even, ("E", "N", "K"), FLOAT_DTYPES)
    experts, rows, columns = even.shape
    check_width("the height of weight", rows)
    check_width("the width of weight", columns)
    panels = _count_panels(even, odd, rows, None, False)
    codes = Spec(packed_codes_shape(kind, experts, panels, columns), "int32")
    if given_grid is not None:
        shape = experts, 1 if odd is None else 2, rows, columns
        check_packed("the given", (codes, *given_grid, None, None), format, group_size, shape)
        scale_dtype = given_grid.scales.dtype
    elif only_exact:
        raise ValueError("only_exact needs given scales")
    elif format.startswith("int"):
        # Codes are rounded against the narrowed scale, so a wider one would only cost bandwidth.
        scale_dtype = "float16" if even.dtype == "float16" else "bfloat16"
    else:
        scale_dtype = kind.scale_dtypes[-1]
    groups = count_packed_groups(columns, group_size)
    return (
        codes,
        Spec((experts, panels, groups, ATOM), scale_dtype),
        Spec((experts, panels, groups if kind.has_zeros else 0, ATOM), "uint8"),
        Spec((experts, 1, 2 * kind.has_global_scales, ATOM), "float32"),
    )


_SAMPLED = "up_codes", "up_scales", "down_codes", "down_scales"


@declare(results=("identity",), mapped=_SAMPLED, converts=True)
def identify(
    up_codes: Spec, up_scales: Spec | None, down_codes: Spec, down_scales: Spec | None
) -> tuple[Spec]:
    """The identity of packed experts that no checkpoint holds, which is only a fingerprint."""
    experts = count_experts("experts", up_codes)
    for name, spec in zip(_SAMPLED, (up_codes, up_scales, down_codes, down_scales), strict=True):
        if spec is not None:
            check_array(name, spec, (experts, *spec.shape[1:]), ("int32", "uint8", *FLOAT_DTYPES))
    return (Spec((experts, IDENTITY_WORDS), "int32"),)


class PackedArrays(NamedTuple):
    """Those of `Packed`, then the stored row of each packed one, if they differ."""

    codes: Spec
    scales: Spec | None
    zeros: Spec | None
    global_scales: Spec | None
    bias: Spec | None
    order: Spec | None
    row_order: Spec | None


class MatrixOptions(NamedTuple):
    """Picks one of the `parts` matrices, each rows x columns, that are packed together."""

    format: str
    group_size: int | None
    rows: int
    columns: int
    part: int
    parts: int


_LABELS = dict.fromkeys(PackedArrays._fields, "experts")


def _check_matrix(arrays: PackedArrays, options: MatrixOptions) -> int:
    """Returns the number of experts."""
    format, group_size, rows, columns, part, parts = options
    check_range("parts", parts, 1, 2)
    check_range("part", part, 0, parts - 1)
    check_width("the width of the experts' matrix", columns)
    experts = count_experts("experts", arrays.codes)
    check_packed("experts'", arrays[:-1], format, group_size, (experts, parts, rows, columns))
    if arrays.row_order is not None:
        check_array("experts' order", arrays.row_order, (experts, 1, rows), ("int32",))
    return experts


@declare(results=("weight",), mapped=PackedArrays._fields, labels=_LABELS, converts=True)
def dequantize(arrays: PackedArrays, options: MatrixOptions) -> tuple[Spec]:
    """One matrix in float32, back in stored order."""
    return (Spec((_check_matrix(arrays, options), options.rows, options.columns), "float32"),)


@declare(
    results=tuple(f"stored_{name}" for name in PackedArrays._fields[:-2]),
    mapped=PackedArrays._fields,
    labels=_LABELS,
    converts=True,
)
def unpack(arrays: PackedArrays, options: MatrixOptions) -> tuple[Spec, ...]:
    """One matrix back in stored form, in the layout "rows". What it lacks comes back empty."""
    experts, rows, columns = _check_matrix(arrays, options), options.rows, options.columns
    words = columns // FORMATS[options.format].per_element
    groups = count_groups(columns, options.group_size)
    shapes = (rows, words), (rows, groups), (rows, groups), (1, 2), (rows, 1)
    return tuple(
        Spec((experts, 0, 0), "uint8") if spec is None else Spec((experts, *shape), spec.dtype)
        for spec, shape in zip(arrays[:-2], shapes, strict=True)
    )
