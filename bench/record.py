"""Takes the runs behind the manual's figures, each into a JSON file.

python -m bench.record
"""

import argparse
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bench.contenders.registry import expose_peers
from bench.harness import arguments, runner
from bench.harness.command import execute
from bench.manual.pages import RESULTS, ROOT
from bench.suites.cases import AnyCase, Settings
from bench.suites.runs import RUNS, STAND_INS
from twinmoe import _native

Run = tuple[argparse.Namespace, Settings]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.record",
        description=str(__doc__).splitlines()[0],
        epilog="The exit status is 1 if a contender failed.",
    )
    add = parser.add_argument
    add(
        "runs",
        nargs="*",
        metavar="RUN",
        help=f"any of {', '.join(RUNS)} (default: all for this build)",
    )
    add("--out", type=Path, default=ROOT / RESULTS, metavar="DIR", help=f"default: {RESULTS}")
    add("--peers", type=Path, metavar="DIR", help=arguments.PEERS_HELP)
    add(
        "--step",
        choices=["compile", "time"],
        help="only fill the peers' caches, or only time",
    )
    args = parser.parse_args(argv)
    if unknown := [name for name in args.runs if name not in RUNS]:
        parser.error(f"argument RUN: {unknown[0]} is not one of {', '.join(RUNS)}")
    built = _native.cuda_architectures()
    suited = [name for name in RUNS if STAND_INS.get(name, "") == (built if "@" in built else "")]
    if others := [name for name in args.runs if name not in suited]:
        wanted = STAND_INS.get(others[0], "90a")
        parser.error(f"argument RUN: {others[0]} needs a build with TWINMOE_ARCHS={wanted}")
    args.runs = args.runs or suited
    return args


def prepare(name: str, folder: Path, peers: Path | None) -> Run:
    """The results record the command without this machine's paths."""
    argv = shlex.split(RUNS[name])
    paths = [f"--json={folder / name}.json", *([f"--peers={peers}"] if peers else [])]
    args = arguments.parse([*argv, *paths])
    return args, replace(arguments.settings_of(args, argv), compiled=True)


def compile_jobs(runs: Sequence[Run]) -> Iterator[tuple[str, AnyCase, Settings]]:
    for args, settings in runs:
        if not args.kernels:
            names, cases = arguments.contenders_of(args), arguments.cases_of(args)
            yield from ((*job, settings) for job in runner.compile_jobs(names, cases, settings))


def main(argv: Sequence[str]) -> int:
    args, started, status = parse(argv), time.monotonic(), 0
    args.out.mkdir(parents=True, exist_ok=True)
    runs = {name: prepare(name, args.out, args.peers) for name in args.runs}
    expose_peers(args.peers)

    def announce(what: str) -> None:
        print(f"== {what} (at {time.monotonic() - started:.0f} s)", flush=True)

    if args.step != "time":
        announce("compiling")
        runner.compile_ahead(compile_jobs(list(runs.values())))
    if args.step != "compile":
        for name, run in runs.items():
            announce(name)
            status |= execute(*run)
    announce("done")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
