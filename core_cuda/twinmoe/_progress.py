"""A progress line for long loads."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

QUIET_SECONDS = 2.0


@contextmanager
def progress(task: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the bytes just read. Only a terminal sees anything."""
    started, done, line = time.monotonic(), 0, ""

    def advance(count: int) -> None:
        nonlocal done, line
        done += count
        if time.monotonic() - started >= QUIET_SECONDS and sys.stderr and sys.stderr.isatty():
            line = (
                f"{task}: {done / 1e9:.1f} of {total_bytes / 1e9:.1f} GB ({done / total_bytes:.0%})"
            )
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)
