"""`twinmoe explain`: the kernels that a checkpoint's block would launch on some GPU."""

from dataclasses import replace
from typing import Any

from twinmoe import _host
from twinmoe._checkpoints.layer import StoredLayer
from twinmoe._checkpoints.loading import load_layer
from twinmoe._checkpoints.mixed import StoredMixed
from twinmoe._explain import Explainer, Gpu, Launch
from twinmoe._functional import layer as _layer
from twinmoe._specs import Spec
from twinmoe._weights import Block
from twinmoe._weights.trees import map_arrays

_COLUMNS = "{:<36}{:>10}{:>9}{:>12}  {:<11}{}"


def describe_block(layer: StoredLayer) -> Block[Any]:
    """Packs one expert, whose arrays give the shapes of all that are in its format."""
    if isinstance(layer.experts, StoredMixed):
        return load_layer(_host.call, _host.Target(), layer)
    count = len(layer.experts.projections)
    one = replace(layer, experts=layer.experts.take([0]))
    block = load_layer(_host.call, _host.Target(), one)
    experts = map_arrays(lambda a: Spec((count, *a.shape[1:]), a.dtype.name), block.experts)
    return replace(block, experts=experts)


def explain_block(
    block: Block[Any],
    gpu: Gpu,
    tokens: int,
    dtype: str,
    activations: str | None,
    batch_invariant: bool,
) -> list[Launch]:
    explainer = Explainer(gpu)
    x = Spec((tokens, block.experts.hidden_size), dtype)
    _layer.moe_block(explainer, x, block, activations, batch_invariant)
    return explainer.launches


def _details(launch: Launch) -> str:
    if launch.block_rows is None:
        return ""
    parts = [f"blocks of {launch.block_rows} rows", f"{launch.stages} stages"]
    parts += [f"split-K {launch.split_k}"] * (launch.split_k > 1)
    parts += [f"clusters of {launch.cluster}"] * (launch.cluster > 1)
    return ", ".join(parts + ["stream-K"] * launch.stream_k + ["combines"] * launch.combines)


def show_launches(title: str, launches: list[Launch]) -> None:
    print(f"\n{title}")
    print(_COLUMNS.format("kernel", "grid", "threads", "shared KiB", "waits for", "").rstrip())
    for launch in launches:
        grid = "x".join(map(str, launch.grid)).removesuffix("x1").removesuffix("x1")
        shared = f"{launch.shared_bytes / 1024:.1f}"
        row = launch.kernel, grid, launch.threads, shared, launch.waits_for, _details(launch)
        print(_COLUMNS.format(*row).rstrip())
