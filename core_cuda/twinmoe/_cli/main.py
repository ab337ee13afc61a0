"""The command line, and its exit codes."""

import argparse
import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

from twinmoe._checkpoints.loading import choose_group_size, to_be_quantized
from twinmoe._checkpoints.sample import write_sample
from twinmoe._cli.bench import bench, show_bench
from twinmoe._cli.check import check
from twinmoe._cli.explain import describe_block, explain_block, show_launches
from twinmoe._cli.info import gather_info, show_info
from twinmoe._cli.runners import choose_layer, show_layer
from twinmoe._explain import GPUS
from twinmoe._specs import ACTIVATION_DTYPES
from twinmoe._weights.formats import QUANTIZED_FORMATS

_FAILED, _MISTAKE, _INTERRUPTED = 1, 2, 130
_JSON_VERSION = 1
_MAX_TOKENS = 2**20


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"twinmoe: {message} (see {self.prog} --help)\n")


def _token_count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_TOKENS):
        raise argparse.ArgumentTypeError(f"must be from 1 to {_MAX_TOKENS}, not {text!r}")
    return int(text)


def _print_json(report: dict[str, Any]) -> None:
    print(json.dumps({"version": _JSON_VERSION} | report, indent=2))


def _check(arguments: argparse.Namespace) -> bool:
    if arguments.checkpoint is not None:
        return check(arguments.checkpoint, arguments.layer, title=arguments.checkpoint)
    with tempfile.TemporaryDirectory(prefix="twinmoe-") as folder:
        write_sample(Path(folder))
        return check(folder, arguments.layer, title="generated, DeepSeek-V3 style")


def _info(arguments: argparse.Namespace) -> bool:
    info = gather_info()
    (_print_json if arguments.json else show_info)(info)
    return not any(framework["error"] for framework in info["frameworks"].values())


def _bench(arguments: argparse.Namespace) -> bool:
    layer = choose_layer(arguments.checkpoint, arguments.layer)
    if arguments.json:
        about = {"checkpoint": arguments.checkpoint, "layer": layer.index}
        results = bench(layer, arguments.tokens)
        _print_json(about | {"format": layer.experts.format, "frameworks": results})
    else:
        show_layer(layer, arguments.checkpoint)
        show_bench(bench(layer, arguments.tokens))
    return True


def _explain(arguments: argparse.Namespace) -> bool:
    path, quantize = arguments.checkpoint, arguments.quantize
    group_size = choose_group_size(quantize, arguments.group_size)
    layer = choose_layer(path, arguments.layer)
    layer = replace(layer, experts=to_be_quantized(layer.experts, quantize, group_size, path))
    block, gpu = describe_block(layer), GPUS[arguments.gpu]
    options = arguments.dtype, arguments.activations, arguments.batch_invariant
    plans = {tokens: explain_block(block, gpu, tokens, *options) for tokens in arguments.tokens}
    if arguments.json:
        rows = [{"tokens": t, "launches": list(map(asdict, plan))} for t, plan in plans.items()]
        _print_json({"checkpoint": path, "layer": layer.index, "gpu": arguments.gpu, "plans": rows})
    else:
        show_layer(layer, path)
        for tokens, plan in plans.items():
            show_launches(f"moe_block on {arguments.gpu}, T = {tokens}", plan)
    return True


def _add_explain_options(explain: argparse.ArgumentParser) -> None:
    add = explain.add_argument
    add("--tokens", type=_token_count, nargs="+", default=[1], metavar="T", help="(default: 1)")
    add("--gpu", type=str.lower, choices=GPUS, default="h100", help="(default: h100)")
    add("--dtype", choices=ACTIVATION_DTYPES, default="bfloat16", help="of x (default: bfloat16)")
    add(
        "--activations",
        choices=["fp8", "fp8_token", "nvfp4", "nvfp4_dynamic"],
        help="as in moe_block",
    )
    add("--batch-invariant", action="store_true", help="as in moe_block")
    add("--quantize", choices=QUANTIZED_FORMATS, help="as in load_block")
    add("--group-size", type=int, metavar="G", help="as in load_block")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="twinmoe", description="Quantized mixture-of-experts kernels.")
    commands = parser.add_subparsers(required=True)
    check = commands.add_parser(
        "check",
        help="run one MoE layer in each installed framework",
        description="Runs one MoE layer in each installed framework, on the GPU if there is one.",
        epilog="Exits with 1 if the error is over 1% or the bits differ on one device, and with 2 "
        "if the layer cannot be run.",
    )
    check.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder or a Hugging Face id (default: a small generated checkpoint)",
    )
    info = commands.add_parser(
        "info",
        help="print versions, built architectures and devices",
        epilog="Exits with 1 if an installed framework cannot be used.",
    )
    bench = commands.add_parser(
        "bench",
        help="time one MoE layer against its floor",
        description="Times one MoE layer in each installed framework. The floor is the longer of "
        "reading its weights and doing its arithmetic, at the rates measured on the same device.",
    )
    explain = commands.add_parser(
        "explain",
        help="print the kernels that one MoE layer would launch",
        description="Prints the launches of moe_block for one MoE layer on a GPU, which need not "
        "be present. It reads one expert's weights.",
    )
    for command in bench, explain:
        command.add_argument(
            "checkpoint", metavar="CHECKPOINT", help="a folder or a Hugging Face id"
        )
    _add_explain_options(explain)
    bench.add_argument(
        "--tokens",
        type=_token_count,
        nargs="+",
        metavar="T",
        help="the batch sizes (default: from 1 to 8192 on a GPU, and to 32 on the CPU)",
    )
    for command in check, bench, explain:
        command.add_argument(
            "--layer",
            type=int,
            metavar="N",
            help="the layer's index (default: the first MoE layer)",
        )
    for command in info, bench, explain:
        command.add_argument("--json", action="store_true", help="print one JSON object")
    for command, run in (check, _check), (info, _info), (bench, _bench), (explain, _explain):
        command.set_defaults(run=run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        return 0 if arguments.run(arguments) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    # Both frameworks report a full device as a RuntimeError.
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print("twinmoe:", *(str(error).split() or [type(error).__name__]), file=sys.stderr)
        return _MISTAKE
