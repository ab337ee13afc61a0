"""What all modules of packed weights share: holding, moving, saving and loading their tensors."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from operator import is_
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

import torch
from torch import Tensor
from twinmoe._host import Host
from twinmoe._interrupts import run_to_the_end
from twinmoe._weights import Block
from twinmoe._weights import identity as _identity
from twinmoe._weights import state as _state
from twinmoe._weights.packing import Stored
from twinmoe._weights.trees import by_name, map_arrays, map_named
from twinmoe.torch._arguments import check_tensor, spec_of
from twinmoe.torch._binding import call
from twinmoe.torch._data_parallel import broadcast_once
from twinmoe.torch._load import from_numpy, to_numpy
from twinmoe.torch._private import pytree as _pytree
from twinmoe.torch._stand_ins import only_adapters_are_wanted

Made = TypeVar("Made")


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
