"""What a run has measured so far."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path
from statistics import median

from bench.suites.cases import Settings

# By the activations' recipe, since the float32 layer does not quantize them.
ERROR_LIMITS = {None: 0.01, "fp8": 0.1, "fp8_token": 0.1, "nvfp4": 0.3}
SAVED_SETTINGS = "command", "dtype", "routing", "batch_invariant", "activations", "rounds", "tokens"
PACKAGES = "twinmoe", "torch", "jax", "triton", "vllm", "humming-kernels"


@dataclass
class Row:
    """One contender on one case. The lists follow the token counts, and end early on a failure.

    Attributes:
        errors: relative to the dense float32 layer.
        spread: between the fastest and the slowest turn, as a share of the median.
        wire_bytes: that one rank hands to the others.
        skipped: why the contender cannot run this case.
        failure: what went wrong when it tried.
    """

    microseconds: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    host_microseconds: float | None = None
    skipped: str | None = None
    failure: str | None = None
    wire_bytes: list[int] = field(default_factory=list)
    spread: list[float] = field(default_factory=list)


def median_row(rows: list[Row]) -> Row:
    """The first with the median of their times, unless the last has failed."""
    if rows[-1].failure:
        return rows[-1]
    columns = list(zip(*(row.microseconds for row in rows), strict=True))
    spread = [round((max(column) - min(column)) / median(column), 3) for column in columns]
    return replace(rows[0], microseconds=[median(column) for column in columns], spread=spread)


def find_versions() -> dict[str, str]:
    """Of those packages that are installed."""
    return {
        name: found.version for name in PACKAGES for found in islice(distributions(name=name), 1)
    }


@dataclass
class Results:
    """`rows` goes by case, then by contender, with "floor" as the first contender.

    `columns` holds the sizes of those cases that do not follow the settings' token counts.
    `unfinished` names the case whose turns are under way.
    """

    device: str
    settings: Settings
    rows: dict[str, dict[str, Row]] = field(default_factory=dict)
    columns: dict[str, tuple[int, ...]] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=find_versions)
    unfinished: str | None = None

    @property
    def failures(self) -> list[str]:
        return [
            f"{name} on {case}: {row.failure}"
            for case, rows in self.rows.items()
            for name, row in rows.items()
            if row.failure
        ]

    def time(self, case: str, size: int, *names: str) -> float | None:
        """The least time of those contenders that ran a case without failing."""
        rows, sizes = self.rows.get(case, {}), self.columns.get(case, self.settings.tokens)
        timed = (row for name in names if (row := rows.get(name)) and not row.failure)
        times = (row.microseconds[sizes.index(size)] for row in timed if row.microseconds)
        return min(times, default=None)

    def save(self, path: Path | None) -> None:
        """Each field of `Row` becomes a table by case and contender, without its empty entries."""
        if path is None:
            return
        head: dict[str, object] = {
            "device": self.device,
            "versions": self.versions,
            "unfinished": self.unfinished,
        }
        head |= {key: getattr(self.settings, key) for key in SAVED_SETTINGS}
        tables: dict[str, Mapping[str, object]] = {"columns": self.columns}
        for key in asdict(Row()):
            by_case = {
                case: {name: _short(v) for name, row in rows.items() if (v := getattr(row, key))}
                for case, rows in self.rows.items()
            }
            tables[key] = {case: entries for case, entries in by_case.items() if entries}
        lines = _entries(head, " ")
        for key, table in tables.items():  # a line for each case
            body = ",".join(f"\n{line}" for line in _entries(table, "  "))
            lines.append(f' "{key}": {{{body}}}')
        # Renamed into place, so that a run killed here keeps the cases before.
        draft = path.with_name(path.name + ".partial")
        draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        """Without the case at which the run was cut off, since some turns at that are missing."""
        document = json.loads(path.read_text())
        saved = {key: document[key] for key in SAVED_SETTINGS if key in document}
        settings = replace(Settings(**saved), tokens=tuple(document["tokens"]))
        columns = {case: tuple(sizes) for case, sizes in document.get("columns", {}).items()}
        results = cls(document["device"], settings, {}, columns, document.get("versions", {}))
        for key in asdict(Row()):
            for case, entries in document.get(key, {}).items():
                for name, value in entries.items():
                    setattr(results.rows.setdefault(case, {}).setdefault(name, Row()), key, value)
        results.rows.pop(document.get("unfinished"), None)
        return results


def _short(value: object) -> object:
    if isinstance(value, list):
        return [_short(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _entries(table: Mapping[str, object], indent: str) -> list[str]:
    return [f"{indent}{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
