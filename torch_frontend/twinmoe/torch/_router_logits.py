"""`output_router_logits` for a model whose routers run within `moe_block`, which keeps no logits.

They are computed again once the decoder has run. Within its layers that would be one more step for
activation checkpointing to repeat, at a time when nothing says any longer that it is wanted.
"""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from twinmoe.torch._model_layers import ModelBlock
from twinmoe.torch._modules import MoeBlock, _rows


def _list_blocks(decoder: nn.Module) -> list[ModelBlock]:
    """transformers leaves out those that route by a table."""
    blocks = (module for module in decoder.modules() if isinstance(module, ModelBlock))
    return [each for each in blocks if each.block.router.table is None]


def _is_wanted(decoder: Any, kwargs: dict[str, Any]) -> bool:
    wanted = kwargs.get("output_router_logits")
    return bool(
        getattr(decoder.config, "output_router_logits", False) if wanted is None else wanted
    )


def _begin(decoder: nn.Module, _: object, kwargs: dict[str, Any]) -> None:
    if _is_wanted(decoder, kwargs):
        for name, module in decoder.named_modules():
            if isinstance(module, MoeBlock) and not isinstance(module, ModelBlock):
                raise ValueError(f"output_router_logits is not supported: {name} was replaced")
        for block in _list_blocks(decoder):
            block.inputs = []


def _find_logits(block: ModelBlock, x: Tensor) -> Tensor:
    router, rows = block._adapted().router, _rows(x)
    bias = None if router.bias is None else router.bias.to(rows.dtype)
    return torch.nn.functional.linear(rows, router.weight.to(rows.dtype), bias)


def _end(decoder: nn.Module, _: object, kwargs: dict[str, Any], output: Any) -> None:
    if not _is_wanted(decoder, kwargs):
        return
    inputs = [(block, x) for block in _list_blocks(decoder) for x in block.inputs or ()]
    for block in _list_blocks(decoder):
        block.inputs = None
    if output is None:  # the call has raised
        return
    if not hasattr(output, "router_logits"):
        raise ValueError(
            f"output_router_logits is not supported: a {type(output).__name__} cannot hold them"
        )
    output["router_logits"] = tuple(_find_logits(block, x) for block, x in inputs)


def defer_router_logits(kind: Any, config: Any, overrides: Collection[str]) -> bool:
    """Spares inference a checkpoint's own setting. Gives whether training is to have it."""
    if "output_router_logits" in overrides or not getattr(config, "output_router_logits", False):
        return False
    config.output_router_logits = False
    return "output_router_logits" in inspect.signature(kind.forward).parameters


def provide_router_logits(decoder: nn.Module) -> None:
    if _list_blocks(decoder):
        decoder.register_forward_pre_hook(_begin, with_kwargs=True)
        decoder.register_forward_hook(_end, with_kwargs=True, always_call=True)
