"""Options, routing and new weights for all the packed modules of an NNX model at once."""

# Parts of JAX have no annotations.
# mypy: allow-untyped-calls

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from flax import nnx

import jax
import jax.numpy as jnp
from twinmoe import _whole_model
from twinmoe._checkpoints import updating as _updating
from twinmoe._specs import check_type
from twinmoe._weights.requantizing import check_steps, quantize_named
from twinmoe._whole_model import Routing
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._modules import ARRAYS, MoeBlock, PackedModule, Replayed, assign
from twinmoe.jax._packing import FRONTEND
from twinmoe.jax._tensor_parallel import find_axes, reshard


def _find(model: nnx.Module, kind: Any) -> dict[str, Any]:
    check_type("model", model, nnx.Module)
    found = ((path, node) for path, node in nnx.iter_graph(model) if ARRAYS not in path)
    return {".".join(map(str, path)): node for path, node in found if isinstance(node, kind)}


def set_options(model: nnx.Module, **options: Any) -> None:
    """Sets `activations`, `dense_activations` or `batch_invariant`, for calls that give none."""
    _whole_model.set_options(_find(model, PackedModule).values(), options)


@contextmanager
def _holding(blocks: Iterable[MoeBlock], name: str, values: Iterable[Any]) -> Iterator[None]:
    """Gives each block an attribute, which transforms then see as they do any other."""
    if any(name in vars(block) for block in blocks):
        raise RuntimeError("record_routing and replay_routing cannot be nested in themselves")
    try:
        for block, value in zip(blocks, values, strict=True):
            setattr(block, name, value)
        yield
    finally:
        for block in blocks:
            if name in vars(block):
                delattr(block, name)


def _count_layers(block: MoeBlock) -> tuple[int, ...]:
    """The sizes of the axes on which a module stacks them."""
    return block.block.router.weight.shape[:-2]


def _pop_recorded(block: Any) -> list[jax.Array]:
    if "recorded" not in vars(block):
        return []
    calls, stack = block.recorded.get_value(), _count_layers(block)
    del block.recorded
    layers = (ids.reshape(math.prod(stack), *ids.shape[len(stack) :]) for ids in calls)
    return [jnp.moveaxis(ids, 0, -2) for ids in layers]


@contextmanager
def record_routing(model: nnx.Module) -> Iterator[Routing[jax.Array]]:
    """Records the experts that tokens take in every `MoeBlock`, as the result's `ids`."""
    blocks, routing = _whole_model.order_layers(_find(model, MoeBlock)), Routing[jax.Array]()
    with _holding(blocks.values(), "recording", [True] * len(blocks)):
        try:
            yield routing
        finally:
            calls = {name: _pop_recorded(block) for name, block in blocks.items()}
    routing._finish(jnp.concatenate, calls)


@contextmanager
def replay_routing(model: nnx.Module, ids: jax.Array) -> Iterator[None]:
    """Each call of the model within takes the experts `ids` [..., layers, k], as recorded."""
    named, spec = _whole_model.order_layers(_find(model, MoeBlock)), spec_of("ids", ids)
    blocks = named.values()
    with jax.core.eval_context():
        largest = 0 if isinstance(ids, jax.core.Tracer) else int(ids.max(initial=0))
    _whole_model.check_replayed(spec, largest, [block.block.router for block in blocks])
    layers, shares = jnp.moveaxis(jnp.asarray(ids, jnp.int32), -2, 0), []
    for stack in map(_count_layers, blocks):
        own, layers = jnp.split(layers, [math.prod(stack)])
        shares.append(Replayed(own.reshape(*stack, *own.shape[1:])))
    with _holding(blocks, "replayed", map(nnx.Variable, shares)):
        before = [each.uses for each in shares]
        yield
    for name, share, uses in zip(named, shares, before, strict=True):
        _whole_model.check_ran(name, share.uses - uses, "replay_routing")


def _keep(lent: bool, array: Any, like: Any) -> Any:
    """Moves it to the weights, however its sender has it sharded.

    JAX's arrays are not overwritten, but they may be donated. So it is copied if the model is to
    hold it, or if it is only `lent` until the sender makes the next.
    """
    # A stack of experts has one axis less than their codes. What has fewer goes to every device.
    axes = array.ndim if array.ndim >= like.ndim - 1 else 0
    if isinstance(like, jax.core.Tracer) or isinstance(array, jax.core.Tracer):
        return reshard(jnp.asarray(array), jax.typeof(like).sharding.mesh, *find_axes(like)[:axes])
    if lent or array.shape == like.shape:
        array = array.copy()
    home = like.sharding
    if isinstance(home, jax.NamedSharding):
        home = home.update(spec=jax.P(*home.spec[:axes]))
    return jax.device_put(
        array, home if like.committed or getattr(array, "committed", False) else None
    )


def _quantize(
    scales: float | None, like: Any, arrays: Mapping[str, jax.Array], stacked: int
) -> Any:
    quantize: Any = partial(quantize_named, FRONTEND, scales)
    for _ in range(stacked):
        quantize = jax.vmap(quantize)
    return quantize(like, arrays)


def _write(variable: nnx.Variable[Any], arrays: Mapping[str, jax.Array]) -> None:
    assign([(variable, arrays[""])])


def update_weights(
    model: nnx.Module,
    weights: Iterable[tuple[str, jax.Array]] | Mapping[str, jax.Array],
    *,
    scales: float | None = None,
) -> None:
    """Replaces the model's variables, and quantizes the weights that it holds packed.

    A name is a variable's dotted path, or a packed module's followed by transformers' name.
    `scales` is a number, as in `quantize_experts`.
    """
    modules = [
        _updating.Module([name], node._tree(), node._replace)
        if isinstance(node, PackedModule)
        else _updating.Module([name], node.get_value(), partial(_write, node))
        for name, node in _find(model, PackedModule | nnx.Variable).items()
        if isinstance(node, PackedModule) or isinstance(node.get_value(), jax.Array)
    ]
    check_steps((module.tree for module in modules), scales)
    keep = partial(_keep, not isinstance(weights, Collection))
    frontend = _updating.Frontend(spec_of, keep, jnp.stack, partial(_quantize, scales))
    _updating.update_weights(frontend, modules, weights)
