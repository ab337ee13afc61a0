"""Saves a block as a compressed-tensors checkpoint of one layer."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from twinmoe import _host
from twinmoe._checkpoints.chunks import read_chunks
from twinmoe._checkpoints.files import Location
from twinmoe._checkpoints.input_scales import check_input_scales
from twinmoe._checkpoints.layer import find_layer
from twinmoe._checkpoints.loading import read_integer
from twinmoe._checkpoints.mixed import StoredMixed
from twinmoe._checkpoints.saving.family import choose_family, router_tensors
from twinmoe._checkpoints.saving.schemes import Scheme, describe_quantization
from twinmoe._checkpoints.saving.weights import split_formats
from twinmoe._checkpoints.sources import read
from twinmoe._checkpoints.writing import check_destination, write_checkpoint
from twinmoe._functional import layer as _layer
from twinmoe._host import Host
from twinmoe._specs import check_range, check_type
from twinmoe._weights import Array, Block
from twinmoe._weights.trees import map_arrays, map_named

VERSION = 1
_MAX_LAYER = 2**16


def _check_loadable(layer: int, draft: Path) -> None:
    """The loader is the judge, so that nothing is saved which it would refuse."""
    try:
        stored = find_layer(draft, layer)
        map_arrays(read, stored.router)
        map_arrays(read, stored.shared_gate)
        for experts in filter(None, (stored.experts, stored.shared)):
            for part in experts.parts if isinstance(experts, StoredMixed) else [experts]:
                for _ in read_chunks(part.projections):
                    pass
    except ValueError as error:
        cause = re.sub(rf"{re.escape(str(draft))}\S*: ", "", str(error))
        raise ValueError(f"block cannot be saved, as it would not load: {cause}") from None


def save_block(
    download: Callable[[str, Array], Host], block: Block[Array], path: Location, layer: int
) -> None:
    """`download` takes an array's name, for its errors, and the array."""
    folder, layer = check_destination(path), read_integer("layer", layer)
    check_range("layer", layer, 0, _MAX_LAYER)
    check_type("block", block, Block)
    host: Block[Host] = map_named(download, block, name="block")
    no_tokens = np.empty((0, getattr(host.experts, "hidden_size", 0)), np.float16)
    no_ids = np.empty(0, np.int32)
    _layer.moe_block(_host.call, no_tokens, host, None, False, no_ids)  # refuses what cannot run
    family, config = choose_family(host)

    tensors = router_tensors(host, family)
    targets: dict[Scheme, list[str]] = {}
    for label, experts, module in (
        ("block.experts", host.experts, "experts.{}"),
        ("block.shared", host.shared, family.shared),
    ):
        for exporter in split_formats(_host.call, np.asarray, experts) if experts else ():
            if exporter.input_scales is not None:  # others would not read back as they are
                check_input_scales(f"{label}.input_scales", exporter.input_scales, exporter.count)
            schemes = exporter.choose_schemes()
            spelled = {name: f"{name}_proj" for name in schemes}
            modules = {name: f"{module}.{own}" for name, own in spelled.items()}
            tensors.update(exporter.tensors(schemes, modules))
            shared = [(schemes[name], re.escape(own)) for name, own in modules.items()]
            routed = exporter.patterns(schemes, spelled).items()
            for scheme, pattern in shared if module == family.shared else routed:
                targets.setdefault(scheme, []).append(rf"re:.*\.{pattern}$")
    config |= describe_quantization(targets) | {"twinmoe_save_version": VERSION}
    prefix = f"model.layers.{layer}.mlp"
    tensors = {f"{prefix}.{name}": array for name, array in tensors.items()}
    write_checkpoint(folder, config, tensors, partial(_check_loadable, layer))
