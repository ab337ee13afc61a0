"""`twinmoe check`: one layer in each framework, against float64 and against each other."""

import math
import time
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from twinmoe._checkpoints.experts import StoredExperts
from twinmoe._checkpoints.layer import StoredLayer
from twinmoe._checkpoints.loading import load_layer
from twinmoe._checkpoints.sources import read
from twinmoe._cli.runners import (
    Runner,
    choose_layer,
    median_seconds,
    open_runner,
    require_frameworks,
    show,
    show_layer,
)
from twinmoe._functional import layer as _layer
from twinmoe._weights import Array, Block, Experts, MixedExperts, unpacking
from twinmoe._weights.mixed import list_parts
from twinmoe._weights.trees import map_arrays

TOLERANCE = 0.01
TOKENS = 8

Wide = NDArray[np.float64]


class _Result(NamedTuple):
    on_gpu: bool
    y: NDArray[np.float32]
    error: float


def _sigmoid(x: Wide) -> Wide:
    y: Wide = np.exp(-np.logaddexp(0, -x))
    return y


_GATES: dict[str, Callable[[Wide, Wide], Wide]] = {
    "silu": lambda g, up: g * _sigmoid(g) * up,
    "gelu": lambda g, up: g * (1 + np.vectorize(math.erf)(g / 2**0.5)) / 2 * up,
    "gelu_tanh": lambda g, up: g * _sigmoid((8 / math.pi) ** 0.5 * (g + 0.044715 * g**3)) * up,
    "swiglu_oai": lambda g, up: g * _sigmoid(1.702 * g) * (up + 1),
    "situ": lambda g, up: 4 * np.tanh(g / 4) * _sigmoid(g) * 25 * np.tanh(up / 25),
}


def _run_expert(
    runner: Runner[Array], x: Wide, experts: Experts[Array], stored: StoredExperts, index: int
) -> Wide:
    place = index
    if isinstance(experts, MixedExperts):
        places = ((part, int(runner.download(own)[index])) for part, own in list_parts(experts))
        experts, place = max(places, key=itemgetter(1))
    one = map_arrays(itemgetter(slice(place, place + 1)), experts)
    weights = [
        runner.download(w)[0] for w in unpacking.dequantize(runner.call, one) if w is not None
    ]

    def project(x: Wide, part: int) -> Wide:
        bias = stored.projections[index][part].bias
        y: Wide = x @ weights[part].T
        return y + read(bias).astype(np.float64).T if bias else y

    up, limit = project(x, -2), experts.clamp or math.inf
    if experts.hidden_act == "relu2":
        return project(np.maximum(up, 0) ** 2, -1)
    gate = np.minimum(project(x, 0), limit)
    return project(_GATES[experts.hidden_act](gate, np.clip(up, -limit, limit)), -1)


def _reference(runner: Runner[Array], x: Array, block: Block[Array], layer: StoredLayer) -> Wide:
    """Follows the block's own routing, and dequantizes one expert at a time to bound memory."""
    ids, weights = map(runner.download, _layer.route(runner.call, x, block.router))
    wide = runner.download(x).astype(np.float64)
    y = np.zeros_like(wide)
    if block.shared and layer.shared:
        y = _run_expert(runner, wide, block.shared, layer.shared, 0)
    if block.shared_gate is not None:
        y *= _sigmoid(wide @ runner.download(block.shared_gate).T)
    for expert in np.unique(ids):
        tokens, slots = np.nonzero(ids == expert)
        outputs = _run_expert(runner, wide[tokens], block.experts, layer.experts, int(expert))
        np.add.at(y, tokens, weights[tokens, slots, None] * outputs)
    return y


def _try_framework(name: str, runner: Runner[Any], layer: StoredLayer) -> _Result:
    started = time.perf_counter()
    block = load_layer(runner.call, runner, layer)
    loading = time.perf_counter() - started
    inputs = np.random.default_rng(0).standard_normal((TOKENS, layer.experts.hidden_size))
    x = runner.upload(inputs.astype(ml_dtypes.bfloat16))
    run = runner.prepare(x, block)
    y = runner.download(run())
    seconds = median_seconds(run)
    want = _reference(runner, x, block, layer)
    error = float(np.linalg.norm(y - want) / max(np.linalg.norm(want), np.finfo(float).tiny))
    show(
        name,
        f"{runner.device_name}: error {error:.2%}, {seconds * 1e3:.3f} ms a call ({runner.mode}), "
        f"loaded in {loading:.2f} s",
    )
    return _Result(runner.on_gpu, y, error)


def _bits_differ(results: list[_Result]) -> bool:
    if len(results) < 2:
        show("bits", "not compared: only one framework is installed")
    elif len({result.on_gpu for result in results}) > 1:
        show("bits", "not compared: the frameworks ran on different devices")
    else:
        differ = len({result.y.tobytes() for result in results}) > 1
        show("bits", "DIFFERENT" if differ else "identical")
        return differ
    return False


def check(path: str, layer_index: int | None, title: str) -> bool:
    """Prints a report, and returns whether the layer passed."""
    layer = choose_layer(path, layer_index)
    installed = require_frameworks()
    show_layer(layer, title)
    show("input", f"{TOKENS} tokens in bfloat16")
    results = []
    for name in installed:
        runner = open_runner(name)
        results.append(_try_framework(name, runner, layer))
        runner.release()

    failures = ["the frameworks' bits differ"] if _bits_differ(results) else []
    if not all(result.error <= TOLERANCE for result in results):
        failures.append(f"the error against the dequantized weights is over {TOLERANCE:.0%}")
    show("result", f"FAILED: {'; '.join(failures)}" if failures else "passed")
    return not failures
