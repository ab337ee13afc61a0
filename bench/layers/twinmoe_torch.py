"""twinmoe, called from torch."""

from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import twinmoe.torch as tm
from bench.cases import Case, Settings
from bench.layers import LacksFormat, Layer
from bench.workload import DISTINCT, Batch, Dense, dtype_of, make_weights, tile


def make_experts(case: Case, settings: Settings) -> tm.Experts[Tensor]:
    gate_up, down = (w.to(dtype_of(settings)) for w in make_weights(case, settings.device).dense())
    gate, up = (half.contiguous() for half in gate_up.chunk(2, dim=1))
    # The float formats fix their own group size, and so may not take one.
    group_sizes = [case.group_size] if case.format.startswith("int") else [case.group_size, None]
    refusals = []
    for group_size in group_sizes:
        try:
            distinct = tm.quantize_experts(gate, up, down, case.format, group_size)
        except ValueError as error:
            refusals.append(str(error))
        else:
            tiled = tree_map_only(Tensor, partial(tile, experts=case.experts), distinct)
            return cast(tm.Experts[Tensor], tiled)
    raise LacksFormat(refusals[0])


def dense_of(experts: tm.Experts[Tensor]) -> Dense:
    gate, up, down = tm.dequantize(tree_map_only(Tensor, lambda leaf: leaf[:DISTINCT], experts))
    return Dense(torch.cat([gate, up], dim=1), down)


def build(case: Case, settings: Settings) -> Layer:
    experts, invariant = make_experts(case, settings), settings.batch_invariant

    def run(batch: Batch) -> Tensor:
        return tm.moe(batch.x, experts, batch.ids, batch.weights, batch_invariant=invariant)

    return Layer(run, partial(dense_of, experts))
