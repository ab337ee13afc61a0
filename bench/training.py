"""Measures training: one layer against layers on bfloat16 weights, and a whole model with LoRA.

python -m bench.training
"""

import argparse
import math
import os
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.dlpack import from_dlpack

import twinmoe.torch as tm
from bench.contenders import training_model, training_torch
from bench.contenders.ragged_dots import RAGGED_DOTS, keep_installed
from bench.contenders.twinmoe_torch import dense_of, make_experts
from bench.harness import timing
from bench.harness.arguments import positive
from bench.harness.report import markdown
from bench.serving.models import MODELS
from bench.suites.cases import LAYER_CASES, Case, Settings
from bench.suites.workload import Batch, make_batches, relative_distance

CASES = {
    "qwen3-30b-int4": LAYER_CASES["qwen3-30b-int4"],
    "gpt-oss-20b-mxfp4": LAYER_CASES["gpt-oss-20b-mxfp4"],
    "kimi-k2-ep8-int4": Case(48, 8, 7168, 2048, "int4", 32),
}
CONTENDERS = {
    "inference": "`moe` without gradients",
    "forward": "`moe`, saving for the backward pass",
    "twinmoe": "forward and backward",
    "lora": f"the same with LoRA of rank {training_torch.LORA_RANK} on all three projections",
    "expanding": "`torch._grouped_mm`, expanding the experts in each pass",
    "resident": "`torch._grouped_mm` on bfloat16 experts",
    "jax": "twinmoe in JAX",
    "ragged_dot": "`jax.lax.ragged_dot` on bfloat16 experts",
    "tokamax": "Tokamax's",
}
MODEL = MODELS["qwen3-int4"]
IN_JAX = "jax", *RAGGED_DOTS
MOST_DISTANCE = 0.05  # values within a rounding of a clamp move a baseline's gradients by percents

Times = dict[str, float]
RATIOS: dict[str, Callable[[Times], float]] = {
    "backward / forward": lambda us: us["twinmoe"] / us["forward"] - 1,
    "lora / twinmoe": lambda us: us["lora"] / us["twinmoe"],
    "expanding / twinmoe": lambda us: us["expanding"] / us["twinmoe"],
    "resident / twinmoe": lambda us: us["resident"] / us["twinmoe"],
    "best in JAX / jax": lambda us: min(us["ragged_dot"], us.get("tokamax", 1e30)) / us["jax"],
}
Timed = Callable[[Batch, Tensor], tuple[float, Sequence[Tensor]]]  # microseconds, and the results


def in_torch(name: str, case: Case, experts: Any, device: str) -> Timed:
    def forward(batch: Batch, dy: Tensor) -> tuple[Tensor, ...]:
        x = batch.x.detach().requires_grad_(name == "forward")
        return (tm.moe(x, experts, batch.ids, batch.weights).detach(),)

    step: training_torch.Step = forward
    if name in ("twinmoe", "lora"):
        lora = training_torch.make_lora(case, device) if name == "lora" else None
        step = training_torch.twinmoe(experts, lora)
    elif name in ("expanding", "resident"):
        step = training_torch.grouped_mm(case, experts, name == "resident", device == "cuda")

    def timed(batch: Batch, dy: Tensor) -> tuple[float, Sequence[Tensor]]:
        results = step(batch, dy)
        if device == "cpu":
            return timing.wall_us(partial(step, batch, dy), lambda: None, 1), results
        return timing.graph_us(partial(step, batch), [dy, dy]), results

    return timed


def in_jax(name: str, case: Case, experts: Any, device: str) -> Timed:
    from bench.contenders.training_jax import make_step
    from bench.contenders.twinmoe_jax import to_jax

    if name != "jax":
        plain = training_torch.make_plain(experts, resident=True)
        experts = [(matrix.values.mT.contiguous(), matrix.bias) for matrix in plain]
    frozen, step = to_jax(experts), make_step(name, case)

    def timed(batch: Batch, dy: Tensor) -> tuple[float, Sequence[Tensor]]:
        arguments = frozen, *to_jax((*batch, dy))
        results = list(step(*arguments))

        def launch() -> None:
            results[:] = step(*arguments)

        clock = timing.wall_us if device == "cpu" else timing.queued_us
        us = clock(launch, lambda: results[1].block_until_ready(), 1)
        return us, [from_dlpack(result) for result in results]

    return timed


def check_case(case: Case, tokens: int, device: str) -> str:
    settings = Settings(device=device)
    experts, (batch, other) = make_experts(case, settings), make_batches(case, tokens, settings)[:2]
    bound = 2 * tokens * (case.hidden + 2 * case.top_k * case.intermediate)
    saved = training_torch.saved_bytes(experts, batch) / bound
    error = training_torch.gradient_error(
        experts, dense_of(experts, case, settings), batch, other.x
    )
    return f"saves {saved:.2f} x 2T(H + 2kI) bytes; gradients are {error:.2%} from float64"


def check_model(tokens: int, device: str) -> str:
    rate, peak, losses = training_model.train(MODEL, tokens, device)
    return (
        f"Qwen3-30B with LoRA, {tokens} tokens a step: {rate:.0f} tokens a second, "
        f"{peak / 1e9:.1f} GB at the peak; the loss goes from {losses[0]:.2f} to {losses[-1]:.2f}"
    )


def time_case(case: Case, names: Sequence[str], counts: Sequence[int], device: str) -> list[Times]:
    """For each token count. A contender that runs out of memory has no time there."""
    settings = Settings(device=device)
    experts = make_experts(case, settings)
    times: list[Times] = [{} for _ in counts]
    for name in names:
        timed = (in_jax if name in IN_JAX else in_torch)(name, case, experts, device)
        for tokens, row in zip(counts, times, strict=True):
            batch, other = make_batches(case, tokens, settings)[:2]
            try:
                row[name], results = timed(batch, other.x)
            except RuntimeError as error:
                if "out of memory" not in str(error).lower():
                    raise
                continue
            wanted = () if name == "lora" else training_torch.twinmoe(experts)(batch, other.x)
            for got, want in zip(results, wanted, strict=False):
                if not (distance := relative_distance(got, want.float())) < MOST_DISTANCE:
                    raise RuntimeError(f"{name} differs from twinmoe by {distance:.1%}")
        del timed
    return times


def tabulate(cells: dict[tuple[str, int], Times], names: Sequence[str]) -> str:
    def ratio(function: Callable[[Times], float], times: Times) -> float | None:
        try:
            return function(times)
        except KeyError:
            return None

    ratios = {name: [ratio(f, times) for times in cells.values()] for name, f in RATIOS.items()}
    ratios = {name: values for name, values in ratios.items() if any(values)}
    lines = [
        ["Layer", "Tokens", *names, *ratios],
        ["---", *["---:"] * (1 + len(names) + len(ratios))],
    ]
    for index, ((case, tokens), times) in enumerate(cells.items()):
        shown = [f"{times[name]:.0f}" if name in times else "" for name in names]
        shown += [f"{each[index]:.2f}" if each[index] else "" for each in ratios.values()]
        lines.append([case, str(tokens), *shown])
    # Noise can make the backward pass, which is a difference, come out negative.
    kept = ([v for v in each if v and v > 0] for each in ratios.values())
    means = [statistics.geometric_mean(each) if each else math.nan for each in kept]
    lines.append(["Geometric mean", "", *[""] * len(names), *(f"{mean:.2f}" for mean in means)])
    return markdown(lines)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.training",
        description=str(__doc__).splitlines()[0],
        epilog="; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items()),
    )
    installed = keep_installed(CONTENDERS)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=installed)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=positive, default=[512, 2048, 8192, 16384])
    parser.add_argument("--model-tokens", nargs="*", type=positive, default=[4096])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs memory too
    for tokens in args.model_tokens:  # first, while nothing else holds memory
        print(check_model(tokens, args.device), flush=True)
    cells: dict[tuple[str, int], Times] = {}
    for case in args.cases:
        print(case, check_case(CASES[case], min(args.tokens), args.device), flush=True)
        times = time_case(CASES[case], args.contenders, args.tokens, args.device)
        cells |= {(case, tokens): row for tokens, row in zip(args.tokens, times, strict=True)}
    print(f"\nMicroseconds:\n\n{tabulate(cells, args.contenders)}")


if __name__ == "__main__":
    main()
