"""Results as text."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from bench.harness.results import Results, Row

SUBJECT = "twinmoe"
PEERS = ("marlin", "humming", "humming-grouped")
BEST_PEER, BEST_FP8_PEER = "best peer", "best FP8 peer"
FP8_PEERS = ("deepgemm", "vllm-triton", "cutlass-w4a8", "humming-a8", "humming-a8-grouped")
BEST_OF = {BEST_PEER: PEERS, BEST_FP8_PEER: FP8_PEERS}
FP8_TOKENS, FP8_SPEEDUP = (512, 2048, 8192), 1.10  # the target over the best FP8 peer
WORST_CELLS = 3


def _line(label: str, cells: Iterable[object]) -> str:
    return f"{label:<24}" + "".join(f"{cell:>9}" for cell in cells)


def markdown(lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def case_table(case: str, tokens: Sequence[int], rows: dict[str, Row]) -> str:
    lines = [_line(case, tokens)]
    for name, row in rows.items():
        notes = [row.skipped, row.failure and f"FAILED: {row.failure}"]
        if row.errors:
            notes.append(f"error {max(row.errors):.2%}")
        if row.host_microseconds is not None:
            notes.append(f"host {row.host_microseconds:.1f} us")
        if row.wire_bytes:
            notes.append(f"sends {', '.join(f'{size / 1e6:.2f}' for size in row.wire_bytes)} MB")
        times = _line(f"  {name}", (f"{time:.1f}" for time in row.microseconds))
        lines.append("  ".join([times, *filter(None, notes)]))
    return "\n".join(lines)


def ratios(results: Results, other: str) -> dict[tuple[str, int], float]:
    """twinmoe's time over another's, by case and token count. Failed rows count for nothing."""
    rivals = BEST_OF.get(other, (other,))
    return {
        (case, tokens): ours / theirs
        for case in results.rows
        for tokens in results.settings.tokens
        if (ours := results.time(case, tokens, SUBJECT))
        and (theirs := results.time(case, tokens, *rivals))
    }


def _fp8_verdict(results: Results) -> list[str]:
    cells = ratios(results, BEST_FP8_PEER)
    speedups = [1 / ratio for (_, tokens), ratio in cells.items() if tokens in FP8_TOKENS]
    if results.settings.activations not in ("fp8", "fp8_token") or not speedups:
        return []
    mean = geometric_mean(speedups)
    return [
        "",
        f"speed-up over the {BEST_FP8_PEER} in {len(speedups)} cells at {FP8_TOKENS} tokens: "
        f"{mean:.3f}, target {FP8_SPEEDUP:.2f}: {'met' if mean >= FP8_SPEEDUP else 'MISSED'}",
    ]


def summary(results: Results) -> str:
    """Geometric means and worst cells of twinmoe against every other contender."""
    names = list(dict.fromkeys(name for rows in results.rows.values() for name in rows))
    if SUBJECT not in names:
        return ""
    names.remove(SUBJECT)
    names += [best for best, peers in BEST_OF.items() if sum(n in peers for n in names) > 1]
    tokens = results.settings.tokens
    means = [
        "twinmoe's time over each contender's, geometric mean (below 1: twinmoe is faster)",
        _line("", [*tokens, "all", "cells"]),
    ]
    worst = ["worst cells"]
    for name in names:
        cells = ratios(results, name)
        if not cells:
            means.append(_line(f"  {name}", []) + "  no cell in common")
            continue
        label = f"  {name}"
        if name.startswith(SUBJECT):  # of a variant, the question is what it costs
            cells = {cell: 1 / ratio for cell, ratio in cells.items()}
            label = f"  {name.removeprefix(f'{SUBJECT}-')} / {SUBJECT}"
        columns = [[ratio for (_, t), ratio in cells.items() if t == count] for count in tokens]
        figures = [f"{geometric_mean(column):.3f}" for column in (*columns, cells.values())]
        means.append(_line(label, [*figures, len(cells)]))
        ranked = sorted(cells.items(), key=lambda cell: -cell[1])[:WORST_CELLS]
        listed = ", ".join(f"{ratio:.3f} {case} T={count}" for (case, count), ratio in ranked)
        worst.append(_line(label, []) + f"  {listed}")
    return "\n".join([*means, "", *worst, *_fp8_verdict(results)])
