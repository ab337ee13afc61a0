"""What `python -m bench.functions` times. A row is written once, for both frameworks."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import twinmoe.torch as tm
from bench.suites.cases import CASES, Case, least_us

# The public functions that need several ranks or a whole model, and the command that times each.
ELSEWHERE = {
    **dict.fromkeys(("dispatch", "combine", "expert_parallel_moe", "fused_buffer"), "bench.ranks"),
    **dict.fromkeys(("from_pretrained", "load_blocks"), "bench.loading"),
}
ROUTERS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "qwen3": (128, 2048, {"top_k": 8}),
    "qwen3-next": (512, 2048, {"top_k": 10}),
    "deepseek": (256, 7168, {"top_k": 8, "scoring": "sigmoid", "num_groups": 8, "top_groups": 4}),
}
SCHEMES = (
    *(("int4", size) for size in (32, 128, None)),
    *(("int4_asym", 128), ("int8", 128), ("fp8", None), ("fp8_block", 128), ("fp8_tensor", None)),
    *(("nvfp4", 16), ("mxfp4", 32)),
)
SHARE = 8  # ranks, of which one is timed


class Call(NamedTuple):
    """
    Attributes:
        function: takes `twinmoe.torch` or `twinmoe.jax`, and then the arguments.
        arguments: torch's. A `MoeBlock` or a state stands for the other framework's too.
        floor_us: see `least_us`.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    floor_us: float | None = None


class Row(NamedTuple):
    """
    Attributes:
        make: gives a call at one of `sizes`, on new inputs each time.
        sizes: tokens, or experts if `converts`.
        converts: whether it takes weights, which are too large for L2 to serve a second call.
        compiles: whether it can be compiled or captured.
    """

    name: str
    make: Callable[[int], Call]
    sizes: tuple[int, ...]
    converts: bool = False
    compiles: bool = True


def _bytes(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(trees) if isinstance(leaf, Tensor))


def _stages(tm: Any, x: Any, experts: Any, ids: Any, weights: Any, rows: Any) -> Any:
    grouped, counts, slots = tm.group_tokens(x, ids, experts.num_experts)
    gate_up = tm.grouped_matmul(grouped, experts, counts, "gate_up")
    activated = tm.masked_silu_mul(gate_up[None], rows)[0]
    return tm.combine_tokens(tm.grouped_matmul(activated, experts, counts, "down"), slots, weights)


def _save(tm: Any, block: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        tm.save_block(block, Path(folder, "block"))


def _named(name: str, *options: Any, **keywords: Any) -> Callable[..., Any]:
    return lambda tm, *arguments: getattr(tm, name)(*arguments, *options, **keywords)


@dataclass
class Suite:
    """Rows on the shape of `layer`, whose weights are made once, when a row first needs them."""

    device: str
    folder: Path
    layer: Case = CASES["qwen3-30b-int4"]
    dense: tuple[int, int] = 6144, 4096

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def full(self, count: int, value: int) -> Tensor:
        return torch.full((count,), value, dtype=torch.int32, device=self.device)

    @cached_property
    def plain(self) -> list[Tensor]:
        count, sides = self.layer.experts, (self.layer.intermediate, self.layer.hidden)
        return [self.normal(count, *each).div_(50) for each in (sides, sides, sides[::-1])]

    @cached_property
    def experts(self) -> tm.Experts[Tensor]:
        return self.quantized(self.layer.experts, self.layer.format, self.layer.group_size)

    def quantized(self, count: int, format: str, size: int | None) -> tm.Experts[Tensor]:
        gate, up, down = (weight[:count] for weight in self.plain)
        return tm.quantize_experts(gate, up, down, format, size)

    def block_of(self, experts: tm.Experts[Tensor]) -> tm.Block[Tensor]:
        weight = self.normal(experts.num_experts, self.layer.hidden) / 50
        router = tm.Router(weight=weight, top_k=min(self.layer.top_k, experts.num_experts))
        return tm.Block(router=router, experts=experts)

    def tokens(self, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """x, ids and weights."""
        scores = torch.rand(count, self.layer.experts, device=self.device)
        weights, ids = scores.topk(self.layer.top_k)
        return self.normal(count, self.layer.hidden), ids.int(), weights

    def route(self, model: str, kind: str, tokens: int) -> Call:
        experts, hidden, options = ROUTERS[model]
        x, floor = (
            self.normal(tokens, hidden),
            least_us(2 * (tokens + experts) * hidden, tokens * experts * hidden),
        )
        weight = self.normal(experts, hidden, dtype=torch.float32) / hidden**0.5
        if kind == "matmul":
            return Call(lambda _, x, weight: x @ weight.T, (x, weight.bfloat16()), floor)
        bias = torch.zeros(experts, device=self.device) if "scoring" in options else None
        router = tm.Router(weight=weight.to(getattr(torch, kind)), selection_bias=bias, **options)
        return Call(_named("route"), (x, router), floor)

    def routed(self, name: str, tokens: int) -> Call:
        (x, ids, weights), experts = self.tokens(tokens), self.experts
        floor = self.layer.expected_floor_us(tokens)
        if name == "moe":
            return Call(_named(name), (x, experts, ids, weights), floor)
        if name == "moe_block":
            return Call(_named(name), (x, self.block_of(experts)), floor)
        if name == "stages":
            return Call(_stages, (x, experts, ids, weights, self.full(1, ids.numel())), floor)
        grouped, counts, rows = tm.group_tokens(x, ids, self.layer.experts)
        moved = least_us(_bytes(x, grouped))
        if name == "group_tokens":
            return Call(_named(name, self.layer.experts), (x, ids), moved)
        if name == "combine_tokens":
            return Call(_named(name), (grouped, rows, weights), moved)
        if name == "moe_batched":
            batches = self.normal(self.layer.experts, max(int(counts.max()), 64), self.layer.hidden)
            return Call(_named(name), (batches, experts, counts), floor)
        if name == "gate_up":
            return Call(_named("grouped_matmul", name), (grouped, experts, counts), floor * 2 / 3)
        activated = self.normal(len(grouped), self.layer.intermediate)
        return Call(_named("grouped_matmul", name), (activated, experts, counts), floor / 3)

    def share(self, kind: str, tokens: int) -> Call:
        """A rank's experts, on tokens that chose among all, or "alone" on the same rows."""
        x, ids, weights = self.tokens(tokens)
        count = max(self.layer.experts // SHARE, 1)
        first = count * int(torch.randint(SHARE, ()))  # so that L2 does not serve the weights
        experts = tree_map_only(Tensor, lambda array: array[first : first + count], self.experts)
        own, floor = ids < count, self.layer.expected_floor_us(tokens) / SHARE
        if kind == "alone":
            rows = x[own.nonzero()[:, 0]], experts, ids[own][:, None], weights[own][:, None]
            return Call(_named("moe"), rows, floor)
        if kind != "expert_map":
            moe = _named("moe", expected_share=None if kind == "-1" else 1 / SHARE)
            return Call(moe, (x, experts, ids.where(own, -1), weights), floor)
        all_ids = torch.arange(self.layer.experts, dtype=torch.int32, device=self.device)
        arguments = x, experts, ids, weights, all_ids.where(all_ids < count, -1)
        return Call(lambda tm, *given: tm.moe(*given[:-1], expert_map=given[-1]), arguments, floor)

    def zero_points(self, format: str, size: int, tokens: int) -> Call:
        x, ids, weights = self.tokens(tokens)
        experts = self.quantized(self.layer.experts, format, size)
        return Call(_named("moe"), (x, experts, ids, weights), self.layer.expected_floor_us(tokens))

    def linear(self, format: str, size: int | None, rows: int) -> Call:
        x, plain = self.normal(rows, self.dense[1]), self.normal(*self.dense)
        weight = plain if format == "matmul" else tm.quantize_weight(plain, format, size)
        floor = least_us(_bytes(x, weight) + 2 * rows * len(plain), rows * plain.numel())
        function = (lambda _, x, weight: x @ weight.T) if format == "matmul" else _named("linear")
        return Call(function, (x, weight), floor)

    def activations(self, name: str, rows: int) -> Call:
        x = self.normal(1, rows, 2 * self.layer.hidden)
        arguments: tuple[Tensor, ...] = (x,) if "nvfp4" in name else (x, self.full(1, rows))
        if name == "nvfp4_dequantize":
            arguments = tm.nvfp4_quantize(x)
        return Call(
            _named(name), arguments, least_us(_bytes(arguments, getattr(tm, name)(*arguments)))
        )

    def convert(self, name: str, format: str, size: int | None, count: int) -> Call:
        experts, plain = self.quantized(count, format, size), [w[:count] for w in self.plain]
        floor = least_us(_bytes(experts, plain))
        if name == "quantize_experts":
            return Call(_named(name, format, size), tuple(plain), floor)
        if name == "quantize_weight":
            return Call(_named(name, format, size), (plain[0].flatten(0, 1)[: 2**16],))
        if name == "dequantize":
            return Call(_named(name), (experts,), least_us(_bytes(experts) + 2 * _bytes(plain)))
        if name == "unpack_experts":
            return Call(_named(name), (experts,), least_us(2 * _bytes(experts)))
        if name == "pack_experts":
            matrices = tm.unpack_experts(experts)
            return Call(_named(name, format, size), matrices, least_us(2 * _bytes(experts)))
        module = tm.MoeBlock(self.block_of(experts))
        if name == "requantize":
            new = [weight.flip(-1) for weight in plain]
            return Call(lambda _, module, *new: module.requantize(*new), (module, *new), floor)
        if name == "state_dict":
            return Call(lambda _, module: module.state_dict(), (module,))
        return Call(
            lambda _, module, state: module.load_state_dict(state), (module, module.state_dict())
        )

    def file(self, name: str, count: int) -> Call:
        block = self.block_of(self.quantized(count, self.layer.format, self.layer.group_size))
        if name == "save_block":
            return Call(_save, (block,))
        path = Path(tempfile.mkdtemp(dir=self.folder), "block")
        tm.save_block(block, path)
        which = {
            "load_block": 0,
            "load_weight": "model.layers.0.mlp.experts.0.up_proj",
            "load_tensor": "model.layers.0.mlp.gate.weight",
        }[name]
        return Call(_named(name, path, which, self.device), ())

    def list_rows(self) -> Iterator[Row]:
        tokens, counts = (1, 32, 512, 8192), (2, self.layer.experts)
        for model in ROUTERS:
            for kind in "matmul", "bfloat16", "float32":
                make = partial(self.route, model, kind)
                yield Row(f"route {model} {kind}", make, (1, 128, 512, 2048, 8192))
        for name in "moe", "moe_block", "moe_batched", "stages", "group_tokens", "combine_tokens":
            yield Row(name, partial(self.routed, name), tokens)
        for name in "gate_up", "down":
            yield Row(f"grouped_matmul {name}", partial(self.routed, name), tokens)
        for kind in "alone", "-1", "expected_share", "expert_map":
            yield Row(f"share {kind}", partial(self.share, kind), (32, 512, 8192))
        for format, size in ("int4", 32), ("int4_asym", 32), ("int4_asym", 128):
            make = partial(self.zero_points, format, size)
            yield Row(f"groups {format}/{size}", make, (1024, 4096, 16384))
        for format, size in ("matmul", 0), ("int4", 32), ("fp8_block", 128):
            name = f"linear {format}/{size}" if size else "linear matmul"
            yield Row(name, partial(self.linear, format, size), (1, 256, 1024, 8192))
        masked = "masked_silu_mul", "masked_quant", "masked_act_quant"
        for name in (*masked, "nvfp4_quantize", "nvfp4_dequantize"):
            yield Row(name, partial(self.activations, name), (1, 8192))
        usual = [(self.layer.format, self.layer.group_size)]
        for name, schemes in (
            *((name, SCHEMES) for name in ("quantize_experts", "requantize", "dequantize")),
            *((name, usual) for name in ("quantize_weight", "pack_experts", "unpack_experts")),
            *((name, usual) for name in ("state_dict", "load_state_dict")),
        ):
            for format, group in schemes:
                make = partial(self.convert, name, format, group)
                compiles = name not in ("requantize", "state_dict", "load_state_dict")
                yield Row(f"{name} {format}/{group or 'row'}", make, counts, True, compiles)
        for name in "save_block", "load_block", "load_weight", "load_tensor":
            yield Row(name, partial(self.file, name), counts, True, False)
