"""The command line, which starts a process for each engine and prints the tables."""

import argparse
import json
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

from bench import serving
from bench.harness.report import SUBJECT, markdown
from bench.serving.models import MODELS, RIVALS, TINY, Config

# The engine stays in the process that times it, and reaches nothing beyond this machine.
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_DEFAULTS = {
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m bench.serving",
        description=serving.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--backends", nargs="+", help="twinmoe, or values of --moe-backend; by default the model's")
    add("--step", choices=["compile", "time"], help="only fill the back ends' caches, or only time")
    add("--batches", nargs="+", type=int, default=[1, 8, 32])
    add("--prefill", type=int, default=4096, help="tokens")
    add("--tiny", action="store_true", help="two narrow layers, to try it out")
    add("--llm", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    add("--json", type=Path, help="also writes the results to this file")
    return parser.parse_args()


def _import_engine(backend: str) -> None:
    switch = str(int(backend == SUBJECT))
    os.environ.update(_DEFAULTS | dict(os.environ) | _ENVIRONMENT, VLLM_USE_TWINMOE=switch)
    import_module("bench.serving.engine")


@contextmanager
def _processes(backends: Sequence[str]) -> Iterator[list[ProcessPoolExecutor]]:
    """One for each engine. They import vLLM side by side, which takes as long as a start-up."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in backends]
        wait([each.submit(_import_engine, b) for each, b in zip(processes, backends, strict=True)])
        yield processes


def _measure(args: argparse.Namespace, model: str, backend: str, **changes: int) -> Config:
    """Runs in the engine's process."""
    from bench.serving import engine

    ours = backend == SUBJECT
    config = MODELS[model] | (TINY if args.tiny else {}) | changes
    result = engine.measure(
        config, "auto" if ours else backend, args.batches, args.prefill, args.llm
    )
    if result["kernels"].startswith(SUBJECT) != ours:
        raise RuntimeError(f"{result['kernels']} ran")
    return result


def table(model: str, columns: list[str], results: dict[str, Config]) -> str:
    lines = [[model, *columns, "start-up, s"], ["---", *["---:"] * (len(columns) + 1)]]
    for backend, result in results.items():
        times = (f"{time:.2f}" for time in result["milliseconds"])
        lines.append([f"{backend} ({result['kernels']})", *times, f"{result['start_seconds']:.1f}"])
    peers = [result["milliseconds"] for backend, result in results.items() if backend != SUBJECT]
    if peers and SUBJECT in results:
        pairs = zip(zip(*peers, strict=True), results[SUBJECT]["milliseconds"], strict=True)
        ratios = [min(theirs) / ours for theirs, ours in pairs]
        label = f"best other / twinmoe, {geometric_mean(ratios):.2f} as a geometric mean"
        lines.append([label, *(f"{ratio:.2f}" for ratio in ratios), ""])
    return markdown(lines)


def _succeeded(run: Future[Config], model: str, backend: str) -> bool:
    if error := run.exception():
        print(f"FAILED: {model} with {backend}: {error!r}", flush=True)
    return error is None


def _compile(args: argparse.Namespace, engines: list[tuple[str, str]]) -> bool:
    """Two layers need the same kernels as all, and leave room to run every engine at once."""
    with _processes([backend for _, backend in engines]) as processes:
        runs = [
            process.submit(_measure, args, *engine, num_hidden_layers=2, vocab_size=4096)
            for process, engine in zip(processes, engines, strict=True)
        ]
        outcomes = [_succeeded(run, *engine) for run, engine in zip(runs, engines, strict=True)]
    return all(outcomes)


def _time(args: argparse.Namespace, engines: list[tuple[str, str]]) -> bool:
    columns = [*(f"decode {batch}, ms" for batch in args.batches), f"prefill {args.prefill}, ms"]
    results: dict[str, dict[str, Config]] = {model: {} for model in args.models}
    with _processes([backend for _, backend in engines]) as processes:
        for process, (model, backend) in zip(processes, engines, strict=True):
            if _succeeded(run := process.submit(_measure, args, model, backend), model, backend):
                results[model][backend] = run.result()
            process.shutdown()  # which frees the GPU
            if args.json:
                args.json.write_text(json.dumps({"columns": columns, "results": results}, indent=1))
    for model, by_backend in results.items():
        print(f"{table(model, columns, by_backend)}\n", flush=True)
    return sum(map(len, results.values())) == len(engines)


def main() -> int:
    args = _parse()
    engines = [(m, each) for m in args.models for each in args.backends or [SUBJECT, *RIVALS[m]]]
    compiled = args.step == "time" or _compile(args, engines)
    timed = args.step == "compile" or _time(args, engines)
    return int(not (compiled and timed))
