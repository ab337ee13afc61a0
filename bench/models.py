"""Times a whole model of Qwen3-30B's shape with int4 experts, in JAX and in torch.

    python -m bench.models

The JAX model is examples/jax_generate.py. All contenders load and compile at once, in processes of
their own, and are timed in turn when the last is ready.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bench.contenders.ragged_dots import RAGGED_DOTS, keep_installed
from bench.harness.worker import Worker, WorkerError
from bench.serving.models import TINY
from bench.suites import model_steps
from bench.suites.checkpoint import write_model
from bench.suites.model_steps import Batch

BATCHES = {"decode-1": Batch(1, 1), "decode-32": Batch(32, 1), "prefill": Batch(1, 2048)}
CONTENDERS = {
    **dict.fromkeys(["scan", "unrolled"], "model_jax"),
    **dict.fromkeys(["torch", "torch-uncompiled"], "model_torch"),
    **dict.fromkeys(RAGGED_DOTS, "model_jax"),
}


class _Job(NamedTuple):
    contender: str
    batches: Sequence[str]
    worker: Worker

    def call(self, function: str, *arguments: object) -> float | None:
        """Gives None if the call fails."""
        try:
            return float(self.worker.call(function, *arguments))
        except WorkerError as error:
            print(f"{self.contender} failed at {', '.join(self.batches)}: {error}", flush=True)
            return None

    def build(self, folder: Path) -> bool:
        batches, module = [BATCHES[name] for name in self.batches], CONTENDERS[self.contender]
        if (seconds := self.call("build", module, self.contender, folder, batches)) is not None:
            print(
                f"{self.contender} built {', '.join(self.batches)} in {seconds:.0f} s", flush=True
            )
        return seconds is not None

    def measure(self) -> bool:
        for name in self.batches:
            if (us := self.call("time_us", BATCHES[name])) is None:
                return False
            print(f"{self.contender}, {name}: {us:.0f} us a step", flush=True)
        return True


def _list_jobs(contenders: list[str], batches: list[str], timeout: float) -> Iterator[_Job]:
    for name in contenders:
        # torch.compile cannot work in threads.
        for own in [[each] for each in batches] if name == "torch" else [batches]:
            yield _Job(name, own, Worker(timeout, model_steps.__name__))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m bench.models",
        description=str(__doc__).splitlines()[0],
        epilog="ragged_dot and tokamax have bfloat16 experts. torch replays a CUDA graph.",
    )
    add = parser.add_argument
    add("--layers", type=int, default=4, help="the model has 48")
    add("--contenders", nargs="+", choices=CONTENDERS, default=keep_installed(CONTENDERS))
    add("--batches", nargs="+", choices=BATCHES, default=list(BATCHES))
    add("--folder", type=Path, help="a checkpoint that `python -m bench.loading` has kept")
    add("--timeout", type=float, default=600, help="seconds for a contender to get ready")
    add("--tiny", action="store_true", help="small sizes, to try the command out")
    args = parser.parse_args(argv)
    jobs = list(_list_jobs(args.contenders, args.batches, args.timeout))
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(len(jobs)) as pool:
        if (folder := args.folder) is None:
            write_model(folder := Path(temporary), args.layers, **TINY if args.tiny else {})
        try:
            ready = list(pool.map(lambda job: job.build(folder), jobs))
            timed = [built and job.measure() for job, built in zip(jobs, ready, strict=True)]
        finally:
            list(pool.map(lambda job: job.worker.close(), jobs))
    return int(not all(timed))


if __name__ == "__main__":
    raise SystemExit(main())
