"""Gradients on any back end, and their reference: torch's autograd in float64, on plain weights."""

import dataclasses

import ml_dtypes
import numpy as np
import torch

from tests.support import oracle
from twinmoe._functional.gradients import DERIVATIVES
from twinmoe._weights import Lora

TOLERANCE = 0.01

ACTIVATIONS = {
    "silu": lambda gate, up: torch.nn.functional.silu(gate) * up,
    "gelu": lambda gate, up: torch.nn.functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: torch.nn.functional.gelu(gate, approximate="tanh") * up,
    "swiglu_oai": lambda gate, up: gate * (1.702 * gate).sigmoid() * (up + 1),
    "situ": lambda gate, up: 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh(),
    "relu2": lambda gate, up: up.relu() ** 2,
}


def wide(array):
    return None if array is None else torch.from_numpy(np.asarray(array).astype(np.float64))


def random_like(array, seed=7):
    return np.random.default_rng(seed).standard_normal(array.shape, np.float32).astype(array.dtype)


def random_lora(layer, ranks=(8, 8, 8), dtype="bfloat16", scale=0.7):
    """`ranks` are the gate's, up's and down's. Each adapter is about as large as its weight."""
    rng, arrays = np.random.default_rng(5), {}
    for name, rank, values in zip(("gate", "up", "down"), ranks, layer.values, strict=True):
        if rank:
            experts, outputs, inputs = values.shape
            arrays[f"{name}_a"] = rng.normal(0, inputs**-0.5, (experts, rank, inputs)).astype(dtype)
            arrays[f"{name}_b"] = rng.normal(0, rank**-0.5, (experts, outputs, rank)).astype(dtype)
    return Lora(**arrays, scale=scale)


def lora_operands(lora):
    fields = dataclasses.asdict(lora).items() if lora else ()
    return {f"lora_{name}": array for name, array in fields if isinstance(array, np.ndarray)}


def expected(function, dy, **arrays):
    """The result of `function` on float64 tensors as "y", and the gradient of each."""
    leaves = {name: wide(array).requires_grad_() for name, array in arrays.items()}
    y = function(**leaves)
    gradients = torch.autograd.grad(y, [*leaves.values()], wide(dy), materialize_grads=True)
    return {"y": y.detach().numpy()} | {
        n: g.numpy() for n, g in zip(leaves, gradients, strict=True)
    }


def plain_moe(layer, ids, x, weights, scale=1.0, **lora):
    """A `layers.Layer` on tensors, with the `lora_operands`."""
    options, y = layer.options, x * 0

    def project(index, expert, rows):
        name, bias = ("gate", "up", "down")[index], layer.biases[index]
        weight = wide(layer.values[index][expert])
        if f"lora_{name}_a" in lora:
            weight = (
                weight + scale * lora[f"lora_{name}_b"][expert] @ lora[f"lora_{name}_a"][expert]
            )
        return rows @ weight.T + (0 if bias is None else wide(bias[expert]))

    for expert in range(len(layer.values[1])):
        tokens, slots = map(torch.from_numpy, np.nonzero(ids == expert))
        share = weights[tokens, slots][:, None]
        before, after = (share, 1) if options.get("weight_inputs") else (1, share)
        rows = before * x[tokens]
        gate = None if layer.values[0] is None else project(0, expert, rows)
        up = project(1, expert, rows)
        if clamp := options.get("clamp"):
            gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
        inputs = ACTIVATIONS[options.get("hidden_act", "silu")](gate, up)
        y = y.index_add(0, tokens, after * project(2, expert, inputs))
    return y


def plain_route(router, ids, x, weight, bias=0, expert_scales=None):
    """The weights of `ids`, with the options of `router`."""
    logits, ids = x @ weight.T + bias, torch.from_numpy(ids).long()
    scores = {
        "softmax": lambda: logits.softmax(1),
        "sigmoid": logits.sigmoid,
        "sqrt_softplus": lambda: torch.nn.functional.softplus(logits, threshold=50).sqrt(),
    }[router.scoring]()
    chosen = scores.gather(1, ids.clamp(min=0)) * (ids >= 0)
    if router.renormalize:
        chosen = chosen / (chosen.sum(1, keepdim=True) + 1e-20)
    return chosen * router.scaling_factor * (1 if expert_scales is None else expert_scales[ids])


def pull_back(backend, function, dy, *args, **kwargs):
    """For a function of the core that calls one op: its result as "y", and its gradients."""
    found = {}

    def spy(op, operands, options):
        given = dict(zip((*op.operands, *op.options), (*operands, *options), strict=True))
        derivative, settings = DERIVATIVES[op], dict(zip(op.options, options, strict=True))
        results, saved = derivative.forward(backend.call, given)
        wanted = [name for name in derivative.operands if given.get(name) is not None]
        wanted = wanted[given.get("x_scales") is not None :]  # an x in FP8 has none
        gradients = derivative.backward(backend.call, saved | settings, wanted, backend.put(dy))
        found.update({name: gradients[name] for name in wanted if name in gradients})
        found["y"] = results[derivative.results[0]]
        return results

    def run(*args, **kwargs):
        function(spy, *args, **kwargs)
        return found

    return backend.run(run, *args, **kwargs)


def assert_near(got, want, tolerance=TOLERANCE):
    """Each array as a whole, and more loosely each token's rows, so that none can hide."""
    for name, array in want.items():
        error = oracle.relative_error(got[name], array)
        assert error <= tolerance, f"{name} is off by {error:.2%}"
        if name in ("x", "y") and array.shape[-1] >= 16:
            floor = float(ml_dtypes.finfo(got[name].dtype).tiny)
            rows = oracle.relative_error(got[name].astype(float) + floor, array + floor, axis=-1)
            assert rows.max(initial=0) <= 3 * tolerance, f"row {rows.argmax()} of {name} is wrong"
