"""The routed layer with 8-bit activations, beside the peers that have them."""

from statistics import geometric_mean

from bench.harness.report import FP8_PEERS, SUBJECT
from bench.harness.results import Results
from bench.manual import text
from bench.suites.cases import LAYER_CASES

TITLES = {
    "deepgemm": "DeepGEMM",
    "vllm-triton": "Triton",
    "cutlass-w4a8": "CUTLASS",
    "humming-a8": "Humming",
    "humming-a8-grouped": "Humming",
}


def _ours(case: str) -> str:
    """The contender with the recipe that suits the case's weights."""
    is_block_fp8 = case in LAYER_CASES and LAYER_CASES[case].format == "fp8_block"
    return "twinmoe-fp8" if is_block_fp8 else "twinmoe-fp8-token"


def _best_peer(run: Results, case: str, tokens: int) -> str | None:
    times = {name: time for name in FP8_PEERS if (time := run.time(case, tokens, name))}
    return min(times, key=times.__getitem__, default=None)


def _times(run: Results, case: str, tokens: int) -> str:
    """The peer's is in bold where it is less than ours in 8 bits."""
    peer, ours = run.time(case, tokens, *FP8_PEERS), run.time(case, tokens, _ours(case))
    cells = [text.time(time) or "none" for time in (peer, ours, run.time(case, tokens, SUBJECT))]
    if peer and ours and peer < ours:
        cells[0] = f"**{cells[0]}**"
    return " / ".join(cells)


def _error(run: Results, case: str, names: list[str]) -> str:
    rows = (row for name, row in run.rows[case].items() if name in names and not row.failure)
    errors = [error for row in rows for error in row.errors]
    return f"{max(errors):.1%}" if errors else "none"


def _row(run: Results, case: str) -> list[str]:
    tokens = run.settings.tokens
    peers = [name for count in tokens if (name := _best_peer(run, case, count))]
    return [
        case,
        ", ".join(dict.fromkeys(TITLES[name] for name in peers)),
        *(_times(run, case, count) for count in tokens),
        " / ".join(_error(run, case, names) for names in (peers, [_ours(case)], [SUBJECT])),
    ]


def _speedups(run: Results) -> list[list[str]]:
    columns = [
        [
            theirs / ours
            for case in run.rows
            if (theirs := run.time(case, tokens, *FP8_PEERS))
            and (ours := run.time(case, tokens, _ours(case)))
        ]
        for tokens in run.settings.tokens
    ]
    if not all(columns):
        return []
    means = [geometric_mean(column) for column in columns]
    label = f"Speed-up over the peer, {geometric_mean(means):.2f} in all"
    return [[label, "", *(f"{mean:.2f}" for mean in means), ""]]


def _matmul_ogs(run: Results) -> list[str]:
    def times(case: str, name: str) -> str:
        return " / ".join(text.time(run.time(case, tokens, name)) for tokens in run.settings.tokens)

    return [
        f"With 16-bit activations OpenAI's `matmul_ogs` takes {times(case, 'matmul-ogs')} on "
        f"{case}, and twinmoe {times(case, SUBJECT)}."
        for case in run.rows
        if run.time(case, run.settings.tokens[0], "matmul-ogs")
    ]


def against_peers(run: Results) -> str:
    """Each cell is the best 8-bit peer / twinmoe in 8 bits / twinmoe in 16 bits."""
    tokens = run.settings.tokens
    rows = [_row(run, c) for c in run.rows if run.time(c, tokens[0], _ours(c), *FP8_PEERS)]
    table = text.table(["Case", "Peer", *tokens, "Error"], rows + _speedups(run), labels=2)
    return table and text.join(table, text.bullets(_matmul_ogs(run) + text.omissions(run)))
