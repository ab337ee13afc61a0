"""Fills the pages' blocks, each of which lies between `<!-- bench: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Callable
from pathlib import Path

from bench.harness.report import markdown
from bench.harness.results import Results
from bench.manual import fp8_tables, kernel_tables, layer_tables, plot, text
from bench.suites.runs import RUNS

ROOT = Path(__file__).resolve().parents[2]
RESULTS, PLOT = "bench/results", "docs/speed.svg"
PAGES = "README.md", "docs/performance.md"
BLOCK = re.compile(r"^<!-- bench: (\S+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)

# The one run that each block is made from. The block "runs" lists them.
BLOCKS: dict[str, tuple[str, Callable[[Results], str]]] = {
    "headline": ("layer", layer_tables.headline),
    "layer": ("layer", layer_tables.layer),
    "sm80": ("sm80", layer_tables.against_peers),
    "host": ("layer", layer_tables.host),
    "others": ("others", layer_tables.against_floor),
    "skew": ("options", layer_tables.skew),
    "options": ("options", layer_tables.options),
    "fp8-activations": ("options", layer_tables.fp8_activations),
    "fp8-peers": ("fp8", fp8_tables.against_peers),
    "jax": ("jax", layer_tables.jax),
    "dense": ("dense", layer_tables.dense),
    "masked": ("kernels", kernel_tables.masked),
    "nvfp4": ("kernels", kernel_tables.nvfp4),
    "batched": ("kernels", kernel_tables.batched),
    "block": ("kernels", kernel_tables.block),
    "exchange": ("kernels", kernel_tables.exchange),
    "fused": ("kernels", kernel_tables.fused),
}


def load_runs(root: Path) -> dict[str, Results]:
    paths = {name: root / RESULTS / f"{name}.json" for name in RUNS}
    runs = {name: Results.load(path) for name, path in paths.items() if path.exists()}
    if len({run.device for run in runs.values()}) > 1:
        listed = ", ".join(f"{name} on {run.device}" for name, run in runs.items())
        raise ValueError(f"the manual's runs must come from one kind of card, not {listed}")
    return runs


def _list_runs(runs: dict[str, Results]) -> str:
    lines = [["Run", "Command", "Card", "Installed"], ["---"] * 4]
    for name, run in runs.items():
        versions = ", ".join(" ".join(package) for package in run.versions.items())
        lines.append([f"`{name}`", f"`{run.settings.command}`", run.device, versions])
    return markdown(lines) if runs else "No run is recorded."


def render(page: str, runs: dict[str, Results]) -> str:
    def fill(name: str) -> str:
        if name == "runs":
            return _list_runs(runs)
        run, write = BLOCKS[name]
        written = write(runs[run]) if run in runs else ""
        return written or f"Not recorded: `python -m bench.record {run}` measures this."

    # Markdown needs blank lines between a comment and a table.
    return BLOCK.sub(
        lambda m: text.join(f"<!-- bench: {m[1]} -->", fill(m[1]), "<!-- end -->"), page
    )


def find_stale(root: Path) -> list[str]:
    """The files that disagree with the results."""
    runs = load_runs(root)
    texts = {name: (root / name).read_text() for name in PAGES}
    stale = [name for name, page in texts.items() if render(page, runs) != page]
    if "layer" in runs and plot.description_in(root / PLOT) != plot.describe(runs["layer"]):
        stale.append(PLOT)
    return stale


def rewrite(root: Path) -> None:
    runs = load_runs(root)
    for name in PAGES:
        (root / name).write_text(render((root / name).read_text(), runs))
    if "layer" in runs:
        plot.save(runs["layer"], root / PLOT)
