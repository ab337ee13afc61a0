"""A checkpoint's tensors by name, whether in one file or spread over shards."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path

from twinmoe._checkpoints.config import find_config
from twinmoe._checkpoints.files import Files, parse_object, read_json_text, stays_inside
from twinmoe._checkpoints.safetensors import Tensor, read_header
from twinmoe._checkpoints.sources import View
from twinmoe._specs import check_choice


def _single_files(files: Files) -> Iterator[str]:
    """The names that unsharded weights may have. Lazy, as each file tried may be a download."""
    yield "model.safetensors"
    # AutoGPTQ takes a name of the user's, or makes one from its settings.
    if not (settings := find_config(files, "quantize_config.json")):
        return
    values, key = settings.values, "model_file_base_name"
    stem = values.get(key) or f"gptq_model-{values.get('bits')}bit-{values.get('group_size')}g"
    if not stays_inside(file := f"{stem}.safetensors"):
        raise ValueError(f"{settings.label(key)} names {file!r}, which is outside the checkpoint")
    yield file


@lru_cache(maxsize=1)  # as for headers
def _parse_index(path: Path, text: bytes) -> Mapping[str, str]:
    shards = parse_object(text, str(path)).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(v, str) for v in shards.values()):
        raise ValueError(f"{path}: weight_map must map tensor names to file names")
    for file in set(shards.values()):
        if not stays_inside(file):
            raise ValueError(f"{path} names {file!r}, which is outside the checkpoint")
        if not file.endswith(".safetensors"):
            raise ValueError(f"{path} names {file!r}; only .safetensors files are read")
    return shards


class Tensors:
    """Opens a shard only when one of its tensors is asked for.

    `claimed` holds the names that a reader has accounted for. Any other tensor in the layer may
    change its result, so the layer is refused.
    """

    def __init__(self, files: Files) -> None:
        self.origin = files.name
        self.claimed: set[str] = set()
        self._files = files
        self._headers: dict[str, Mapping[str, Tensor]] = {}
        self._shard_of = self._find_shards()

    def _find_shards(self) -> Mapping[str, str]:
        missing = []
        for file in _single_files(self._files):
            try:
                return dict.fromkeys(self._header(file), file)
            except FileNotFoundError as error:
                missing.append(str(error))
            try:
                path = self._files.fetch(f"{file}.index.json")
                return _parse_index(path, read_json_text(path))
            except FileNotFoundError as error:
                missing.append(str(error))
        causes = ", and ".join(dict.fromkeys(missing))
        raise FileNotFoundError(f"{causes}; pickled weights (.bin, .pt) are never read")

    def _header(self, file: str) -> Mapping[str, Tensor]:
        if file not in self._headers:
            self._headers[file] = read_header(self._files.fetch(file))
        return self._headers[file]

    @property
    def names(self) -> Collection[str]:
        return self._shard_of.keys()

    def by_file(self) -> dict[str, list[str]]:
        """The names to take from each file, which may hold superseded tensors too."""
        names: dict[str, list[str]] = {}
        for name, file in self._shard_of.items():
            names.setdefault(file, []).append(name)
        return names

    @cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self._shard_of)

    def under(self, module: str) -> list[str]:
        names = self._sorted_names  # "/" follows "."
        return names[bisect_left(names, f"{module}.") : bisect_left(names, f"{module}/")]

    def files_of(self, names: Iterable[str]) -> set[str]:
        return {self._shard_of[name] for name in names}

    def on_disk(self, module: str) -> bool:
        """Whether its tensors can be read without a download."""
        unopened = self.files_of(self.under(module)) - self._headers.keys()
        return all(map(self._files.holds, unopened))

    def find(self, name: str) -> Tensor:
        if name not in self._shard_of:
            raise ValueError(f"{self.origin}: tensor {name} is missing")
        file = self._shard_of[name]
        if name not in (header := self._header(file)):
            raise ValueError(f"{self.origin}: tensor {name} is missing from its shard {file}")
        return header[name]

    def claim(self, name: str, shape: tuple[int, ...], dtypes: Collection[str]) -> View:
        """The tensor, if it has the shape that the config implies."""
        tensor = self.find(name)
        if tensor.spec.dtype not in dtypes:
            check_choice(f"{tensor.label}'s dtype", tensor.spec.dtype, dtypes)
        if tensor.spec.shape != shape:
            raise ValueError(
                f"{tensor.label} has shape {list(tensor.spec.shape)}, but the config implies "
                f"{list(shape)}"
            )
        self.claimed.add(name)
        return View.of(tensor)

    def refuse_unclaimed(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.claimed:
                raise ValueError(
                    f"{self.origin}: tensor {name} cannot be applied: the config does not account "
                    "for it"
                )
