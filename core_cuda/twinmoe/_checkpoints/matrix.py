"""What a dialect returns for one matrix, and the pieces that dialects build it from."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.config import Config
from twinmoe._checkpoints.input_scales import InputScale
from twinmoe._checkpoints.sources import Computed, Source, View, read, take
from twinmoe._checkpoints.tensors import Tensors
from twinmoe._specs import Spec
from twinmoe._weights.formats import FORMATS, GROUP_STEP, MAX_WIDTH, ceil_div, check_width
from twinmoe._weights.layouts import split_zeros
from twinmoe._weights.packing import Stored

Shape = tuple[int, int]  # N outputs, K inputs
Block = tuple[int | None, int | None]  # the rows and the columns that share a scale, None being all


@dataclass(frozen=True, eq=False)
class Matrix:
    """One projection of one expert, or a dense layer.

    Attributes:
        stored: its arrays without their expert axis, and as yet without an order.
        order: the columns sorted by group, unless they are already.
        centred: every zero point is the middle field, so the symmetric format would do.
        input_scale: how the checkpoint stores the scales of NVFP4 inputs, if it has any.
    """

    format: str
    group_size: int | None
    shape: Shape
    stored: Stored[Source]
    layout: str = "rows"
    order: NDArray[np.int32] | None = None
    centred: bool = False
    input_scale: InputScale | None = None


def claim_codes(
    tensors: Tensors,
    name: str,
    shape: Shape | None,
    dtypes: Collection[str],
    bits: int | None = None,
    layout: str = "rows",
) -> tuple[View, Shape]:
    """Codes, and their [N, K], which they decide if `shape` is None. `bits` is for packed ones."""
    # An element of the tensor has `whole` bits, of which a code takes `part`.
    whole, part = (8 * np.dtype(next(iter(dtypes))).itemsize, bits) if bits else (1, 1)
    turn = 1 if layout == "rows" else -1

    def rescale(sizes: Sequence[int], times: int, over: int) -> Shape:
        rows, columns = sizes
        return (
            (rows * times // over, columns) if layout == "awq" else (rows, columns * times // over)
        )

    if shape is None:
        tensor = tensors.find(name)
        if len(tensor.spec.shape) != 2:
            raise ValueError(f"{tensor.label} has shape {list(tensor.spec.shape)}: not a matrix")
        shape = rescale(tensor.spec.shape[::turn], whole, part)
        check_width(f"{tensor.label}'s number of outputs", shape[0])
        check_width(f"{tensor.label}'s number of inputs", shape[1])
    codes = tensors.claim(name, rescale(shape, part, whole)[::turn], dtypes)
    if np.dtype(codes.spec.dtype).itemsize == 1:
        codes = codes.reshape((shape[0], codes.spec.shape[1] // 4), "int32")
    return codes, shape


def claim_grid(
    tensors: Tensors, name: str, shape: Shape, block: Block, dtypes: Collection[str]
) -> View:
    """A value for each block of the matrix. Tools differ on the axes of size one."""
    grid = ceil_div(shape[0], block[0] or shape[0]), ceil_div(shape[1], block[1] or shape[1])
    found = tensors.find(name).spec.shape
    short = found == grid[: len(found)] and math.prod(found) == math.prod(grid)
    alike = short or found == (grid[0], 1, grid[1], 1)
    return tensors.claim(name, found if alike else grid, dtypes).reshape(grid)


def spread_rows(
    grid: Source,
    shape: Shape,
    block: Block,
    convert: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray,
    dtype: str | None = None,
) -> Source:
    """Repeats what `convert` makes of each block's value for all of the block's rows."""
    spec = Spec((shape[0], grid.spec.shape[1]), dtype or grid.spec.dtype)

    def spread() -> NDArray[Any]:
        values = convert(read(grid)).astype(spec.dtype, copy=False)
        return values.take(np.arange(shape[0]) // (block[0] or shape[0]), 0)

    return Computed(grid.label, spec, spread)


def read_group_size(settings: Config, key: str = "group_size") -> int | None:
    """-1 stands for whole rows."""
    size = settings.integer(key, -1, MAX_WIDTH)
    if size != -1 and (size == 0 or size % GROUP_STEP):
        raise ValueError(
            f"{settings.label(key)} is not supported: it must be a multiple of {GROUP_STEP}, "
            f"not {size}"
        )
    return None if size == -1 else size


def largest_group(format: str, multiple: int) -> int:
    """The format's largest group size that divides `multiple`."""
    return max(size for size in FORMATS[format].group_sizes if size and multiple % size == 0)


def take_groups(stored: Stored[Source], groups: NDArray[Any]) -> Stored[Source]:
    return stored._replace(
        scales=stored.scales and take(stored.scales, 1, groups),
        zeros=stored.zeros and take(stored.zeros, 1, groups),
    )


def unpack_zeros(words: Source, bits: int, fields: Sequence[int] = ()) -> Source:
    """See `split_zeros`."""
    count, groups = words.spec.shape
    spec = Spec((count * 32 // bits, groups), "uint8")
    return Computed(words.label, spec, lambda: split_zeros(np, read(words), bits, fields))


def read_order(
    tensors: Tensors, name: str, columns: int, group_size: int | None
) -> NDArray[np.int32] | None:
    """`Matrix.order`, from the tensor that gives each column's group."""
    source = tensors.claim(name, (columns,), ("int32", "int64"))
    groups, plain = read(source), np.arange(columns) // (group_size or columns)
    if np.array_equal(groups, plain):
        return None
    order = np.argsort(groups.astype(np.uint16), kind="stable")  # 16 bits get a radix sort
    if not np.array_equal(groups[order], plain):
        raise ValueError(
            f"{source.label} must give each of the groups 0 to {plain[-1]} "
            f"{group_size or columns} columns, and the last what remains"
        )
    return order.astype(np.int32)
