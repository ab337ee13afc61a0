"""The command line of `python -m bench`."""

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import bench
from bench.contenders.registry import CONTENDERS, default_names
from bench.harness.results import ERROR_LIMITS
from bench.suites.cases import (
    CASE_SETS,
    LAYER_CASES,
    LINEAR_CASES,
    LINEAR_TOKENS,
    ROUTINGS,
    TOKENS,
    AnyCase,
    Settings,
)
from bench.suites.kernels.cases import PARTS

PEERS_HELP = "a folder with the peers' packages, or with vLLM's two *_stable_libtorch.abi3.so files"
KERNEL_FLAGS = ("kernels", "dtype", "json", "peers", "timeout")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=bench.__doc__,
        epilog="The exit status is 1 if a contender failed. One that cannot run a case is listed.",
    )
    add = parser.add_argument
    add("--dense", action="store_true", help="time linear against vLLM's dense Marlin GEMM")
    add(
        "--kernels",
        nargs="*",
        choices=PARTS,
        metavar="PART",
        help=f"time any of {', '.join(PARTS)} (default: all) at fixed sizes, and not the layer",
    )
    linear_names = [name for name, contender in CONTENDERS.items() if contender.linear_builder]
    lists = {
        "cases": ([*LAYER_CASES, *CASE_SETS], list(LINEAR_CASES)),
        "only": (list(CONTENDERS), linear_names),
    }
    unless_given = {"cases": "yardstick, the first eight", "only": "those that apply"}
    for key, (usual, dense) in lists.items():
        listed = f"any of {', '.join(usual)}; with --dense, {', '.join(dense)}"
        add(f"--{key}", nargs="+", metavar="NAME", help=f"{listed} (default: {unless_given[key]})")
    defaults = f"default: {TOKENS}; with --dense, {LINEAR_TOKENS}"
    add("--tokens", nargs="+", type=positive, help=defaults)
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of the activations")
    add(
        "--routing",
        choices=ROUTINGS,
        default=Settings.routing,
        help="zipf gives the nth most popular expert weight 1/n; same gives all tokens one set",
    )
    add("--batch-invariant", action="store_true", help="ask that of twinmoe; the rest are as usual")
    add(
        "--activations",
        choices=list(filter(None, ERROR_LIMITS)),
        help="have twinmoe quantize them, and by default time only the peers that do the same",
    )
    add(
        "--check",
        action="store_true",
        help=f"fail a contender that is over {ERROR_LIMITS[None]:.0%}% from a dense float32 layer; "
        "quantized activations are allowed more",
    )
    add(
        "--rounds",
        type=positive,
        default=Settings.rounds,
        help="have the contenders take so many turns at a case, and give the median",
    )
    add("--host-time", action="store_true", help="also time the host in an eager 1-token call")
    add("--json", type=Path, metavar="FILE", help="keep the results so far in this file")
    add("--peers", type=Path, metavar="DIR", help=PEERS_HELP)
    add(
        "--timeout",
        type=positive,
        default=Settings.timeout,
        metavar="SECONDS",
        help="for one contender on one case (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    if args.kernels is not None:
        for key, value in vars(args).items():
            if key not in KERNEL_FLAGS and value != parser.get_default(key):
                parser.error(f"argument --{key.replace('_', '-')}: not allowed with --kernels")
        args.kernels = args.kernels or list(PARTS)
    if not args.dense:
        args.cases = args.cases or ["yardstick"]
        args.only = args.only or default_names(args.activations)
    elif args.activations:
        parser.error("argument --activations: not allowed with --dense")
    for key, (usual, dense) in lists.items():
        choices = dense if args.dense else usual
        setattr(args, key, getattr(args, key) or choices)
        if unknown := [name for name in getattr(args, key) if name not in choices]:
            parser.error(f"argument --{key}: {unknown[0]} is not one of {', '.join(choices)}")
    args.tokens = args.tokens or (LINEAR_TOKENS if args.dense else TOKENS)
    if args.peers and not args.peers.is_dir():
        parser.error(f"argument --peers: {args.peers} is not a folder")
    if args.json and (args.json.is_dir() or not os.access(args.json.parent, os.W_OK)):
        parser.error(f"argument --json: cannot write the file {args.json}")
    if args.host_time and "twinmoe" not in args.only:
        parser.error("argument --host-time: needs twinmoe in --only")
    return args


def contenders_of(args: argparse.Namespace) -> list[str]:
    return [name for name in CONTENDERS if name in args.only]


def cases_of(args: argparse.Namespace) -> dict[str, AnyCase]:
    known: dict[str, AnyCase] = {**LAYER_CASES, **LINEAR_CASES}
    return {name: known[name] for given in args.cases for name in CASE_SETS.get(given, [given])}


def settings_of(args: argparse.Namespace, argv: Sequence[str]) -> Settings:
    return Settings(
        tokens=tuple(dict.fromkeys(args.tokens)),
        dtype=args.dtype,
        routing=args.routing,
        batch_invariant=args.batch_invariant,
        check=args.check,
        host_time=args.host_time,
        peers=args.peers and args.peers.resolve(),
        timeout=args.timeout,
        activations=args.activations,
        rounds=args.rounds,
        command=shlex.join(["python", "-m", "bench", *argv]),
    )
