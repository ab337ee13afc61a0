"""`MoeBlock` and `Linear`: the layers as torch.nn.Modules."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from twinmoe import _expert_parallel as _parallel
from twinmoe._functional import layer as _layer
from twinmoe._functional.replay import flatten_ids
from twinmoe._host import Host
from twinmoe._specs import check_type
from twinmoe._weights import Block, Lora, Weight
from twinmoe._weights import requantizing as _requantizing
from twinmoe._weights import state as _state
from twinmoe._weights.formats import ceil_div
from twinmoe._weights.mixed import sign_again
from twinmoe._weights.trees import by_name
from twinmoe.torch import _tensor_parallel
from twinmoe.torch._arguments import check_tensor
from twinmoe.torch._binding import call
from twinmoe.torch._group import Group, GroupName, eager_if
from twinmoe.torch._load import from_numpy
from twinmoe.torch._packed_module import _is_refused, _overwrite, _PackedModule, loading_strictly
from twinmoe.torch._packing import FRONTEND
from twinmoe.torch._replay import REPLAYER, Steering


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
