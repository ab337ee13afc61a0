"""Times loading a model of Qwen3-30B's shape in int4 from the page cache.

python -m bench.loading
"""

import argparse
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from bench.serving.models import TINY
from bench.suites.checkpoint import write_model
from twinmoe._checkpoints.safetensors import read_header

Loaders = Iterator[tuple[str, Callable[[], object]]]


def _in_torch(folder: Path, device: str) -> Loaders:
    import torch

    import twinmoe.torch as tm

    torch.zeros(1, device=device)
    yield "torch load_blocks", lambda: tm.load_blocks(folder, None, device)
    import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401  (seconds, once)

    yield "torch from_pretrained", lambda: tm.from_pretrained(folder, device_map=device)


def _in_jax(folder: Path, device: str) -> Loaders:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    import twinmoe.jax as tm

    wait: Any = jax.block_until_ready
    jax.devices(device)
    yield "JAX load_blocks", lambda: wait(tm.load_blocks(folder, None, device))


_FRAMEWORKS = {"torch": _in_torch, "jax": _in_jax}


def _time(load: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    loaded = load()
    seconds = time.perf_counter() - start
    del loaded
    return seconds


def measure(folder: Path, frameworks: Sequence[str], device: str, repeats: int) -> None:
    tensors = [t for file in folder.glob("*.safetensors") for t in read_header(file).values()]
    for framework in frameworks:
        for name, load in _FRAMEWORKS[framework](folder, device):
            within = ".mlp." if name.endswith("load_blocks") else ""
            size = sum(each.end - each.start for each in tensors if within in each.name) / 1e9
            rates = ", ".join(f"{size / _time(load):.2f}" for _ in range(repeats))
            print(f"{name}, {size:.2f} GB: {rates} GB/s", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.loading",
        description=str(__doc__).splitlines()[0],
        epilog="The first of a loader's runs also loads kernels, and in JAX compiles.",
    )
    add = parser.add_argument
    add("--layers", type=int, default=12, help="of 0.37 GB each")
    add("--frameworks", nargs="*", choices=_FRAMEWORKS, default=list(_FRAMEWORKS))
    add("--repeats", type=int, default=3)
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--folder", type=Path, help="keeps the checkpoint there, or takes the one that is")
    add("--tiny", action="store_true", help="small sizes, to try the command out")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        if not (folder / "config.json").exists():
            folder.mkdir(exist_ok=True)
            write_model(folder, args.layers, **TINY if args.tiny else {})
        measure(folder, args.frameworks, args.device, args.repeats)


if __name__ == "__main__":
    main()
