"""The weight formats, and the shapes they take when stored and when packed.

Stored form is what a checkpoint reader or the quantizer produces, with K the input width:
codes [E, N, K / per_element], low field first, and scales [E, N, groups]. Packed form is what the
kernels read; csrc/formats/layout.h defines it.
"""

from dataclasses import dataclass

from twinmoe._specs import FLOAT_DTYPES, check_choice, check_range

BLOCK = 64  # packed matrices are made of BLOCK x BLOCK squares
WIDTH_STEP = 16
MAX_WIDTH = 2**16
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Format:
    """`group_sizes` lists the inputs that one scale may cover, None being a whole row."""

    code_dtypes: tuple[str, ...]
    per_element: int
    group_sizes: tuple[int | None, ...]
    quantized: bool = True


FORMATS = {
    # A field holds value + 8, as in compressed-tensors.
    "int4": Format(("int32",), per_element=8, group_sizes=(32, 64, 128, None)),
    "unquantized": Format(FLOAT_DTYPES, per_element=1, group_sizes=(None,), quantized=False),
}


def find_format(name: str, group_size: int | None = None) -> Format:
    check_choice("format", name, FORMATS)
    check_choice("group_size", group_size, FORMATS[name].group_sizes)
    return FORMATS[name]


def check_width(name: str, width: int) -> None:
    check_range(name, width, WIDTH_STEP, MAX_WIDTH)
    if width % WIDTH_STEP:
        raise ValueError(f"{name} must be a multiple of {WIDTH_STEP}, not {width}")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def count_groups(columns: int, group_size: int | None) -> int:
    """The last group may be short."""
    return ceil_div(columns, group_size) if group_size else 1


def packed_codes_shape(format: Format, experts: int, rows: int, columns: int) -> tuple[int, ...]:
    elements = BLOCK * BLOCK // format.per_element
    return experts, ceil_div(rows, BLOCK), ceil_div(columns, BLOCK), elements


def packed_scales_shape(
    experts: int, rows: int, columns: int, group_size: int | None
) -> tuple[int, ...]:
    groups = count_groups(ceil_div(columns, BLOCK) * BLOCK, group_size)
    return experts, ceil_div(rows, BLOCK), groups, BLOCK
