"""Packed weights as Flax NNX modules."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from numpy.typing import NDArray

import jax
import jax.numpy as jnp
from twinmoe import _expert_parallel as _parallel
from twinmoe import _host
from twinmoe._functional.replay import flatten_ids
from twinmoe._interrupts import run_to_the_end
from twinmoe._specs import FLOAT_DTYPES, Spec, check_array, check_type
from twinmoe._weights import Block, Lora, TensorShards, Weight
from twinmoe._weights import identity as _identity
from twinmoe._weights import requantizing as _requantizing
from twinmoe._weights import state as _state
from twinmoe._weights.formats import LAYOUT_VERSION
from twinmoe._weights.mixed import sign_again
from twinmoe._weights.trees import by_name, map_arrays
from twinmoe.jax import linear, moe_block
from twinmoe.jax._arguments import spec_of
from twinmoe.jax._binding import call
from twinmoe.jax._group import GroupName
from twinmoe.jax._meshes import find_sharding
from twinmoe.jax._over_mesh import find_group, run_over_mesh
from twinmoe.jax._packing import FRONTEND
from twinmoe.jax._replay import REPLAYER
from twinmoe.jax._rows import as_rows, flatten, gather_inner, unflatten
from twinmoe.jax._tensor_parallel import count_features

# With the layout in its paths, a saved `nnx.state` fails to restore where it would be misread.
ARRAYS = f"packed_v{LAYOUT_VERSION}"


def _key(name: str) -> str:
    return name.replace(".", "_")


def _is_concrete(array: Any) -> bool:
    return isinstance(array, jax.Array | np.ndarray) and FRONTEND.is_concrete(array)


def assign(updates: list[tuple[nnx.Variable[Any], Any]]) -> None:
    """All or none. Each takes the dtype and the place of the old one, so nothing compiles again."""
    arrays = []
    for variable, array in updates:
        old = variable.get_value()
        placed = not isinstance(old, jax.core.Tracer) and getattr(old, "committed", True)
        sharding = find_sharding(old) if placed else None
        cast = array if array.dtype == old.dtype else array.astype(old.dtype)
        arrays.append(jax.device_put(cast, sharding))
    # A lack of memory shows only once the arrays are waited for.
    jax.block_until_ready(arrays)  # type: ignore[no-untyped-call]
    run_to_the_end(lambda: [v.set_value(a) for (v, _), a in zip(updates, arrays, strict=True)])


def _find_gpu(tree: Any) -> Any:
    """The one that holds it all. States of other weights are packed and unpacked on the host."""
    shardings = [getattr(array, "sharding", None) for array in jax.tree.leaves(tree)]
    if not all(isinstance(each, jax.sharding.SingleDeviceSharding) for each in shardings):
        return None
    device, *others = {device for each in shardings if each for device in each.device_set}
    return None if others or device.platform == "cpu" else device


def _pack_on(gpu: Any, like: Any, stored: Any) -> Any:
    if gpu is None:
        return _state.pack_like(_host.call, like, stored)
    return _state.pack_like(call, like, jax.device_put(stored, gpu))


def check_names(state: Mapping[str, Any], names: Any, optional: Any = ()) -> None:
    if odd := sorted((state.keys() ^ names) - set(optional)):
        raise ValueError(f"state {'has an unknown' if odd[0] in state else 'lacks'} {odd[0]}")


class Recorded(nnx.Intermediate[Any]):
    """The ids of a module's calls, within `record_routing`."""


@jax.tree_util.register_pytree_node_class
class Replayed:
    """A module's ids within `replay_routing`.

    A compiled call runs no Python of the module's, but it does flatten its arguments. So `uses`
    shows whether any call has had these ids.
    """

    def __init__(self, ids: Any) -> None:
        self._ids, self.uses = ids, 0

    def tree_flatten(self) -> tuple[list[Any], None]:
        self.uses += 1
        return [self._ids], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Any]) -> "Replayed":
        return cls(*children)

    def take(self) -> Any:
        self.uses += 1
        if _is_concrete(self._ids) and not _is_concrete(self._ids + 0):  # which is being staged
            raise RuntimeError(
                "a compiled function that closes over the model would keep replay_routing's ids "
                "for good; pass it the model as an argument"
            )
        return self._ids


class _Settings(NamedTuple):
    """The arguments of `moe_block` that are not arrays."""

    group: Any
    activations: str | None
    batch_invariant: bool
    mode: str | None
    max_tokens: int | None
    buffer: _parallel.FusedBuffer | None


class PackedModule(nnx.Module):
    """Keeps a tree's arrays as `nnx.Variable`s, of which none is an `nnx.Param`."""

    batch_invariant = False  # for every call
    _lora_scale: float | None = None

    def __init__(self, tree: Any) -> None:
        arrays = by_name(tree)
        self._dtypes = tuple((name, spec_of(name, array).dtype) for name, array in arrays.items())
        self._structure = jax.tree.structure(tree)
        setattr(self, ARRAYS, nnx.Dict({_key(n): nnx.Variable(a) for n, a in arrays.items()}))

    def _variables(self) -> dict[str, nnx.Variable[Any]]:
        return {name: getattr(self, ARRAYS)[_key(name)] for name, _ in self._dtypes}

    def _tree(self) -> Any:
        arrays = [variable.get_value() for variable in self._variables().values()]
        for (name, dtype), array in zip(self._dtypes, arrays, strict=True):
            if array.dtype != dtype:
                raise TypeError(
                    f"{name} was cast from {dtype} to {array.dtype}, which changes the weights; "
                    "cast nnx.Param alone"
                )
        return jax.tree.unflatten(self._structure, arrays)

    def _whole_tree(self) -> Any:
        tree = self._tree()
        if isinstance(getattr(tree, "experts", tree), TensorShards):
            raise ValueError("weights that are cut over a mesh take export_state and import_state")
        return tree

    def _adapters(self) -> dict[str, nnx.Variable[Any]]:
        return {f"adapters.{name}": each for name, each in getattr(self, "adapters", {}).items()}

    def _replace(self, arrays: dict[str, Any]) -> None:
        variables = self._variables() | self._adapters()
        assign([(variables[name], array) for name, array in arrays.items()])

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Unpacked copies on the host, with the names and values of the torch module's."""
        tree = self._whole_tree()
        lora = {name: np.array(each.get_value()) for name, each in self._adapters().items()}
        lora |= _state.describe_lora(self._lora_scale)
        if _find_gpu(tree) is None:
            return _state.to_state(_host.call, np.asarray, map_arrays(np.asarray, tree)) | lora
        return _state.to_state(call, np.array, tree) | lora

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes a whole `state_dict` of weights with the same format, sizes and options."""
        tree = self._whole_tree()
        specs = map_arrays(lambda array: Spec(array.shape, array.dtype.name), tree)
        arrays = {name: np.asarray(array) for name, array in state.items()}
        _state.check_state(specs, arrays)
        adapters = {name: each.get_value() for name, each in self._adapters().items()}
        optional = _state.optional_entries(specs) | _state.describe_lora(self._lora_scale)
        check_names(arrays, (_state.describe_state(specs) | adapters).keys(), optional)
        _state.check_lora_scale(self._lora_scale, arrays, "")
        for name, old in adapters.items():
            check_array(name, _host.spec_of(arrays[name]), old.shape, FLOAT_DTYPES)
        _state.check_orders(tree, np.asarray, arrays, "")
        restored = by_name(_state.from_state(specs, arrays, partial(_pack_on, _find_gpu(tree))))
        known = isinstance(tree, Block) and isinstance(tree.experts._identity, jax.Array)
        if known and _state.IDENTITY not in arrays and _identity.holds_all(tree):
            del restored[_state.IDENTITY]  # a whole layer stays what it was
        # What was not packed is still the caller's, whose memory JAX may share on the CPU.
        given = set(map(id, arrays.values()))
        restored |= {name: arrays[name] for name in adapters}
        self._replace({name: a.copy() if id(a) in given else a for name, a in restored.items()})


class MoeBlock(PackedModule):
    """`moe_block` as a module.

    `nnx.state` holds the packed layout, for transforms. To save the weights, use `export_state`.

    Args:
        group: makes every call expert-parallel over these axes of the surrounding `shard_map`.
        mesh: the one that the experts were loaded over. The module then needs no `shard_map`, and
            finds `group` itself unless it is made while tracing.
        mode, max_tokens, buffer: as in `expert_parallel_moe`.
    """

    activations: str | None = None  # for the calls that give none
    recording = False
    recorded: Recorded

    def __init__(
        self,
        block: Block[jax.Array],
        *,
        group: GroupName = None,
        mesh: jax.sharding.Mesh | None = None,
        mode: str | None = None,
        max_tokens: int | None = None,
        buffer: _parallel.FusedBuffer | None = None,
    ) -> None:
        check_type("block", block, Block)
        super().__init__(block)
        self._group: Any = group if mesh is None else find_group(mesh, group, block)
        _parallel.block_options(self._group, mode, None, False, max_tokens, None, buffer)
        self._mesh, self._options = mesh, (mode, max_tokens, buffer)

    @property
    def block(self) -> Block[jax.Array]:
        """The module's own arrays, for the functions that take a block or its parts."""
        return sign_again(_is_concrete, self._tree())

    @property
    def lora(self) -> Lora[jax.Array] | None:
        """The module's own adapters, for the calls that give none."""
        if self._lora_scale is None:
            return None
        arrays = {name: param.get_value() for name, param in self.adapters.items()}
        return Lora(**arrays, scale=self._lora_scale)

    def set_lora(self, lora: Lora[jax.Array] | None) -> None:
        """Makes its arrays the `nnx.LoRAParam`s `adapters.gate_a` and so on."""
        if lora is not None:
            check_type("lora", lora, Lora)
        self.adapters = nnx.Dict({name: nnx.LoRAParam(a) for name, a in by_name(lora).items()})
        self._lora_scale = None if lora is None else lora.scale

    def __call__(
        self,
        x: jax.Array,
        activations: str | None = None,
        batch_invariant: bool = False,
        *,
        token_ids: jax.Array | None = None,
        ids: jax.Array | None = None,
        padding: jax.Array | None = None,
        lora: Lora[jax.Array] | None = None,
    ) -> jax.Array:
        """As `moe_block`, with `x` [..., H], `token_ids` and `padding` [...] and `ids` [..., k]."""
        rows, block, token_ids = as_rows(x), self._tree(), flatten("token_ids", token_ids, x)
        activations = self.activations if activations is None else activations
        batch_invariant = self.batch_invariant or batch_invariant
        if (replayed := getattr(self, "replayed", None)) is not None:
            if ids is not None:
                raise ValueError("ids must be None within replay_routing")
            ids = replayed.get_value().take()
        if ids is not None:
            spec_of("ids", ids)
            ids = flatten_ids(gather_inner(ids), x.shape, block.router.top_k)
        if self.recording:
            chosen = REPLAYER.choose(rows, block.router, token_ids, ids).astype(jnp.int32)
            earlier = self.recorded.get_value() if "recorded" in vars(self) else ()
            self.recorded = Recorded((*earlier, unflatten(chosen, x)))
        block, token_ids = REPLAYER.fix_block(rows, block, token_ids, ids)
        tokens = rows, flatten("padding", padding, x), token_ids
        settings = _Settings(self._group, activations, batch_invariant, *self._options)
        run: Any = _run_block if self._mesh is None else partial(_run_block_over_mesh, self._mesh)
        y: jax.Array = run(settings, block, self.lora if lora is None else lora, *tokens)
        return unflatten(y, x)

    def requantize(
        self,
        gate: jax.Array | None,
        up: jax.Array,
        down: jax.Array,
        *,
        scales: float | tuple[Any, Any, Any] | None = None,
        gate_bias: jax.Array | None = None,
        up_bias: jax.Array | None = None,
        down_bias: jax.Array | None = None,
    ) -> None:
        """Updates the routed experts' variables, keeping their shapes and dtypes.

        The arguments are those of `quantize_experts`. The format and the group size stay. Without
        `scales`, so does each scale whose weights lie on its grid.
        """
        weights, biases = (gate, up, down), (gate_bias, up_bias, down_bias)
        new = _requantizing.quantize_like(FRONTEND, self.block.experts, weights, biases, scales)
        self._replace({f"experts.{name}": array for name, array in by_name(new).items()})


def _run_block(
    settings: _Settings, block: Any, lora: Any, x: Any, padding: Any, token_ids: Any
) -> jax.Array:
    return moe_block(
        x, block, token_ids=token_ids, padding=padding, lora=lora, **settings._asdict()
    )


@partial(jax.jit, static_argnums=(0, 1))  # or an eager shard_map would compile on every call
def _run_block_over_mesh(
    mesh: Any, settings: _Settings, block: Any, lora: Any, *tokens: Any
) -> Any:
    run = partial(_run_block, settings)
    return run_over_mesh(run, mesh, settings.group, settings.batch_invariant, block, lora, tokens)


class Linear(PackedModule):
    """`linear` as a module, of a weight from `load_weight` or `quantize_weight`."""

    dense_activations: str | None = None  # for the calls that give none

    def __init__(self, weight: Weight[jax.Array]) -> None:
        if not isinstance(weight, TensorShards):
            check_type("weight", weight, Weight)
        super().__init__(weight)
        self.out_features, self.in_features = count_features(weight)

    @property
    def weight(self) -> Weight[jax.Array]:
        """The module's own arrays."""
        weight: Weight[jax.Array] = self._tree()
        return weight

    def __call__(
        self, x: jax.Array, batch_invariant: bool = False, *, activations: str | None = None
    ) -> jax.Array:
        """`x` is [..., in_features]."""
        activations = self.dense_activations if activations is None else activations
        batch_invariant = self.batch_invariant or batch_invariant
        y = linear(as_rows(x), self.weight, batch_invariant, activations=activations)
        return unflatten(y, x)
