"""The weight formats, and the shapes they take when packed (csrc/formats/layout.h)."""

from dataclasses import dataclass

from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_choice, check_range

# Raised whenever packing changes, so that packed arrays which were saved anyway fail to restore.
LAYOUT_VERSION = 2
# Both frameworks know an op as "moe.layout2", since an exported program can hold packed arrays too.
OVERLOAD = f"layout{LAYOUT_VERSION}"

ATOM = 64  # packed matrices are made of layout atoms of this side
WIDTH_STEP = 16
GROUP_STEP = 32  # the smallest group of scales, but for NVFP4's
MAX_WIDTH = 2**16
MAX_EXPERTS = 4096
FP8_BLOCK_ROWS = 128  # the outputs that share a scale in "fp8_block"

_GROUPS = (None, *(32 << shift for shift in range(6)))


@dataclass(frozen=True)
class Format:
    """A weight is (value of its code - zero point) * scale * global scale.

    Attributes:
        per_element: the codes in one element of the codes array.
        group_sizes: how many inputs a scale may cover, None being a whole row. The first is the
            default.
        padding: an element of the codes that pad a matrix, as an int32.
    """

    per_element: int
    group_sizes: tuple[int | None, ...]
    code_dtypes: tuple[str, ...] = ("int32",)
    scale_dtypes: tuple[str, ...] = FLOAT_DTYPES
    has_zeros: bool = False
    has_global_scales: bool = False
    padding: int = 0


_EIGHTS, _HALVES = 0x88888888 - 2**32, 0x80808080 - 2**32
FORMATS = {
    # Integer fields are unsigned. Without zero points they hold value + 8 or value + 128.
    "int4": Format(8, _GROUPS, padding=_EIGHTS),
    "int4_asym": Format(8, _GROUPS, has_zeros=True, padding=_EIGHTS),
    "int8": Format(4, _GROUPS, padding=_HALVES),
    "int8_asym": Format(4, _GROUPS, has_zeros=True, padding=_HALVES),
    # E4M3 codes. A scale that spans rows is repeated for each, so these differ only in recipe.
    "fp8": Format(4, _GROUPS),
    "fp8_tensor": Format(4, (None,)),
    "fp8_block": Format(4, (128, 32, 64, 256)),
    # E2M1 codes. The scales are the bytes of E4M3 and of E8M0.
    "nvfp4": Format(8, (16,), scale_dtypes=("uint8",), has_global_scales=True),
    "mxfp4": Format(8, (32,), scale_dtypes=("uint8",)),
    "unquantized": Format(1, (None,), code_dtypes=FLOAT_DTYPES, scale_dtypes=()),
}
QUANTIZED_FORMATS = tuple(name for name, kind in FORMATS.items() if kind.scale_dtypes)

# Whether each activation has a gate projection. csrc/formats/activation.h defines them.
HIDDEN_ACTS = {
    "silu": True,
    "gelu": True,
    "gelu_tanh": True,
    "swiglu_oai": True,
    "situ": True,
    "relu2": False,
}


def find_format(name: str, group_size: int | None) -> Format:
    check_choice("format", name, FORMATS)
    check_choice(f"group_size for {name}", group_size, FORMATS[name].group_sizes)
    return FORMATS[name]


def name_formats(format: str, down_format: str) -> str:
    return format if down_format == format else f"{format}+{down_format}"


def check_width(name: str, width: int) -> None:
    check_range(name, width, WIDTH_STEP, MAX_WIDTH)
    if width % WIDTH_STEP:
        raise ValueError(f"{name} must be a multiple of {WIDTH_STEP}, not {width}")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def count_groups(columns: int, group_size: int | None) -> int:
    """The last group may be short."""
    return ceil_div(columns, group_size) if group_size else 1


def count_packed_groups(columns: int, group_size: int | None) -> int:
    return count_groups(ceil_div(columns, ATOM) * ATOM, group_size)


def count_panels(rows: int, parts: int, stacked: bool) -> int:
    """Of `parts` matrices of `rows` each, which are `stacked` or else alternate their rows."""
    return parts * ceil_div(rows, ATOM) if stacked else ceil_div(parts * rows, ATOM)


def packed_codes_shape(kind: Format, experts: int, panels: int, columns: int) -> tuple[int, ...]:
    return experts, panels, ceil_div(columns, ATOM), ATOM * ATOM // kind.per_element


def is_stacked(order: Spec | None) -> bool:
    """Gate and up alternate their rows, unless each takes its inputs in an order of its own."""
    return order is not None and order.shape[1:2] == (2,)


def check_packed(
    name: str,
    arrays: tuple[Spec | None, ...],
    format: str,
    group_size: int | None,
    shape: tuple[int, int, int, int],
) -> None:
    """Checks that `Packed.arrays` hold `shape`, which is [experts, parts, rows, columns]."""
    kind = find_format(format, group_size)
    codes, scales, zeros, global_scales, bias, order = arrays
    experts, parts, rows, columns = shape
    stacked = parts == 2 and is_stacked(order)
    panels = count_panels(rows, parts, stacked)
    by_group = experts, panels, count_packed_groups(columns, group_size), ATOM
    by_matrix = experts, count_panels(1, parts, stacked), 2, ATOM
    for label, spec, needed, sizes, dtypes in (
        (
            "codes",
            codes,
            True,
            packed_codes_shape(kind, experts, panels, columns),
            kind.code_dtypes,
        ),
        ("scales", scales, bool(kind.scale_dtypes), by_group, kind.scale_dtypes),
        ("zero points", zeros, kind.has_zeros, by_group, ("uint8",)),
        ("global scales", global_scales, kind.has_global_scales, by_matrix, ("float32",)),
        ("bias", bias, bias is not None, (experts, panels, 1, ATOM), FLOAT_DTYPES),
        ("order", order, order is not None, (experts, 1 + stacked, columns), ("int32",)),
    ):
        if (spec is not None) != needed:
            raise ValueError(f"{name} must have {'' if needed else 'no '}{label} in {format}")
        if spec is not None:
            check_array(f"{name} {label}", spec, sizes, dtypes)


def count_experts(name: str, codes: Spec) -> int:
    if len(codes.shape) != 4:
        raise ValueError(
            f"{name} must hold one layer, with the expert on axis 0; its codes have shape "
            f"{list(codes.shape)}"
        )
    check_range("the number of experts", codes.shape[0], 1, MAX_EXPERTS)
    return codes.shape[0]
