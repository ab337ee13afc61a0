"""Runs the contenders over the cases, reporting as it goes."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

from bench.contenders.registry import CONTENDERS, obstacle
from bench.harness import report
from bench.harness.results import Results, Row, median_row
from bench.harness.worker import Worker, WorkerError
from bench.suites.cases import AnyCase, Settings

MOST_COMPILERS = 14  # each holds a layer on the GPU
COMPILE_SECONDS = 600


def compile_jobs(
    names: Sequence[str], cases: Mapping[str, AnyCase], settings: Settings
) -> list[tuple[str, AnyCase]]:
    """Pairs that between them make every contender compile all that it will need."""
    jobs: dict[tuple[str, object], tuple[str, AnyCase]] = {}
    for name in names:
        scope = CONTENDERS[name].compiles
        for case in cases.values():
            if scope and not obstacle(name, case, settings.peers, settings.dtype):
                jobs.setdefault((name, case.format if scope == "format" else case), (name, case))
    return list(jobs.values())


def _compile(name: str, case: AnyCase, settings: Settings) -> None:
    with closing(Worker(COMPILE_SECONDS)) as worker:
        try:
            worker.call("warm", name, case, settings)
        except WorkerError as error:
            print(f"{name} was not compiled ahead for {case}: {error}", flush=True)


def compile_ahead(jobs: Iterable[tuple[str, AnyCase, Settings]]) -> None:
    """Side by side. Nothing can be timed until these have left the GPU."""
    with ThreadPoolExecutor(min(MOST_COMPILERS, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda job: _compile(*job), jobs))


def find_device(worker: Worker, settings: Settings) -> str:
    device: str | None = worker.call("device_name", settings)
    if device is None:
        raise WorkerError("torch finds no CUDA GPU")
    return device


def measure(worker: Worker, name: str, case: object, settings: Settings) -> Row:
    row = _ask(worker, "measure", name, case, settings)
    if row.failure:
        with suppress(WorkerError):  # a failed probe replaces the process
            worker.call("probe", settings)
    return row


def _ask(worker: Worker, job: str, *arguments: object) -> Row:
    try:
        row: Row = worker.call(job, *arguments)
    except WorkerError as error:
        return Row(failure=str(error))
    return row


def take_turns(
    worker: Worker, names: Sequence[str], case: AnyCase, settings: Settings
) -> Iterator[tuple[str, Row]]:
    """After each turn, a contender's row so far. One that fails takes no more."""
    turns: dict[str, list[Row]] = {}
    for name in names:
        if reason := obstacle(name, case, settings.peers, settings.dtype):
            yield name, Row(skipped=reason)
        else:
            turns[name] = [measure(worker, name, case, settings)]
            yield name, turns[name][0]
    again = replace(settings, check=False, host_time=False)  # a row keeps its first turn's
    for _ in range(1, settings.rounds):
        for name, rows in turns.items():
            if not rows[-1].failure:
                rows.append(measure(worker, name, case, again))
                yield name, median_row(rows)


def run(
    names: Sequence[str], cases: Mapping[str, AnyCase], settings: Settings, json_path: Path | None
) -> Results:
    started = time.monotonic()
    with closing(Worker(settings.timeout)) as worker:
        device = find_device(worker, settings)
        if not settings.compiled:
            compile_ahead((*job, settings) for job in compile_jobs(names, cases, settings))
        mode = ", twinmoe batch-invariant" if settings.batch_invariant else ""
        if settings.activations:
            mode += f", twinmoe with {settings.activations} activations"
        seconds = time.monotonic() - started
        how = f"{settings.dtype}, {settings.routing} routing{mode}"
        print(f"{device}, {how}; ready in {seconds:.0f} s")
        print("microseconds by token count; the floor is an H100's", flush=True)

        results = Results(device, settings)
        for label, case in cases.items():
            rows = results.rows[label] = {"floor": _ask(worker, "floor", case, settings)}
            results.unfinished = label
            for name, row in take_turns(worker, names, case, settings):
                rows[name] = row
                results.save(json_path)
            results.unfinished = None
            results.save(json_path)
            print(f"\n{report.case_table(label, settings.tokens, rows)}", flush=True)
    return results
