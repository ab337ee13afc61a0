"""Packed weights as compressed-tensors stores them: the reverse of that dialect's reader."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple

import numpy as np

from twinmoe._checkpoints.chunks import CHUNK_BYTES
from twinmoe._checkpoints.saving.schemes import Scheme, choose_group_size
from twinmoe._declare import Call
from twinmoe._host import Host
from twinmoe._specs import E4M3
from twinmoe._weights import Array, Experts, MixedExperts, Packed, Weight
from twinmoe._weights.formats import FORMATS, FP8_BLOCK_ROWS, HIDDEN_ACTS
from twinmoe._weights.mixed import check_intact, list_ids, list_parts
from twinmoe._weights.packing import Stored
from twinmoe._weights.trees import map_arrays
from twinmoe._weights.unpacking import unpack

ALL_EXPERTS = r"experts\.\d+\.\w+"  # under whatever names a reader knows their projections


class Projection(NamedTuple, Generic[Array]):
    """Gate, up or down of all experts, or a dense layer. `packed` may hold another beside it."""

    packed: Packed[Array]
    format: str
    columns: int


def _list_projections(weights: Experts[Array] | Weight[Array]) -> dict[str, Projection[Array]]:
    """By their names in `unpack`."""
    if isinstance(weights, Weight):
        return {"weight": Projection(weights._packed, weights.format, weights.in_features)}
    raised = Projection(weights._gate_up, weights.format, weights.hidden_size)
    down = Projection(weights._down, weights.down_format, weights.intermediate_size)
    gate = {"gate": raised} if HIDDEN_ACTS[weights.hidden_act] else {}
    return gate | {"up": raised, "down": down}


def _pack_zeros(zeros: Host, bits: int) -> Host:
    """uint8 [N, groups] to words along N."""
    fields = zeros.T if bits == 8 else zeros.T[:, ::2] | zeros.T[:, 1::2] << 4
    return np.ascontiguousarray(fields).view(np.int32).T


def _store_nvfp4(codes: Host, scales: Host, pair: Host) -> dict[str, Host]:
    """The global scale divides, so a multiplier is inverted, or if zero clears the scales."""
    with np.errstate(divide="ignore", over="ignore"):
        divisor = pair[:, 1] / pair[:, 0]
    if np.isinf(divisor).any():
        scales, divisor = np.zeros_like(scales), np.ones_like(divisor)
    return {
        "weight_packed": codes.view(np.uint8),
        "weight_scale": scales.view(E4M3),
        "weight_global_scale": divisor,
    }


def _store_matrix(format: str, stored: Stored[Any], rows: int | None) -> dict[str, Host]:
    """`stored` is one expert's, without its bias and its order."""
    codes, scales = stored.codes, stored.scales
    if scales is None:
        return {"weight": codes}
    if stored.global_scales is not None:
        return _store_nvfp4(codes, scales, stored.global_scales)
    if format == "mxfp4":
        return {"weight_packed": codes.view(np.uint8), "weight_scale": scales}
    if format.startswith("fp8"):
        return {"weight": codes.view(E4M3), "weight_scale": scales[::rows] if rows else scales[0]}
    fields = FORMATS[format].per_element
    shape = np.array([len(codes), codes.shape[1] * fields], np.int64)
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_shape": shape}
    if stored.zeros is not None:
        tensors["weight_zero_point"] = _pack_zeros(stored.zeros, 32 // fields)
    return tensors


class Exporter(Generic[Array]):
    """Unpacks weights on their device, a bounded chunk at a time.

    `download` gives an array on the host. `ids` are the experts' own, if their layer has others.
    """

    def __init__(
        self,
        call: Call[Array],
        download: Callable[[Array], Host],
        weights: Experts[Array] | Weight[Array],
        ids: Sequence[int] = (),
    ) -> None:
        self._call, self.download, self._weights, self._ids = call, download, weights, ids
        self.projections = _list_projections(weights)
        self.count = 1 if isinstance(weights, Weight) else weights.num_experts
        self.input_scales = map_arrays(download, getattr(weights, "_input_scales", None))

    def chunks(self) -> Iterator[dict[str, Stored[Array]]]:
        codes: list[Any] = [each.packed.codes for each in self.projections.values()]
        step = max(CHUNK_BYTES * self.count // (codes[0].nbytes + codes[-1].nbytes), 1)
        for start in range(0, self.count, step):
            part = map_arrays(itemgetter(slice(start, start + step)), self._weights)
            yield unpack(self._call, part)

    def _count_shared_rows(self, format: str, names: list[str]) -> int | None:
        """None is all. A checkpoint's blocks may have had another height, or been cut."""
        if format not in ("fp8_tensor", "fp8_block"):
            return 1
        height = FP8_BLOCK_ROWS if format == "fp8_block" else None
        for chunk in self.chunks():
            for scales in (map_arrays(self.download, chunk[name].scales) for name in names):
                rows = np.arange(scales.shape[1])
                if not np.array_equal(scales, scales[:, rows - rows % (height or len(rows))]):
                    return 1
        return height

    def _find_places(self, name: str) -> Host:
        """[E, K]: where each column comes when they are sorted by group."""
        packed, _, columns = self.projections[name]
        if packed.order is None:
            return np.broadcast_to(np.arange(columns), (self.count, columns))
        return np.argsort(self.download(packed.order)[:, -1 if name == "up" else 0])

    def _choose_scheme(self, names: list[str]) -> Scheme:
        packed, (format, *_), widths = zip(*(self.projections[n] for n in names), strict=True)
        rows = self._count_shared_rows(format, names)
        sizes = [each.group_size for each in packed]
        group_size = choose_group_size(format, rows, sizes, widths[-2:])
        ordered = bool(group_size) and any(
            each.order is not None and (np.diff(self._find_places(name)) != 1).any()
            for name, each in zip(names, packed, strict=True)
        )
        calibrated = format == "nvfp4" and self.input_scales is not None
        return Scheme(format, rows, group_size, ordered, calibrated)

    def choose_schemes(self) -> dict[str, Scheme]:
        """Projections share one if they can, as other readers need."""
        alike: dict[tuple[str, bool], list[str]] = {}
        for name, each in self.projections.items():
            alike.setdefault((each.format, each.packed.group_size is None), []).append(name)
        chosen = [(names, self._choose_scheme(names)) for names in alike.values()]
        return {name: scheme for names, scheme in chosen for name in names}

    def _download_in(self, scheme: Scheme, name: str, stored: Stored[Array]) -> Stored[Any]:
        packed, _, columns = self.projections[name]
        host = Stored[Any]._make(map_arrays(self.download, a) for a in stored._replace(order=None))
        if scheme.group_size == packed.group_size:
            return host
        groups = np.arange(0, columns, scheme.group_size) // (packed.group_size or columns)
        scales, zeros = (None if a is None else a[..., groups] for a in (host.scales, host.zeros))
        return host._replace(scales=scales, zeros=zeros)

    def tensors(
        self, schemes: Mapping[str, Scheme], modules: Mapping[str, str]
    ) -> Iterator[tuple[str, Host]]:
        """`modules` has each projection's name, in which "{}" stands for the expert's index."""
        places = {name: self._find_places(name) for name in schemes if schemes[name].ordered}
        expert = 0
        for chunk in self.chunks():
            host = {name: self._download_in(schemes[name], name, chunk[name]) for name in chunk}
            for slot in range(len(next(iter(host.values())).codes)):
                for name, whole in host.items():
                    scheme = schemes[name]
                    module = modules[name].format(self._ids[expert] if self._ids else expert)
                    one = Stored[Any]._make(None if a is None else a[slot] for a in whole)
                    own = _store_matrix(scheme.format, one, scheme.rows)
                    if one.bias is not None:
                        own["bias"] = one.bias[:, 0]
                    if scheme.inputs and scheme.format == "nvfp4":
                        own["input_global_scale"] = self.input_scales[expert, [int(name == "down")]]
                    if scheme.ordered:
                        groups = places[name][expert] // scheme.group_size
                        own["weight_g_idx"] = groups.astype(np.int32)
                    yield from ((f"{module}.{key}", array) for key, array in own.items())
                expert += 1

    def patterns(
        self, schemes: Mapping[str, Scheme], spelled: Mapping[str, str]
    ) -> dict[Scheme, str]:
        """For each scheme, what matches its projections among a layer's routed experts."""
        distinct = [*dict.fromkeys(schemes.values())]
        if len(distinct) == 1 and not self._ids:
            return {distinct[0]: ALL_EXPERTS}
        experts = one_of(map(str, self._ids)) if self._ids else r"\d+"
        own = {each: [spelled[n] for n in schemes if schemes[n] == each] for each in distinct}
        return {scheme: rf"experts\.{experts}\.{one_of(names)}" for scheme, names in own.items()}


def one_of(words: Iterable[str]) -> str:
    return f"(?:{'|'.join(words)})"


def split_formats(
    call: Call[Array], download: Callable[[Array], Host], weights: Experts[Array] | Weight[Array]
) -> list[Exporter[Array]]:
    held: Any = weights
    if not isinstance(held, MixedExperts):
        return [Exporter(call, download, weights)]
    check_intact(held)
    return [
        Exporter(call, download, part, list_ids(download(expert_map), part.num_experts))
        for part, expert_map in list_parts(held)
    ]
