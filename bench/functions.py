"""Times every public function on one GPU, in both frameworks, eager and compiled.

python -m bench.functions
python -m bench.functions "route deepseek*" "dequantize int4/32" --clocks graph --sizes 8192 128
"""

import argparse
import operator
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import torch

import twinmoe.torch as tm
from bench.harness import timing
from bench.harness.arguments import positive
from bench.suites.functions import Call, Row, Suite

CLOCKS = {
    "graph": "the GPU's time, from a CUDA graph",
    "torch": "eager calls in a row, on the wall clock",
    "compile": "the same under torch.compile",
    "jax": "eager calls in a row",
    "jit": "the same under jax.jit",
}
COMPILED = "graph", "compile", "jit"
# Each call has its own inputs, so that L2 does not serve them. Many small ones hide a replay.
CALLS, SMALL_CALLS, SMALL = 8, 32, 512
ENOUGH_SECONDS = 0.05


def _wall_us(calls: list[Callable[[], Any]], wait: Callable[[Any], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        wait([call() for call in calls])
        return time.perf_counter() - start

    seconds()  # compiles
    samples = [seconds()]
    while sum(samples) < ENOUGH_SECONDS and len(samples) < timing.SAMPLES:
        samples.append(seconds())
    return 1e6 * statistics.median(samples) / len(calls)


def _time_torch(clock: str, calls: list[Call], device: str) -> float:
    function: Any = partial(calls[0].function, tm)
    if clock == "compile":
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True)
    each = [partial(function, *call.arguments) for call in calls]
    if clock != "graph":
        return _wall_us([*each], lambda _: torch.get_device_module(device).synchronize())
    each[0]()
    return timing.graph_us(operator.call, each)


def _time_jax(clock: str, calls: list[Call]) -> float:
    import jax

    import twinmoe.jax
    from bench.contenders.twinmoe_jax import to_jax
    from twinmoe.jax.nnx import MoeBlock
    from twinmoe.torch._load import to_numpy

    def convert(argument: Any) -> Any:
        if isinstance(argument, tm.MoeBlock):
            return MoeBlock(to_jax(argument.block))
        if isinstance(argument, dict):
            return {name: to_numpy(tensor) for name, tensor in argument.items()}
        return to_jax(argument)

    function: Any = partial(calls[0].function, twinmoe.jax)
    function = jax.jit(function) if clock == "jit" else function
    each = [partial(function, *map(convert, call.arguments)) for call in calls]
    return _wall_us([*each], jax.block_until_ready)


def _profile(calls: list[Call]) -> str:
    """Each kernel's share of a call, from its end and the end of the one before: they overlap."""
    each = [partial(call.function, tm, *call.arguments) for call in calls]
    each[0]()
    graph = timing.capture(operator.call, each * 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    count, spans = len(events) // len(each) // 2, defaultdict(list)
    for index in range(count, len(events)):
        end, before = (events[i].time_range.end for i in (index, index - 1))
        name = events[index].name.partition("_kernel")[0].rpartition(":")[2][-20:]
        spans[index % count, name].append(end - before)
    return ", ".join(f"{name} {statistics.median(us):.1f}" for (_, name), us in spans.items())


def measure(row: Row, size: int, args: argparse.Namespace) -> str:
    count = 1 if row.converts else SMALL_CALLS if size <= SMALL else CALLS
    calls = [row.make(size) for _ in range(count)]
    torch.get_device_module(args.device).synchronize()  # JAX reads them on another stream
    cells = [calls[0].floor_us]
    for clock in args.clocks:
        if clock in COMPILED and not row.compiles:
            cells.append(None)
        elif clock in ("jax", "jit"):
            cells.append(_time_jax(clock, calls))
        else:
            cells.append(_time_torch(clock, calls, args.device))
    line = _line(row.name, size, *("" if cell is None else f"{cell:.1f}" for cell in cells))
    return f"{line}  {_profile(calls)}" if args.profile and row.compiles else line


def _line(name: str, *cells: object) -> str:
    return f"{name:<34}" + "".join(f"{cell:>10}" for cell in cells)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.functions",
        description=str(__doc__).splitlines()[0],
        epilog="Times are microseconds, on the shape of Qwen3-30B in int4. The floor is an H100's.",
    )
    add = parser.add_argument
    add("rows", nargs="*", default=["*"], metavar="ROW", help="a name or a pattern (default: all)")
    add("--clocks", nargs="+", choices=CLOCKS, help="; ".join(map(": ".join, CLOCKS.items())))
    add("--sizes", nargs="+", type=positive, help="keeps these of a row's tokens or experts")
    add("--profile", action="store_true", help="also gives the time of each kernel")
    add("--list", action="store_true", help="only prints the rows and their sizes")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args(argv)
    args.clocks = args.clocks or [*CLOCKS][args.device == "cpu" :]
    if args.device == "cpu" and (args.profile or "graph" in args.clocks):
        parser.error("--profile and the clock graph need a GPU")
    if args.device == "cuda" and not args.list and not torch.cuda.is_available():
        parser.error("found no GPU")
    names = [row.name for row in Suite(args.device, Path()).list_rows()]
    for pattern in args.rows:
        if not any(fnmatch(name, pattern) for name in names):
            parser.error(f"no row matches {pattern!r}; see --list")
    return args


def main(argv: Sequence[str] | None = None, **shapes: Any) -> int:
    """`shapes` are fields of `Suite`."""
    args = parse(argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # it shares the GPU with torch
    torch.manual_seed(0)
    if not args.list:
        print(_line("", "size", "floor", *args.clocks))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for row in Suite(args.device, Path(folder), **shapes).list_rows():
            if not any(fnmatch(row.name, pattern) for pattern in args.rows):
                continue
            if args.list:
                print(_line(row.name, *row.sizes))
                continue
            for size in row.sizes:
                if size in (args.sizes or row.sizes):
                    print(measure(row, size, args), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
