"""The routed and the dense layer, beside their peers and with each option."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean, median

from bench.harness.report import BEST_PEER, PEERS, SUBJECT, ratios
from bench.harness.results import Results
from bench.manual import text
from bench.suites.cases import LINEAR_CASES

Cells = dict[tuple[str, int], float]

TIE = 1.02  # times within this factor of each other
OPTIONS = {
    "twinmoe-invariant": "`batch_invariant=True`",
    "twinmoe-float16": "float16",
    "twinmoe-act-order": "act-order, in the int4 cases",
    "twinmoe-gate-apart": "the same, with different orders for gate and up",
}


def _inverse(cells: Cells) -> Cells:
    return {cell: 1 / ratio for cell, ratio in cells.items()}


def _means(run: Results, cells: Cells) -> list[float]:
    columns = ([r for (_, t), r in cells.items() if t == tokens] for tokens in run.settings.tokens)
    return [geometric_mean(column) for column in columns]


def _grid(run: Results, cell: Callable[[str, int], str], *last: Sequence[str]) -> str:
    tokens = run.settings.tokens
    rows = ([case, *(cell(case, count) for count in tokens)] for case in run.rows)
    return text.table(["Tokens", *tokens], [*rows, *last])


def against_peers(run: Results) -> str:
    if not (speedups := _inverse(ratios(run, BEST_PEER))):
        return ""

    def cell(case: str, tokens: int) -> str:
        if (case, tokens) not in speedups:
            return ""
        return text.contest(run.time(case, tokens, SUBJECT), run.time(case, tokens, *PEERS))

    overall = f"Speed-up, {geometric_mean(speedups.values()):.2f} in all"
    return _grid(run, cell, [overall, *(f"{mean:.2f}" for mean in _means(run, speedups))])


def _verdict(cells: Cells) -> str:
    """`cells` are twinmoe's times over the best peer's."""
    lost = {cell: ratio for cell, ratio in cells.items() if ratio > TIE}
    won = sum(ratio < 1 / TIE for ratio in cells.values())
    verdict = (
        f"Of the {len(cells)} cells twinmoe wins {won}, ties {len(cells) - won - len(lost)} "
        f"(within {text.percent(TIE)}) and loses {len(lost) or 'none'}."
    )
    if lost:
        worst = max(lost, key=lost.__getitem__)
        verdict += (
            f" At worst it takes {text.percent(lost[worst])} longer: {text.cell_name(*worst)}."
        )
    return verdict


def headline(run: Results) -> str:
    if not (cells := ratios(run, BEST_PEER)):
        return ""
    tokens, speedups = run.settings.tokens, _inverse(cells)
    peers = {name for case in run.rows for name in PEERS if run.time(case, tokens[0], name)}
    rivals = ["vLLM's Marlin"] * ("marlin" in peers) + ["Humming"] * bool(peers - {"marlin"})
    sentence = (
        f"With 16-bit activations on an {run.device} the routed layer is "
        f"{geometric_mean(speedups.values()):.2f} times as fast as "
        f"{'the better of ' * (len(rivals) > 1)}{' and '.join(rivals)}, over "
        f"{len({case for case, _ in cells})} model shapes and {text.span(tokens, 'd')} tokens, and "
        f"{_means(run, speedups)[0]:.2f} times at {text.count_tokens(tokens[0])}. "
        f"{_verdict(cells)}"
    )
    picture = "![Time over the hardware's floor against tokens](docs/speed.svg)"
    return text.join(text.paragraph(sentence), picture)


def _errors(run: Results, names: Sequence[str]) -> list[float]:
    rows = (row for rows in run.rows.values() for name, row in rows.items() if name in names)
    return [error for row in rows if not row.failure for error in row.errors]


def _scatter(run: Results) -> list[str]:
    spreads = {
        (case, tokens): spread
        for case, rows in run.rows.items()
        if SUBJECT in rows
        for tokens, spread in zip(run.settings.tokens, rows[SUBJECT].spread, strict=False)
    }
    if not spreads:
        return []
    worst = max(spreads, key=spreads.__getitem__)
    return [
        f"twinmoe's fastest and slowest turn differ by {median(spreads.values()):.1%} in the "
        f"median cell, and at most by {spreads[worst]:.0%}: {text.cell_name(*worst)}."
    ]


def layer(run: Results) -> str:
    if not (cells := ratios(run, BEST_PEER)):
        return ""
    notes = [_verdict(cells)]
    if marlin := ratios(run, "marlin"):
        notes.append(
            f"It is {1 / geometric_mean(marlin.values()):.2f} times as fast as Marlin alone."
        )
    if (ours := _errors(run, [SUBJECT])) and (theirs := _errors(run, PEERS)):
        notes.append(
            f"Its error against a float32 layer is {text.span(ours, '.2%')}. "
            f"The peers' is {text.span(theirs, '.2%')}."
        )
    notes += [*_scatter(run), *text.omissions(run)]
    picture = "![Time over the floor against tokens](speed.svg)"
    return text.join(against_peers(run), text.bullets(notes), picture)


def against_floor(run: Results) -> str:
    def cell(case: str, tokens: int) -> str:
        return text.pair(run.time(case, tokens, SUBJECT), run.time(case, tokens, "floor"))

    return text.join(_grid(run, cell), text.bullets(text.omissions(run)))


def skew(run: Results) -> str:
    rows = [
        [f"`{routing}`", *(f"{r:.2f}" for r in _means(run, cells)), _worst(cells, "{:.2f}".format)]
        for routing in ("zipf", "same")
        if (cells := _inverse(ratios(run, f"{SUBJECT}-{routing}")))
    ]
    return text.table(["Routing", *run.settings.tokens, "Worst cell"], rows)


def _worst(cells: Cells, show: Callable[[float], str]) -> str:
    cell = max(cells, key=cells.__getitem__)
    return f"{text.cell_name(*cell)}, {show(cells[cell])}"


def options(run: Results) -> str:
    rows = [
        [label, *map(text.percent, _means(run, cells)), _worst(cells, text.percent)]
        for name, label in OPTIONS.items()
        if (cells := _inverse(ratios(run, name)))
    ]
    table = text.table(["Option", *run.settings.tokens, "Worst cell"], rows)
    return text.join(table, text.bullets(text.omissions(run)))


def _side_by_side(run: Results, first: str, second: str) -> str:
    return _grid(run, lambda *cell: text.pair(run.time(*cell, first), run.time(*cell, second)))


def jax(run: Results) -> str:
    table = _side_by_side(run, "twinmoe-jax", "twinmoe-queued")
    return text.join(table, text.bullets(text.omissions(run)))


def fp8_activations(run: Results) -> str:
    return _side_by_side(run, "twinmoe-fp8", SUBJECT)


def dense(run: Results) -> str:
    cases = {name: case for name, case in LINEAR_CASES.items() if name in run.rows}
    head = ["Rows", *(f"{case.inputs} inputs, {case.outputs} outputs" for case in cases.values())]
    rows = (
        [t, *(text.contest(run.time(c, t, SUBJECT), run.time(c, t, "marlin")) for c in cases)]
        for t in run.settings.tokens
    )
    return text.join(text.table(head, rows), text.bullets(text.omissions(run)))


def host(run: Results) -> str:
    rows = (rows[SUBJECT] for rows in run.rows.values() if SUBJECT in rows)
    if not (times := [row.host_microseconds for row in rows if row.host_microseconds]):
        return ""
    return f"An eager torch `moe` call of 1 token takes the host {text.span(times, '.0f')} us."
