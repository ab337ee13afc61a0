"""Times `moe_block` at each family's layer, against Qwen3's router and SiLU at the same sizes.

python -m bench.families
"""

import argparse
import statistics
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import twinmoe.torch as tm
from bench.harness import timing
from bench.harness.arguments import positive
from bench.harness.report import markdown
from bench.suites.workload import DISTINCT, tile
from twinmoe._checkpoints.families import FAMILIES

GROUP_SIZES = {"int4": 32, "fp8_block": 128, "mxfp4": 32}
VOCABULARY = 129280
ROUNDS = 5


class Layer(NamedTuple):
    """A model's sizes. `shared` is the shared expert's I, and the rest comes from its family."""

    family: str
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    shared: int = 0
    format: str = "int4"
    hidden_act: str | None = None
    hashed: bool = False


_DEEPSEEK_V4 = Layer("deepseek_v4", 256, 6, 4096, 2048, 2048, "mxfp4")
LAYERS = {
    "Qwen3-Next": Layer("qwen3_next", 512, 10, 2048, 512, 512),
    "Qwen3.5-35B": Layer("qwen3_5_moe", 256, 8, 2048, 512, 512),
    "GLM-4.7-Flash": Layer("glm4_moe_lite", 64, 4, 2048, 1536, 1536),
    "MiniMax-M2": Layer("minimax_m2", 256, 8, 3072, 1536, 0, "fp8_block"),
    "MiniMax-M3": Layer("minimax_m3_vl", 128, 4, 6144, 3072, 3072),
    "DeepSeek-V4": _DEEPSEEK_V4,
    "DeepSeek-V4-hashed": _DEEPSEEK_V4._replace(hashed=True),
    "Kimi-K2.5": Layer("kimi_k2", 384, 8, 7168, 2048, 2048),
    "Kimi-K3": Layer("kimi_linear", 896, 16, 3584, 3072, 0, "mxfp4", "situ"),  # at its latent width
    "Llama-4-Scout": Layer("llama4", 16, 1, 5120, 8192, 8192),
    "Gemma-4": Layer("gemma4", 128, 8, 2816, 704),
    "Nemotron-3-Nano": Layer("nemotron_h", 128, 6, 2688, 1856, 3712),
    "OLMoE": Layer("olmoe", 64, 8, 2048, 1024),
    "ERNIE-4.5-21B": Layer("ernie4_5_moe", 64, 6, 2560, 1536, 3072),
}


def make_blocks(layer: Layer, device: str) -> tuple[tm.Block[Tensor], tm.Block[Tensor]]:
    """The family's block and the known one, on the same weights unless only one has a gate."""
    family, generator = FAMILIES[layer.family], torch.Generator(device).manual_seed(0)
    count, hidden = layer.experts, layer.hidden

    def draw(*shape: int) -> Tensor:
        values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        return values.mul_(shape[-1] ** -0.5)

    @cache
    def make_experts(count: int, width: int, gated: bool) -> Any:
        up, down = draw(DISTINCT, width, hidden), draw(DISTINCT, hidden, width)
        options = layer.format, GROUP_SIZES[layer.format]
        gate, act = (-up.roll(1, 0), "silu") if gated else (None, "relu2")
        distinct = tm.quantize_experts(gate, up, down, *options, hidden_act=act)
        return tree_map_only(Tensor, partial(tile, experts=count), distinct)

    def make_block(router: tm.Router[Tensor], weight_inputs: bool, **options: Any) -> Any:
        gated = options["hidden_act"] != "relu2"
        experts = make_experts(count, layer.intermediate, gated)
        shared = replace(make_experts(1, layer.shared, gated), **options) if layer.shared else None
        experts = replace(experts, weight_inputs=weight_inputs, **options)
        return tm.Block(router=router, experts=experts, shared=shared, shared_gate=shared_gate)

    shared_gate = draw(1, hidden) if family.shared_gate else None
    known = tm.Router(weight=draw(count, hidden), top_k=layer.top_k)
    zeros, table = torch.zeros(count, device=device), None
    if layer.hashed:
        scores = torch.rand(VOCABULARY, count, generator=generator, device=device)
        table = scores.topk(layer.top_k).indices.int()
    own = replace(
        known,
        weight=known.weight.float() if family.input_norm else known.weight,
        scoring=family.scoring,
        selection_bias=zeros if family.selection_biases and table is None else None,
        expert_scales=zeros + 1 if family.expert_scales else None,
        table=table,
        renormalize=bool(family.renormalize),
    )
    hidden_act = layer.hidden_act or next(iter(family.activations.values()))
    clamp = float(family.clamp) or None
    return (
        make_block(own, family.weight_inputs, hidden_act=hidden_act, clamp=clamp),
        make_block(known, False, hidden_act="silu"),
    )


def time_blocks(blocks: Sequence[tm.Block[Tensor]], tokens: int) -> list[float]:
    """Microseconds a call of each, from graphs that are replayed in turns."""
    weight = blocks[0].router.weight
    calls, device = 2 if tokens > 32 else 4 if tokens > 1 else 16, weight.device
    xs = torch.randn(calls, tokens, weight.shape[1], device=device, dtype=torch.bfloat16)
    batches = list(zip(xs, torch.randint(VOCABULARY, xs.shape[:2], device=device), strict=True))

    def run(block: tm.Block[Tensor]) -> None:
        for x, token_ids in batches:
            tm.moe_block(x, block, token_ids=token_ids)

    if device.type == "cpu":
        return [timing.wall_us(partial(run, block), lambda: None, calls) for block in blocks]
    graphs = []
    for block in blocks:
        run(block)
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            graph.capture_begin()  # `torch.cuda.graph` would free the cached memory each time
            run(block)
            graph.capture_end()

    def sample(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        xs.float()  # so that the replay is queued before the clock starts
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(1e3 * start.elapsed_time(end) / calls)

    rounds = [[sample(graph) for graph in graphs] for _ in range(1 + ROUNDS)][1:]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main(argv: Sequence[str] | None = None) -> None:
    summary = str(__doc__).splitlines()[0]
    parser = argparse.ArgumentParser("python -m bench.families", description=summary)
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 32, 512, 4096])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(argv)
    lines = [["Tokens", *map(str, args.tokens)], ["---", *["---:"] * len(args.tokens)]]
    for name in args.layers:
        blocks = make_blocks(LAYERS[name], args.device)
        times = [time_blocks(blocks, tokens) for tokens in args.tokens]
        lines.append([name, *(f"{own:.1f} ({own / known - 1:+.1%})" for own, known in times)])
        del blocks
    print("Microseconds, and the change from Qwen3's router and SiLU, which has a gate:\n")
    print(markdown(lines))


if __name__ == "__main__":
    main()
