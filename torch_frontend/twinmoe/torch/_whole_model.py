"""Options, routing and new weights for all the packed modules of a model at once."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe import _whole_model
from twinmoe._checkpoints import updating as _updating
from twinmoe._specs import check_type
from twinmoe._weights.requantizing import check_steps, quantize_named
from twinmoe._weights.trees import by_name
from twinmoe._whole_model import Routing
from twinmoe.torch._arguments import spec_of
from twinmoe.torch._model_layers import PackedExperts
from twinmoe.torch._modules import MoeBlock
from twinmoe.torch._packed_module import _overwrite, _PackedModule
from twinmoe.torch._packing import FRONTEND
from twinmoe.torch._private import pytree as _pytree
from twinmoe.torch._replay import OUTSIDE, Steering


def _find(model: nn.Module, kind: Any) -> dict[str, Any]:
    check_type("model", model, nn.Module)
    return {name: each for name, each in model.named_modules() if isinstance(each, kind)}


def set_options(model: nn.Module, **options: Any) -> None:
    """Sets `activations`, `dense_activations` or `batch_invariant`, for calls that give none."""
    _whole_model.set_options(_find(model, _PackedModule).values(), options)


def _find_blocks(model: nn.Module) -> dict[str, MoeBlock]:
    for name in _find(model, PackedExperts):
        raise ValueError(f"{name} is routed by the model's own code, which twinmoe cannot steer")
    return _whole_model.order_layers(_find(model, MoeBlock))


@contextmanager
def _steer(block: MoeBlock, **fields: Any) -> Iterator[None]:
    """Recording and replaying nest, in either order."""
    outer = block.steering
    steering = block.steering = outer or Steering()
    if any(getattr(steering, name) is not None for name in fields):
        raise RuntimeError("record_routing and replay_routing cannot be nested in themselves")
    try:
        vars(steering).update(fields)
        yield
    finally:
        vars(steering).update(dict.fromkeys(fields))
        block.steering = outer


@contextmanager
def record_routing(model: nn.Module) -> Iterator[Routing[Tensor]]:
    """Records the experts that tokens take in every `MoeBlock`, as the result's `ids`."""
    blocks, routing = _find_blocks(model), Routing[Tensor]()
    calls: dict[str, list[Tensor]] = {name: [] for name in blocks}
    with ExitStack() as stack:
        for name, block in blocks.items():
            stack.enter_context(_steer(block, recorded=calls[name]))
        yield routing
    routing._finish(lambda parts, axis: torch.cat([p.to(parts[0]) for p in parts], axis), calls)


@contextmanager
def _refusing_late_backward(model: nn.Module, blocks: Iterable[str]) -> Iterator[None]:
    """Under reentrant checkpointing a block's output has no gradient, but its parents' have."""
    ended = False

    def check(_: Tensor) -> None:
        if ended:
            raise RuntimeError(OUTSIDE)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def watch(_: nn.Module, __: object, outputs: object) -> None:
        for output in _pytree.tree_leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn:
                output.register_hook(check)  # type: ignore[no-untyped-call]

    paths = [name.split(".") for name in blocks]
    with ExitStack() as hooks:
        for name in {".".join(path[:end]) for path in paths for end in range(len(path) + 1)}:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(watch))
        try:
            yield
        finally:
            ended = True


@contextmanager
def replay_routing(model: nn.Module, ids: Tensor) -> Iterator[None]:
    """Each call of the model within takes the experts `ids` [..., layers, k], as recorded."""
    blocks, spec = _find_blocks(model), spec_of("ids", ids)
    largest = int(ids.long().max()) if ids.numel() else 0
    _whole_model.check_replayed(spec, largest, [each.block.router for each in blocks.values()])
    with ExitStack() as stack:
        stack.enter_context(_refusing_late_backward(model, blocks))
        for block, own in zip(blocks.values(), ids.unbind(-2), strict=True):
            own = own.to(block.block.router.weight.device, torch.int32, copy=True)
            stack.enter_context(_steer(block, replayed=own))
            vars(block.steering)["calls"] = 0
        yield
        for name, block in blocks.items():
            _whole_model.check_ran(name, vars(block.steering)["calls"], "replay_routing")


def _keep(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor.to(like.device, copy=True, memory_format=torch.contiguous_format)


def _quantize(scales: float | None, like: Any, arrays: Mapping[str, Tensor], stacked: int) -> Any:
    return quantize_named(FRONTEND, scales, like, arrays)


def _write(held: Mapping[str, Tensor], arrays: Mapping[str, Tensor]) -> None:
    _overwrite(tuple(held[name] for name in arrays), tuple(arrays.values()))


def _without_peft(name: str) -> str:
    """As it was before peft wrapped any module."""
    return name.replace(".base_layer", "")


def _describe_packed(name: str, module: Any) -> _updating.Module:
    tree, names = module._tree(), [name, _without_peft(name), getattr(module, "stored_name", name)]
    if isinstance(module, PackedExperts):  # which a block would hold
        names = [each.rpartition(".")[0] for each in names]
    described = _updating.Module(dict.fromkeys(names), tree, partial(_write, by_name(tree)))
    stacks = getattr(module, "stacks", None)
    described = described._replace(stacking=stacks.stacking) if stacks else described
    if getattr(module, "group", None) is None:
        return described
    count = stacks.num_experts if stacks else len(tree.router.weight)
    return described._replace(share=(module.list_held(count), count))


def _list_modules(model: nn.Module) -> Iterator[_updating.Module]:
    check_type("model", model, nn.Module)
    stored = getattr(getattr(model, "_origin", None), "renamed", {})
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, _PackedModule):
            yield _describe_packed(name, module)
            continue
        own = dict(module.named_parameters(name, False, False))
        for key, tensor in (own | dict(module.named_buffers(name, False, False))).items():
            plain = _without_peft(key)
            names = dict.fromkeys([key, plain, stored.get(plain, plain)])
            yield _updating.Module(names, tensor, partial(_write, {"": tensor}))


def update_weights(
    model: nn.Module,
    weights: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
    *,
    scales: float | None = None,
) -> None:
    """Writes plain weights into the model in place, and quantizes those that it holds packed.

    They have the names of the plain transformers model, or of its checkpoint. `scales` is a number,
    as in `quantize_experts`.
    """
    modules = list(_list_modules(model))
    check_steps((module.tree for module in modules), scales)
    frontend = _updating.Frontend(spec_of, _keep, torch.stack, partial(_quantize, scales))
    with torch.no_grad():
        _updating.update_weights(frontend, modules, weights)
