"""A layer's forward and backward pass in torch: twinmoe's, and two on `torch._grouped_mm`.

The baselines do what autograd would not. Both directions move rows by gathers alone, only the
values before the activation are saved, and each pass is one graph, compiled once for all batches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import twinmoe.torch as tm
from bench.suites.cases import Case
from bench.suites.workload import DISTINCT, Batch, Dense, relative_distance, run_expert

Step = Callable[[Batch, Tensor], tuple[Tensor, ...]]  # to y, and the gradients of x and the weights
LORA_RANK = 16


class Plain(NamedTuple):
    """[E, N, K] weights in bfloat16, or with `scales` their 4-bit codes in words."""

    values: Tensor
    scales: Tensor | None
    bias: Tensor | None

    def expand(self) -> Tensor:
        if self.scales is None:
            return self.values
        shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=self.values.device)
        codes = self.values.view(torch.int32)[..., None] >> shifts & 15
        grouped = codes.view(*self.scales.shape, -1)
        if self.scales.is_floating_point():
            weights = (grouped - 8) * self.scales[..., None].float()
        else:  # E2M1 codes, moved into the bits of a float16, and E8M0 scales
            halves = ((grouped & 8) << 12 | (grouped & 7) << 9).short().view(torch.float16)
            weights = halves.float() * (self.scales[..., None].float() + 14 - 127).exp2()
        return weights.bfloat16().flatten(2)


def make_plain(experts: tm.Experts[Tensor], resident: bool) -> list[Plain]:
    """Gate and up as one matrix, and down."""
    gate, up, down = tm.unpack_experts(experts)
    matrices = []
    for parts in (gate, up), (down,):
        arrays = ([getattr(part, name) for part in parts] for name in ("codes", "scales", "bias"))
        plain = Plain(*(None if each[0] is None else torch.cat(each, 1) for each in arrays))  # type: ignore[arg-type]
        if resident:
            scales: Any = plain.scales
            each = (
                Plain(c[None], s[None], None) for c, s in zip(plain.values, scales, strict=True)
            )
            plain = Plain(torch.cat([one.expand() for one in each]), None, plain.bias)
        matrices.append(plain)
    return matrices


def activate(case: Case, both: Tensor) -> Tensor:
    gate, up = both.float().chunk(2, 1)
    if case.clamp is None:
        return torch.nn.functional.silu(gate) * up
    gate, up = gate.clamp(max=case.clamp), up.clamp(-case.clamp, case.clamp)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def _forward(case: Case, up: Plain, down: Plain, x: Tensor, ids: Tensor, weights: Tensor) -> Any:
    experts, slots = ids.flatten().sort()
    ends = torch.searchsorted(
        experts, torch.arange(case.experts, device=x.device), right=True
    ).int()
    rows = torch.empty_like(slots).scatter(0, slots, torch.arange(len(slots), device=x.device))
    both = torch._grouped_mm(x[slots // case.top_k], up.expand().mT, ends)
    both = both if up.bias is None else both + up.bias[experts]
    outputs = torch._grouped_mm(activate(case, both).bfloat16(), down.expand().mT, ends)
    outputs = outputs[rows].view(*ids.shape, -1).float()
    outputs = outputs if down.bias is None else outputs + down.bias[ids]
    return (outputs * weights[..., None]).sum(1).bfloat16(), (both, experts, slots, rows, ends)


def _backward(case: Case, up: Plain, down: Plain, dy: Tensor, weights: Tensor, saved: Any) -> Any:
    both, experts, slots, rows, ends = saved
    dy_rows = dy[slots // case.top_k]
    d_inputs = torch._grouped_mm(dy_rows, down.expand(), ends).float()
    inputs, pull = torch.func.vjp(lambda both: activate(case, both), both)[:2]
    d_weights = (d_inputs * inputs).sum(1)
    if down.bias is not None:
        d_weights = d_weights + (dy_rows.float() * down.bias[experts]).sum(1)
    (d_both,) = pull(d_inputs * weights.flatten()[slots, None])
    dx = torch._grouped_mm(d_both, up.expand(), ends)[rows].view(*weights.shape, -1)
    return dx.float().sum(1).bfloat16(), d_weights[rows].view_as(weights)


def grouped_mm(case: Case, experts: tm.Experts[Tensor], resident: bool, compiled: bool) -> Step:
    """On weights that are `resident` in bfloat16, or else expanded anew in each pass."""
    up, down = make_plain(experts, resident)
    torch.compiler.reset()
    forward, backward = (
        torch.compile(function, fullgraph=True, disable=not compiled)
        for function in (_forward, _backward)
    )

    def step(batch: Batch, dy: Tensor) -> tuple[Tensor, ...]:
        for array in *batch, dy:
            torch._dynamo.maybe_mark_dynamic(array, 0)
        y, saved = forward(case, up, down, *batch)
        for array in saved[:-1]:
            torch._dynamo.maybe_mark_dynamic(array, 0)
        return y, *backward(case, up, down, dy, batch.weights, saved)

    return step


def make_lora(case: Case, device: str) -> tm.Lora[Tensor]:
    def draw(*shape: int) -> Tensor:
        values = torch.randn(case.experts, *shape, device=device, dtype=torch.bfloat16)
        return values.mul_(0.01).requires_grad_()

    sizes, arrays = (case.hidden, case.intermediate), dict[str, Any]()
    for name, (inputs, outputs) in ("gate", sizes), ("up", sizes), ("down", sizes[::-1]):
        arrays |= {f"{name}_a": draw(LORA_RANK, inputs), f"{name}_b": draw(outputs, LORA_RANK)}
    return tm.Lora(**arrays)


def twinmoe(experts: tm.Experts[Tensor], lora: tm.Lora[Tensor] | None = None) -> Step:
    adapters = [] if lora is None else [array for array in lora.arrays() if array is not None]

    def step(batch: Batch, dy: Tensor) -> tuple[Tensor, ...]:
        x, weights = (array.detach().requires_grad_() for array in (batch.x, batch.weights))
        y = tm.moe(x, experts, batch.ids, weights, lora=lora)
        return y.detach(), *torch.autograd.grad(y, [x, weights, *adapters], dy)

    return step


def saved_bytes(experts: tm.Experts[Tensor], batch: Batch) -> int:
    """What autograd keeps of a call, beside the experts and the routing."""
    sizes = {}

    def note(array: Tensor) -> Tensor:
        sizes[array.data_ptr()] = array.nbytes
        return array

    with torch.autograd.graph.saved_tensors_hooks(note, lambda array: array):
        tm.moe(batch.x.detach().requires_grad_(), experts, batch.ids, batch.weights)
    given = {array.data_ptr() for array in tree_leaves((experts, *batch[1:])) if array is not None}
    return sum(size for address, size in sizes.items() if address not in given)


def gradient_error(experts: tm.Experts[Tensor], dense: Dense, batch: Batch, dy: Tensor) -> float:
    """The larger relative distance to float64, of the gradients of x and of the weights."""
    dense = tree_map_only(Tensor, Tensor.double, dense)
    x, weights = (array.double().requires_grad_() for array in (batch.x, batch.weights))
    for index in range(DISTINCT):
        share = (weights * (batch.ids % DISTINCT == index)).sum(1, keepdim=True)
        torch.autograd.backward(share * run_expert(x, dense, index), dy.double())
    wanted: Any = x.grad.float(), weights.grad.float()  # type: ignore[union-attr]
    return max(map(relative_distance, twinmoe(experts)(batch, dy)[1:], wanted))
