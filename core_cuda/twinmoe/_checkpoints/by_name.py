"""Loads a model's other tensors and its dense layers, by one name or as a stack of several."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinmoe._checkpoints.config import read_model_configs
from twinmoe._checkpoints.dense import describe_weight
from twinmoe._checkpoints.dialects import Reader, unquantized
from twinmoe._checkpoints.expanding import expand
from twinmoe._checkpoints.files import Location, open_files
from twinmoe._checkpoints.loading import load_matrix
from twinmoe._checkpoints.matrix import Matrix
from twinmoe._checkpoints.sources import Source, View, read, window
from twinmoe._checkpoints.spreading import check_alike
from twinmoe._checkpoints.targets import Pile, Target
from twinmoe._checkpoints.tensor_shards import cut_matrix, measure_side
from twinmoe._declare import Call
from twinmoe._specs import Spec
from twinmoe._weights import Array, Weight
from twinmoe._weights.cuts import Extent


def _read_names(name: object) -> list[str]:
    names: list[Any] = list(name) if isinstance(name, list | tuple) else [name]
    if not names:
        raise ValueError("name must not be an empty list")
    for each in names:
        if not isinstance(each, str):
            raise TypeError(
                f"name must be of type str, or a list of them, not {type(each).__name__}"
            )
    return names


def _open(path: Location) -> Reader:
    files = open_files(path)
    return Reader(files, *read_model_configs(files))


def _list_traits(matrix: Matrix) -> dict[str, object]:
    specs = {field: source and source.spec for field, source in matrix.stored._asdict().items()}
    return {"format": matrix.format, "group_size": matrix.group_size, **specs}


def load_weight_shards(
    call: Call[Array],
    targets: Mapping[int, Target[Array]],
    path: Location,
    name: str | Sequence[str],
    side: int,
    world: int,
) -> tuple[dict[int, Weight[Array]], Extent]:
    """Some ranks' shares of a dense layer, as `cut_matrix` cuts it, to become `TensorShards`."""
    names, reader = _read_names(name), _open(path)
    matrices = {each: describe_weight(reader, each) for each in names}
    check_alike({each: _list_traits(matrix) for each, matrix in matrices.items()})
    shards = {}
    for rank, target in targets.items():
        pile = Pile(target, None if isinstance(name, str) else len(names), shard=world > 1)
        for each in names:
            pile.add([load_matrix(call, target, cut_matrix(matrices[each], side, rank, world))])
        shards[rank] = pile.tree
    return shards, measure_side(matrices[names[0]], side)


def load_weight(
    call: Call[Array], target: Target[Array], path: Location, name: str | Sequence[str]
) -> Weight[Array]:
    shards, _ = load_weight_shards(call, {0: target}, path, name, 0, 1)
    return shards[0]


def _find_tensor(reader: Reader, name: str) -> Source:
    """A quantized module's ".weight" may exist, but then holds only codes."""
    tensors, module = reader.tensors, name.removesuffix(".weight")
    if module != name and tensors.under(module) and not unquantized.holds(tensors, module):
        matrix = reader.find_matrix(module, None)
        tensors.refuse_unclaimed(tensors.under(module))
        return expand(matrix)
    return View.of(tensors.find(name))


class NamedTensors:
    """A tensor, or a stack of them. `spec` is that of the whole."""

    def __init__(self, path: Location, name: str | Sequence[str]) -> None:
        names, reader = _read_names(name), _open(path)
        self._sources = [_find_tensor(reader, each) for each in names]
        check_alike({each.label: each.spec._asdict() for each in self._sources})
        self._stacked, self.label = not isinstance(name, str), self._sources[0].label
        shape, dtype = self._sources[0].spec
        self.spec = Spec((len(names), *shape) if self._stacked else shape, dtype)

    def load(self, target: Target[Array], spans: Sequence[range] | None = None) -> Array:
        """`spans` choose a slice along every axis."""
        spans = [*map(range, self.spec.shape)] if spans is None else spans
        entries, *inner = spans if self._stacked else (range(1), *spans)
        sources = [self._sources[entry] for entry in entries]
        for axis, span in enumerate(inner):
            if len(span) < sources[0].spec.shape[axis]:
                sources = [window(each, axis, slice(span.start, span.stop)) for each in sources]
        if not self._stacked:
            return target.upload(read(sources[0]))
        pile = Pile(target)
        pile.add((target.upload(read(each)[None]) for each in sources), len(sources))
        stack: Array = pile.tree
        return stack
