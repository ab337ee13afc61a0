"""torch.nn.Modules that hold packed weights."""

import copy
import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

import torch
from torch import Tensor
from twinmoe import _expert_parallel as _parallel
from twinmoe._functional import layer as _layer
from twinmoe._functional.replay import flatten_ids
from twinmoe._host import Host
from twinmoe._interrupts import run_to_the_end
from twinmoe._specs import check_type
from twinmoe._weights import Block, Lora, Weight
from twinmoe._weights import identity as _identity
from twinmoe._weights import requantizing as _requantizing
from twinmoe._weights import state as _state
from twinmoe._weights.formats import ceil_div
from twinmoe._weights.mixed import sign_again
from twinmoe._weights.packing import Stored
from twinmoe._weights.trees import by_name, map_arrays, map_named
from twinmoe.torch import _tensor_parallel
from twinmoe.torch._arguments import check_tensor, spec_of
from twinmoe.torch._binding import call
from twinmoe.torch._data_parallel import broadcast_once
from twinmoe.torch._group import Group, GroupName, eager_if
from twinmoe.torch._load import from_numpy, to_numpy
from twinmoe.torch._packing import FRONTEND
from twinmoe.torch._private import pytree as _pytree
from twinmoe.torch._replay import REPLAYER, Steering
from twinmoe.torch._stand_ins import only_adapters_are_wanted

Made = TypeVar("Made")


def _rows(x: Tensor) -> Tensor:
    check_tensor("x", x)
    # As for torch's own layers. Under autocast a residual of two 16-bit types becomes float32.
    if x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def _flatten(name: str, tensor: Tensor | None, x: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    check_tensor(name, tensor)
    flat: Tensor = _layer.flatten_per_token(name, tensor, x.shape)
    return flat


def _overwrite(old: Any, new: Any) -> None:
    for name, tensor in by_name(old).items():
        if any(
            size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError(f"{name} is an expanded view, so it cannot be overwritten")
    with torch.inference_mode():  # which may write to tensors made inside it or outside
        run_to_the_end(lambda: map_arrays(Tensor.copy_, old, new))


def _download_order(order: Tensor) -> Host:
    """The meta device holds no values, so no order there can conflict with a state's."""
    return np.zeros(1, np.int32) if order.is_meta else to_numpy(order)


def _where_there_is_room(convert: Callable[[torch.device], Made], device: torch.device) -> Made:
    """Packing and unpacking give the same bits on the host, only more slowly."""
    with suppress(torch.OutOfMemoryError):
        return convert(device)
    return convert(torch.device("cpu"))


def loading_strictly() -> bool:
    """The `strict` of the `load_state_dict` in progress, which may be a parent module's.

    torch tells every module True, and judges the keys only after all modules have been written.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not torch.nn.Module.load_state_dict.__code__:
        frame = frame.f_back
    return bool(frame and frame.f_locals["strict"])


def _is_refused(missing: list[str], unexpected: list[str], errors: list[str]) -> bool:
    return bool(errors or ((missing or unexpected) and loading_strictly()))


def _is_shard(tree: Any) -> bool:
    if not isinstance(tree, Block):
        return False
    identity = tree.experts._identity
    if not _identity.holds_all(tree):
        return True
    return (
        identity.ndim == 2 and not identity.is_meta and not _identity.is_whole(to_numpy(identity))
    )


class _PackedModule(torch.nn.Module):
    """Keeps a tree's tensors as buffers. They keep their dtypes, and are saved unpacked.

    A shard's experts are not buffers, or DDP would overwrite them with rank 0's.
    """

    batch_invariant = False  # for every call
    _is_cut = False  # known to be a tensor shard, though its experts may not say so

    def __init__(self, tree: Any) -> None:
        super().__init__()
        for name, tensor in by_name(tree).items():
            check_tensor(name, tensor)
        self._names = [name.replace(".", "_") for name in by_name(tree)]
        self._structure = _pytree.tree_structure(tree)
        self._hold(tree)

    def _hold(self, tree: Any) -> None:
        private = ("experts.", "shared.") if self._is_cut or _is_shard(tree) else ()
        self._shard: dict[str, Tensor] = {}
        for key, (name, tensor) in zip(self._names, by_name(tree).items(), strict=True):
            if name.startswith(private):
                self._buffers.pop(key, None)
                self._shard[key] = tensor
            else:
                self.register_buffer(key, tensor, persistent=False)
        self._built: tuple[list[Any], Any] | None = None

    def _tree(self) -> Any:
        held = {**self._buffers, **self._shard} if self._shard else self._buffers
        leaves = [held[name] for name in self._names]
        if torch.compiler.is_compiling():
            return _pytree.tree_unflatten(leaves, self._structure)
        # Building the tree costs more than launching a layer, so it is kept while it is current.
        built = self._built
        if built is None or not all(map(is_, leaves, built[0])):
            built = self._built = leaves, _pytree.tree_unflatten(leaves, self._structure)
        return built[1]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            trial = fn(tensor.new_empty(0))
            moved = fn(tensor) if trial.dtype == tensor.dtype else tensor.to(trial.device)
            return moved.contiguous()  # channels_last would cost a copy on every call

        self._built = None
        self._shard = {name: move(tensor) for name, tensor in self._shard.items()}
        super()._apply(move, recurse=False)  # type: ignore[no-untyped-call]
        for child in self.children() if recurse else ():  # whose parameters a cast does apply to
            child._apply(fn)  # type: ignore[no-untyped-call]
        return self

    def _specs(self) -> Any:
        return map_named(spec_of, self._tree())

    def _expected_keys(self, state_dict: Mapping[str, Any], prefix: str) -> list[str]:
        """Those that a whole state has, and the optional ones that `state_dict` has."""
        specs = self._specs()
        optional = [name for name in _state.optional_entries(specs) if prefix + name in state_dict]
        return [prefix + name for name in (*_state.describe_state(specs), *optional)]

    def _device(self) -> torch.device:
        device: torch.device = _pytree.tree_leaves(self._tree())[-1].device
        return device

    def _is_meta(self) -> bool:
        return any(tensor.is_meta for tensor in _pytree.tree_leaves(self._tree()))

    def _unpack(self) -> dict[str, Host]:
        def unpack(device: torch.device) -> dict[str, Host]:
            tree = map_arrays(lambda tensor: tensor.detach().to(device), self._tree())
            return _state.to_state(call, to_numpy, tree)

        return _where_there_is_room(unpack, self._device())

    def _pack(self, state: Mapping[str, Host], device: torch.device) -> Any:
        def pack(like: Any, stored: dict[str, Stored[Host]]) -> Any:
            def upload(matrix: Stored[Host]) -> Stored[Any]:
                return Stored._make(a if a is None else from_numpy(a).to(device) for a in matrix)

            return _state.pack_like(call, like, {n: upload(each) for n, each in stored.items()})

        tree = _state.from_state(self._specs(), state, pack)
        return map_arrays(lambda a: a if isinstance(a, Tensor) else from_numpy(a), tree)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if only_adapters_are_wanted():  # unpacking a whole model could exhaust the host
            return
        if self._is_meta():
            for name, (shape, dtype) in _state.describe_state(self._specs()).items():
                like = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
                destination[prefix + name] = like
        else:
            destination.update((prefix + n, from_numpy(a)) for n, a in self._unpack().items())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, others, error_msgs
        )
        names = self._expected_keys(state_dict, prefix)
        unexpected = [key for key in others if key not in names]
        missing = [key for key in names if key not in state_dict]
        unexpected_keys += unexpected
        missing_keys += missing
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            state = self._read_state(state_dict, prefix)
            if _is_refused(missing_keys, unexpected_keys, error_msgs) or not state:
                return
            if self._is_meta() and (missing or not assign):
                raise ValueError("a module on the meta device needs a whole state, and assign=True")
            present = self._unpack() if missing else {}
            if isinstance(self._tree(), Block) and not self._shard and not self._is_meta():
                # A whole layer stays what it was.
                present[_state.IDENTITY] = to_numpy(self._tree().experts._identity)
            device = state_dict[prefix + [*state][-1]].device if assign else self._device()
            tree = _where_there_is_room(partial(self._pack, present | state), device)
            if assign:
                self._assign(tree, device)
            else:
                _overwrite(self._tree(), tree)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))

    def _read_state(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Host]:
        """This module's entries, on the host. Raises if they do not fit it."""
        specs, state = self._specs(), {}
        for name in _state.entry_names(specs):
            if (key := prefix + name) in state_dict:
                check_tensor(key, state_dict[key])
                state[name] = to_numpy(state_dict[key])
        _state.check_state(specs, state, prefix)
        _state.check_orders(self._tree(), _download_order, state, prefix)
        return state

    def _assign(self, tree: Any, device: torch.device) -> None:
        moved = map_arrays(lambda tensor: tensor.to(device, copy=True), tree)
        run_to_the_end(lambda: self._hold(moved))

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} cannot be pickled, as the packed layout may change with any "
            "release; save its state_dict()"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = twin = object.__new__(type(self))
        memo[id(self._structure)] = self._structure  # which is immutable
        vars(twin).update(copy.deepcopy(torch.nn.Module.__getstate__(self), memo))  # type: ignore[no-untyped-call]
        return twin


broadcast_once(_PackedModule)


def _follow(reference: weakref.ref[GroupName] | None) -> GroupName:
    if reference is None or (group := reference()) is None:
        raise RuntimeError("the process group that this module was loaded with is destroyed")
    return group


class OnRanks:
    """A module whose experts may be one rank's share.

    Attributes:
        group: the ranks that hold the other experts. Weak, since a gloo group that outlives
            `destroy_process_group` can abort the process as it exits.
    """

    group: weakref.ref[GroupName] | None = None

    def find_group(self) -> GroupName:
        return _follow(self.group)

    def list_held(self, count: int) -> list[int] | None:
        """Which of the layer's `count` experts it has, if not all. The last may repeat."""
        if self.group is None:
            return None
        group = self.find_group()
        share = ceil_div(count, group.size())
        return [min(group.rank() * share + place, count - 1) for place in range(share)]


class MoeBlock(OnRanks, _PackedModule):
    """`moe_block` as a module. It shares the tensors of `block`.

    A dtype cast leaves the weights as they are: the output takes the dtype of the input.
    `state_dict()` gives unpacked copies on the CPU, and `load_state_dict` writes in place.

    Given a `group`, `block` is this rank's shard, and every call is expert-parallel. The options
    are then those of `expert_parallel_moe`. The ranks of a `tensor_group` hold its tensor shards.
    They make the module together, pass it the same tokens, and all get the sum.
    """

    activations: str | None = None  # for the calls that give none
    steering: Steering | None = None
    tensor_group: weakref.ref[GroupName] | None = None
    _lora_scale: float | None = None

    def __init__(
        self,
        block: Block[Tensor],
        *,
        group: GroupName = None,
        tensor_group: GroupName = None,
        mode: str | None = None,
        max_tokens: int | None = None,
        buffer: _parallel.FusedBuffer | None = None,
    ) -> None:
        check_type("block", block, Block)
        _parallel.block_options(group, mode, None, False, max_tokens, None, buffer)
        super().__init__(block)
        self.mode, self.max_tokens, self._buffer = mode, max_tokens, buffer
        if group is not None:
            self.group = weakref.ref(Group(group, None).group)
        if tensor_group is not None:
            check_type("tensor_group", tensor_group, torch.distributed.ProcessGroup)
            _tensor_parallel.check_shards(block, tensor_group)
            self.tensor_group, self._is_cut = weakref.ref(tensor_group), tensor_group.size() > 1
            self._hold(block)

    @property
    def block(self) -> Block[Tensor]:
        """The module's own tensors, for the functions that take a block or its parts."""
        return sign_again(FRONTEND.is_concrete, self._tree())

    @property
    def lora(self) -> Lora[Tensor] | None:
        """The module's own adapters, for the calls that give none."""
        if self._lora_scale is None:
            return None
        return Lora(**dict(self.adapters.items()), scale=self._lora_scale)

    def set_lora(self, lora: Lora[Tensor] | None) -> None:
        """Makes its arrays the parameters `adapters.gate_a` and so on, without copying them."""
        if lora is None:
            self._modules.pop("adapters", None)
        else:
            check_type("lora", lora, Lora)
            if self._shard:  # DDP would give all ranks the first one's, and average their gradients
                raise ValueError("a shard's adapters are its rank's alone; pass them as lora=")
            for name, tensor in by_name(lora).items():
                check_tensor(f"lora.{name}", tensor)
            self.adapters = torch.nn.ParameterDict(by_name(lora))
        self._lora_scale = None if lora is None else lora.scale

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, array in _state.describe_lora(self._lora_scale).items():
            destination[prefix + name] = from_numpy(array)

    def _expected_keys(self, state_dict: Mapping[str, Any], prefix: str) -> list[str]:
        optional = (prefix + name for name in _state.describe_lora(self._lora_scale))
        return [*super()._expected_keys(state_dict, prefix), *state_dict.keys() & optional]

    def _read_state(self, state_dict: Mapping[str, Any], prefix: str) -> dict[str, Host]:
        """torch comes to the adapters only once the packed weights are written."""
        _state.check_lora_scale(self._lora_scale, state_dict, prefix)
        own = self._name_adapters(prefix)
        given = {key for key in state_dict if key.startswith(f"{prefix}adapters.")}
        if own and (odd := given ^ own.keys()) and loading_strictly():
            raise ValueError(f"{min(odd)} is not in both the state and the module")
        for key in given & own.keys():
            if getattr(state_dict[key], "shape", None) != own[key].shape:
                raise ValueError(f"{key} must be a tensor of shape {list(own[key].shape)}")
        return super()._read_state(state_dict, prefix)

    def _name_adapters(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}adapters.{name}": each for name, each in by_name(self.lora).items()}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *others)
        if _is_refused(*others[2:]):  # then the adapters are given their own values
            own = self._name_adapters(prefix)
            state_dict.update({key: own[key] for key in own.keys() & state_dict.keys()})

    def forward(
        self,
        x: Tensor,
        activations: str | None = None,
        batch_invariant: bool = False,
        *,
        token_ids: Tensor | None = None,
        ids: Tensor | None = None,
        padding: Tensor | None = None,
        lora: Lora[Tensor] | None = None,
    ) -> Tensor:
        """As `moe_block`, with `x` [..., H], `token_ids` and `padding` [...] and `ids` [..., k]."""
        rows, block, token_ids = _rows(x), self._adapted(), _flatten("token_ids", token_ids, x)
        activations = self.activations if activations is None else activations
        batch_invariant = self.batch_invariant or batch_invariant
        if ids is not None:
            check_tensor("ids", ids)
            ids = flatten_ids(ids, x.shape, block.router.top_k)
        if self.steering is not None:
            ids = eager_if(True, self.steering.choose)(rows, x.shape, block.router, token_ids, ids)
        if ids is not None:
            block, token_ids = REPLAYER.fix_block(rows, block, token_ids, ids)
        lora = self.lora if lora is None else lora
        padded = _flatten("padding", padding, x)
        options = activations, batch_invariant, token_ids, padded, lora
        if self.tensor_group is None:
            return self._run(rows, block, *options).view_as(x)
        if lora is not None:
            raise ValueError("lora cannot go with a tensor_group")
        summing = _follow(self.tensor_group), batch_invariant
        rows, block = _tensor_parallel.enter(rows, block, *summing)
        y = self._run(rows, block, *options)
        return _tensor_parallel.leave(y, rows, padded, *summing).view(x.shape)

    def _adapted(self) -> Any:
        """The block that a call runs."""
        return self._tree()

    def _run(
        self,
        x: Tensor,
        block: Block[Tensor],
        activations: str | None,
        batch_invariant: bool,
        token_ids: Tensor | None,
        padding: Tensor | None,
        lora: Lora[Tensor] | None,
    ) -> Tensor:
        if self.group is None and padding is None:
            return _layer.moe_block(call, x, block, activations, batch_invariant, token_ids, lora)
        settings = activations, batch_invariant, self.max_tokens, padding, self._buffer
        options = _parallel.block_options(self.group, self.mode, *settings)
        assert options is not None
        run = eager_if(self.mode == "high_throughput", _parallel.moe_block)
        return run(call, Group(self.find_group(), x), x, block, padding, options, token_ids, lora)

    def requantize(
        self,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        scales: float | tuple[Any, Any, Any] | None = None,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """Overwrites the routed experts in place, so captured graphs stay valid.

        The arguments are those of `quantize_experts`. The format and the group size stay. Without
        `scales`, so does each scale whose weights lie on its grid.
        """
        experts = self.block.experts
        with torch.no_grad():
            biases = gate_bias, up_bias, down_bias
            new = _requantizing.quantize_like(FRONTEND, experts, (gate, up, down), biases, scales)
        _overwrite(experts, new)

    def extra_repr(self) -> str:
        return f"top_k={self.block.router.top_k}, experts={self.block.experts}"


class Linear(_PackedModule):
    """`linear` as a module, for the quantized dense layers of `from_pretrained`."""

    dense_activations: str | None = None

    def __init__(self, weight: Weight[Tensor]) -> None:
        super().__init__(weight)
        self.in_features, self.out_features = weight.in_features, weight.out_features

    def forward(self, x: Tensor) -> Tensor:
        y = _layer.linear(
            call, _rows(x), self._tree(), self.batch_invariant, self.dense_activations
        )
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return str(self._tree())
