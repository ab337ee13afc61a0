"""torch.nn.Modules that hold packed weights."""

import copy
from collections.abc import Callable, Collection
from operator import is_
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils import _pytree
from twinmoe import _layer, _requantizing, _state
from twinmoe._host import Host
from twinmoe._loading import map_arrays
from twinmoe._specs import check_type
from twinmoe._weights import Block, Weight
from twinmoe.torch._arguments import check_tensor, describe_all, spec_of
from twinmoe.torch._binding import call
from twinmoe.torch._load import from_numpy, to_numpy


def _rows(x: Tensor) -> Tensor:
    check_tensor("x", x)
    # As for torch's own layers. Under autocast a residual of two 16-bit types becomes float32.
    if x.dtype == torch.float32 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return x.flatten(end_dim=-2) if x.ndim > 1 else x[None]


def _overwrite(old: Any, new: Any) -> None:
    with torch.inference_mode():  # which may write to tensors made inside it or outside
        map_arrays(Tensor.copy_, old, new)


class _PackedModule(torch.nn.Module):
    """Keeps a tree's tensors as buffers. They keep their dtypes, and are saved unpacked."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        for name, tensor in _state.by_name(tree).items():
            check_tensor(name, tensor)
            self.register_buffer(name.replace(".", "_"), tensor, persistent=False)
        self._names = [name.replace(".", "_") for name in _state.by_name(tree)]
        self._structure = _pytree.tree_structure(tree)
        self._built: tuple[list[Any], Any] | None = None

    def _tree(self) -> Any:
        leaves = [self._buffers[name] for name in self._names]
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
        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self

    def _specs(self) -> Any:
        return _state.map_named(spec_of, self._tree())

    def _is_meta(self) -> bool:
        return any(tensor.is_meta for tensor in self.buffers())

    def _unpack(self) -> dict[str, Host]:
        return _state.to_state(map_arrays(to_numpy, self._tree()))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        described = _state.describe_state(self._specs())
        # An entry that is missing does not say whether it ever existed.
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["unordered"] = [n for n in _state.order_names(described) if n not in described]
        if self._is_meta():
            for name, (shape, dtype) in described.items():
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
        names = _state.describe_state(self._specs())
        unexpected_keys += [key for key in others if key.removeprefix(prefix) not in names]
        missing_keys += [prefix + name for name in names if prefix + name not in state_dict]
        read = *names, *_state.order_names(names)
        given = {name: state_dict[prefix + name] for name in read if prefix + name in state_dict}
        try:
            if given:
                self._restore(given, prefix, names, local_metadata)
        except (TypeError, ValueError) as error:
            error_msgs.append(str(error))

    def _restore(
        self,
        given: dict[str, Tensor],
        prefix: str,
        names: Collection[str],
        metadata: dict[str, Any],
    ) -> None:
        whole, assign = given.keys() >= set(names), metadata.get("assign_to_params_buffers", False)
        for name, tensor in given.items():
            check_tensor(prefix + name, tensor)
        if self._is_meta() and not (whole and assign):
            raise ValueError("a module on the meta device needs a whole state, and assign=True")
        specs, state = self._specs(), {name: to_numpy(tensor) for name, tensor in given.items()}
        _state.check_state(specs, state, prefix)
        present = {} if whole else self._unpack()
        _state.check_orders(names, state, present, metadata.get("unordered", ()), prefix)
        packed = _state.from_state(specs, present | state)
        tree = map_arrays(from_numpy, packed)
        if not assign:
            _overwrite(self._tree(), tree)
            return
        device = [*given.values()][-1].device
        for name, tensor in zip(self._names, _pytree.tree_leaves(tree), strict=True):
            setattr(self, name, tensor.to(device, copy=True))
        self._built = None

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


class MoeBlock(_PackedModule):
    """`moe_block` as a module. It shares the tensors of `block`.

    A dtype cast leaves the weights as they are: the output takes the dtype of the input.
    `state_dict()` gives unpacked copies on the CPU, and `load_state_dict` writes in place.
    """

    def __init__(self, block: Block[Tensor]) -> None:
        check_type("block", block, Block)
        super().__init__(block)

    @property
    def block(self) -> Block[Tensor]:
        """The module's own tensors, for the functions that take a block or its parts."""
        block: Block[Tensor] = self._tree()
        return block

    def forward(
        self, x: Tensor, activations: str | None = None, batch_invariant: bool = False
    ) -> Tensor:
        """`x` is [..., H]. The options are those of `moe`."""
        y = _layer.moe_block(call, _rows(x), self._tree(), activations, batch_invariant)
        return y.view(x.shape)

    def requantize(
        self,
        gate: Tensor | None,
        up: Tensor,
        down: Tensor,
        *,
        gate_bias: Tensor | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> None:
        """Overwrites the routed experts in place, so captured graphs stay valid.

        The arguments are those of `quantize_experts`. The format and the group size stay.
        """
        experts = self.block.experts
        with torch.no_grad():
            new = _requantizing.quantize_like(
                call,
                describe_all,
                lambda array: from_numpy(array).to(up.device),
                lambda tensor, dtype: tensor.to(getattr(torch, dtype)),
                experts,
                (gate, up, down),
                (gate_bias, up_bias, down_bias),
            )
        _overwrite(experts, new)

    def extra_repr(self) -> str:
        return f"top_k={self.block.router.top_k}, experts={self.block.experts}"


class Linear(_PackedModule):
    """`linear` as a module, for the quantized dense layers of `from_pretrained`."""

    def __init__(self, weight: Weight[Tensor]) -> None:
        super().__init__(weight)
        self.in_features, self.out_features = weight.in_features, weight.out_features

    def forward(self, x: Tensor) -> Tensor:
        y = _layer.linear(call, _rows(x), self._tree(), False)
        return y.view(*x.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return str(self._tree())
