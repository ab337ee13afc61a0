"""The `twinmoe` command."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from twinmoe._check import check
from twinmoe._checkpoints.sample import write_sample

_FAILED, _MISTAKE, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISTAKE, f"twinmoe: {message} (see {self.prog} --help)\n")


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="twinmoe", description="Quantized mixture-of-experts kernels.")
    command = parser.add_subparsers(required=True).add_parser(
        "check",
        help="run one MoE layer in each installed framework",
        description="Runs one MoE layer in each installed framework, on the GPU if there is one.",
        epilog="Exits with 1 if the error is over 1% or the bits differ on one device, and with 2 "
        "if the layer cannot be run.",
    )
    command.add_argument(
        "checkpoint",
        nargs="?",
        metavar="CHECKPOINT",
        help="a folder or a Hugging Face id (default: a small generated checkpoint)",
    )
    command.add_argument(
        "--layer", type=int, metavar="N", help="the layer's index (default: the first MoE layer)"
    )
    return parser


def _check(checkpoint: str | None, layer: int | None) -> bool:
    if checkpoint is not None:
        return check(checkpoint, layer, title=checkpoint)
    with tempfile.TemporaryDirectory(prefix="twinmoe-") as folder:
        write_sample(Path(folder))
        return check(folder, layer, title="generated, DeepSeek-V3 style")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _make_parser().parse_args(argv)
    try:
        return 0 if _check(arguments.checkpoint, arguments.layer) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    # Both frameworks report a full device as a RuntimeError.
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        print("twinmoe:", *(str(error).split() or [type(error).__name__]), file=sys.stderr)
        return _MISTAKE
