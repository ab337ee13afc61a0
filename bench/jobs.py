"""The work that a `Worker` is asked for by name. Only workers import this, and with it torch."""

import gc
import traceback
from importlib import import_module

import torch

from bench import timing
from bench.cases import Case, Settings
from bench.contenders import CONTENDERS
from bench.layers import LacksFormat, Layer
from bench.results import ERROR_LIMIT, Row
from bench.workload import make_batches, relative_error, touched_experts


def device_name(settings: Settings) -> str | None:
    if settings.device == "cpu":
        return "CPU"
    return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def probe(settings: Settings) -> None:
    """Raises after a kernel fault or a broken graph capture, both of which outlast their call."""
    torch.rand(1, device=settings.device).item()


def floor(case: Case, settings: Settings) -> Row:
    touched = {t: touched_experts(make_batches(case, t, settings)) for t in settings.tokens}
    return Row([case.floor_us(tokens, experts) for tokens, experts in touched.items()])


def _build(name: str, case: Case, settings: Settings) -> Layer:
    module, function = CONTENDERS[name].builder.split(":")
    layer: Layer = getattr(import_module(f"bench.layers.{module}"), function)(case, settings)
    return layer


def warm(name: str, case: Case, settings: Settings) -> None:
    """Fills a contender's compile cache on disk."""
    layer = _build(name, case, settings)
    for tokens in settings.tokens:
        torch.cuda.empty_cache()  # many of these processes share the GPU
        layer.run(make_batches(case, tokens, settings)[0])
    probe(settings)


def _fill(row: Row, name: str, case: Case, settings: Settings) -> None:
    layer = _build(name, case, settings)
    dense = layer.dense() if settings.check else None
    for tokens in settings.tokens:
        batches = make_batches(case, tokens, settings)
        probe(settings)  # also waits for the batches, which JAX reads on another stream
        y = layer.run(batches[0])
        if not y.isfinite().all():
            raise ArithmeticError(f"the output for {tokens} tokens is not finite")
        if dense:
            row.errors.append(relative_error(y, batches[0], dense))
        time = layer.clock(batches) if layer.clock else timing.graph_us(layer.run, batches)
        row.microseconds.append(time)
    if not all(error <= ERROR_LIMIT for error in row.errors):
        listed = ", ".join(f"{error:.2%}" for error in row.errors)
        row.failure = f"differs from the float32 layer by {listed}"
    if settings.host_time and name == "twinmoe":
        row.host_microseconds = timing.host_us(layer.run, make_batches(case, 1, settings))


def measure(name: str, case: Case, settings: Settings) -> Row:
    row = Row()
    try:
        gc.collect()  # the last contender's weights
        torch.cuda.empty_cache()
        _fill(row, name, case, settings)
    except LacksFormat as refusal:
        row.skipped = f"lacks the format {case.format}: {refusal}"
    except Exception as error:
        traceback.print_exc()
        row.failure = traceback.format_exception_only(error)[0].splitlines()[0]
    return row
