"""twinmoe, called from torch."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import twinmoe.torch as tm
from bench.contenders.layer import Layer, LinearLayer, MoeLayer
from bench.harness.timing import capture, queued_us
from bench.suites import linear_workload
from bench.suites.cases import Case, LinearCase, Settings
from bench.suites.workload import DISTINCT, Batch, Dense, dtype_of, make_extras, make_weights, tile
from twinmoe._checkpoints.experts import spread_over_banks
from twinmoe._weights import packing, quantizing
from twinmoe.torch._binding import call


def _projections(case: Case, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    gate_up, down = (w.dense().to(dtype_of(settings)) for w in make_weights(case, settings.device))
    gate, up = gate_up.chunk(2, dim=1)
    return gate, up, down


def _tiled(distinct: tm.Experts[Tensor], case: Case) -> tm.Experts[Tensor]:
    tiled = tree_map_only(Tensor, partial(tile, experts=case.experts), distinct)
    return cast(tm.Experts[Tensor], tiled)


def make_experts(case: Case, settings: Settings) -> tm.Experts[Tensor]:
    projections, extras = _projections(case, settings), make_extras(case, settings)._asdict()
    if case.format == "unquantized":
        biases = [extras.pop(f"{name}_bias") for name in ("gate", "up", "down")]
        gate, up, down = (
            tm.QuantizedMatrix(weight.contiguous(), None, bias=bias)
            for weight, bias in zip(projections, biases, strict=True)
        )
        return _tiled(tm.pack_experts(gate, up, down, case.format, **extras), case)
    distinct = tm.quantize_experts(*projections, case.format, case.group_size, **extras)
    return _tiled(distinct, case)


def make_act_order_experts(
    case: Case, settings: Settings, apart: bool = False
) -> tm.Experts[Tensor]:
    """The same codes and scales, but each expert's groups are random sets of columns.

    Gate and up share theirs, as in real checkpoints, unless `apart`.
    """
    random = np.random.default_rng(0)

    def random_order(columns: int) -> Tensor:
        orders = [
            spread_over_banks(random.permutation(columns), case.group_size) for _ in range(DISTINCT)
        ]
        return torch.tensor(np.array(orders)[:, None], dtype=torch.int32, device=settings.device)

    gate, up, down = (
        quantizing.quantize_together(
            call, [packing.Stored(weight)], packing.Form(case.format, case.group_size)
        )[0]
        for weight in _projections(case, settings)
    )
    distinct = packing.pack_experts(
        call,
        gate._replace(order=torch.cat([random_order(case.hidden) for _ in range(1 + apart)], 1)),
        up,
        down._replace(order=random_order(case.intermediate)),
        format=case.format,
        group_size=case.group_size,
        hidden_size=case.hidden,
        intermediate_size=case.intermediate,
    )
    return _tiled(distinct, case)


def dense_of(experts: tm.Experts[Tensor], case: Case, settings: Settings) -> Dense:
    distinct: tm.Experts[Tensor] = tree_map_only(Tensor, lambda leaf: leaf[:DISTINCT], experts)
    gate, up, down = tm.dequantize(distinct)
    assert gate is not None
    return Dense(torch.cat([gate, up], dim=1), down, make_extras(case, settings))


def _layer(experts: tm.Experts[Tensor], case: Case, settings: Settings) -> MoeLayer:
    options = settings.activations, settings.batch_invariant

    def run(batch: Batch) -> Tensor:
        return tm.moe(batch.x, experts, batch.ids, batch.weights, *options)

    return Layer(run, partial(dense_of, experts, case, settings))


def build(case: Case, settings: Settings) -> MoeLayer:
    return _layer(make_experts(case, settings), case, settings)


def queued(case: Case, settings: Settings) -> MoeLayer:
    """On JAX's clock."""
    layer = build(case, settings)

    def clock(batches: list[Batch]) -> float:
        return queued_us(capture(layer.run, batches).replay, torch.cuda.synchronize, len(batches))

    return replace(layer, clock=clock)


def act_order(case: Case, settings: Settings) -> MoeLayer:
    return _layer(make_act_order_experts(case, settings), case, settings)


def act_order_apart(case: Case, settings: Settings) -> MoeLayer:
    return _layer(make_act_order_experts(case, settings, apart=True), case, settings)


def linear(case: LinearCase, settings: Settings) -> LinearLayer:
    dense = linear_workload.make_matrix(case, settings.device).dense()[0]
    weight = tm.quantize_weight(dense.to(dtype_of(settings)), case.format, case.group_size)
    copies = [tree_map_only(Tensor, Tensor.clone, weight) for _ in range(case.copies)]

    def run(batch: linear_workload.Batch) -> Tensor:
        return tm.linear(batch.x, copies[batch.copy], batch_invariant=settings.batch_invariant)

    return Layer(run, lambda: tm.dequantize(weight))
