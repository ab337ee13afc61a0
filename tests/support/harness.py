"""Every back end behind one interface, which takes and returns NumPy arrays.

`torch-*` and `jax-*` go through the public functions. `guarded-*` run the native library directly,
on poisoned buffers between guard bytes. `emulated` runs the CUDA kernels' source on the CPU,
and `emulated-hopper` does so as on a GPU that has wgmma.
"""

import dataclasses
import importlib
import math
from functools import partial
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from tests.support import oracle
from twinmoe import _host, _native
from twinmoe._explain import describe_gpu
from twinmoe._functional import activations, stages
from twinmoe._functional import layer as _layer
from twinmoe._specs import Spec
from twinmoe._weights import packing, quantizing, unpacking
from twinmoe._weights.frontend import Frontend

ACTIVATION_DTYPES = ("bfloat16", "float16")
FLOAT_DTYPES = (*ACTIVATION_DTYPES, "float32")
GUARD_BYTES = 4096


def tree_map(function, tree, leaf=np.ndarray):
    """Maps the arrays in tuples, dicts and dataclasses, and keeps everything else."""
    if isinstance(tree, leaf):
        return function(tree)
    if isinstance(tree, dict):
        return {key: tree_map(function, value, leaf) for key, value in tree.items()}
    if isinstance(tree, tuple):
        items = [tree_map(function, item, leaf) for item in tree]
        return tree._make(items) if hasattr(tree, "_make") else tuple(items)
    if dataclasses.is_dataclass(tree):
        return dataclasses.replace(tree, **tree_map(function, vars(tree), leaf))
    return tree


def leaves(tree):
    found = []
    tree_map(found.append, tree)
    return found


def spec_of(array):
    return None if array is None else Spec(array.shape, array.dtype.name)


def describe(arrays):
    return {name: spec_of(array) for name, array in arrays.items()}


def as_bytes(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def assert_same_bits(got, want):
    for a, b in zip(leaves(got), leaves(want), strict=True):
        assert spec_of(a) == spec_of(b)
        bits = f"u{a.itemsize}"
        np.testing.assert_array_equal(a.view(bits), b.view(bits))


def assert_close(got, want, note="", narrowings=3):
    """Holds [T, H] outputs to the error of narrowing so many times.

    Narrowing the activations, each expert's output and their sum gives about 0.75 of a unit
    roundoff in all: 0.29% in bfloat16 and 0.036% in float16. A single row scatters more.
    """
    roundoff = float(ml_dtypes.finfo(got.dtype).eps) / 2 * math.sqrt(narrowings / 3)
    rows = oracle.relative_error(got, want, axis=-1)
    wrong = np.flatnonzero(~(rows <= 2 * roundoff))
    assert not wrong.size, f"{wrong.size} wrong rows {wrong[:8]}, errors {rows[wrong[:8]]} {note}"
    error = oracle.relative_error(got, want)
    live_rows = max(1, np.count_nonzero(rows))
    assert error <= roundoff * (1 + 1 / live_rows), f"error {error:.3%} {note}"


class Backend:
    """The public functions and the packers. Subclasses say how arrays get there and back."""

    array_type = np.ndarray

    def put(self, array):
        return array

    def get(self, array):
        return array

    def run(self, function, *args, **kwargs):
        args, kwargs = tree_map(self.put, (args, kwargs))
        return tree_map(self.get, function(*args, **kwargs), self.array_type)

    def __getattr__(self, name):
        return partial(self.run, getattr(self.module, name))

    def pack_experts(self, *args, **kwargs):
        return self.run(packing.pack_experts, self.call, *args, **kwargs)

    def unpack(self, weights):
        return self.run(unpacking.unpack, self.call, weights)

    def pack_weight(self, *args, **kwargs):
        return self.run(packing.pack_weight, self.call, *args, **kwargs)


class Core(Backend):
    """The core over a `call` on NumPy arrays. A GPU has `monitors`, which keep its failures."""

    def __init__(self, call, monitors=None):
        self.monitors = monitors
        options = {"activations": None, "batch_invariant": False}

        def masked(x, counts, group_size=128, **given):
            defaults = {"format": "fp8", "global_scale": None, "zero_padding": False}
            defaults |= {"power_of_two_scales": False, "column_major_scales": False}
            return activations.masked_quantize(call, x, counts, group_size, **defaults | given)

        self.call = call
        self.frontend = frontend = Frontend(call, describe, np, np.ndarray.astype, lambda _: True)
        self.module = SimpleNamespace(
            route=partial(_layer.route, call),
            moe=partial(_layer.moe, call, **options),
            moe_batched=partial(
                _layer.moe_batched, call, **options, weights=None, expected_count=None
            ),
            moe_block=partial(_layer.moe_block, call, **options),
            linear=partial(_layer.linear, call, batch_invariant=False),
            quantize_experts=partial(quantizing.quantize_experts, frontend),
            quantize_weight=partial(quantizing.quantize_weight, frontend),
            dequantize=partial(unpacking.dequantize, call),
            nvfp4_quantize=partial(activations.nvfp4_quantize, call, global_scale=None),
            nvfp4_dequantize=partial(
                activations.nvfp4_dequantize, call, global_scale=None, dtype="float32"
            ),
            masked_silu_mul=partial(activations.masked_silu_mul, call, zero_padding=False),
            masked_quant=partial(masked, gated=False),
            masked_act_quant=partial(masked, gated=True),
            group_tokens=partial(stages.group_tokens, call),
            grouped_matmul=partial(stages.grouped_matmul, call, batch_invariant=False),
            combine_tokens=partial(stages.combine_tokens, call),
        )


class Torch(Backend):
    def __init__(self, device):
        self.torch = importlib.import_module("torch")
        self.module = importlib.import_module("twinmoe.torch")
        self.call, self.frontend = self.module._binding.call, self.module._packing.FRONTEND
        self.array_type, self.device = self.torch.Tensor, device

    # Arrays cross as integers, because torch does not know NumPy's bfloat16.
    def put(self, array):
        bits = self.torch.from_numpy(array.copy().view(f"i{array.itemsize}"))
        return bits.view(getattr(self.torch, array.dtype.name)).to(self.device)

    def get(self, tensor):
        assert tensor.device.type == self.device
        bits = tensor.cpu().view(getattr(self.torch, f"int{8 * tensor.itemsize}"))
        return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))


class Jax(Backend):
    def __init__(self, device):
        self.jax = importlib.import_module("jax")
        self.module = importlib.import_module("twinmoe.jax")
        self.call, self.frontend = self.module._binding.call, self.module._packing.FRONTEND
        self.array_type, self.device = self.jax.Array, self.jax.devices(device)[0]

    def put(self, array):
        return self.jax.device_put(array, self.device)

    def get(self, array):
        assert array.devices() == {self.device}
        return np.asarray(array)

    def run(self, function, *args, **kwargs):
        # By default JAX narrows 64-bit arrays before twinmoe sees them.
        with self.jax.enable_x64(any(array.itemsize == 8 for array in leaves((args, kwargs)))):
            return super().run(function, *args, **kwargs)


def _run_on_cpu(native, spans, head, size, poison):
    arena = np.full(size, poison, np.uint8)
    arena[: len(head)] = head
    native.run([arena.ctypes.data + span.start for span in spans], -1, 0)
    return arena[: len(head)], arena[spans[-1].stop :]


def _run_on_cuda(native, spans, head, size, poison):
    import torch

    arena = torch.full((size,), poison, dtype=torch.uint8, device="cuda")
    arena[: len(head)] = torch.from_numpy(head)
    stream = torch.cuda.current_stream().cuda_stream
    native.run([arena.data_ptr() + span.start for span in spans], arena.device.index, stream)
    # Work queued behind a kernel that waits for other ranks can hold up theirs, in the same queue.
    torch.cuda.current_stream().synchronize()
    after = torch.cat([arena[: len(head)], arena[spans[-1].stop :]]).cpu().numpy()
    return after[: len(head)], after[len(head) :]


# Each starts an arena with `head`, and returns what then lies before and after the scratch.
RUN_IN_ARENA = {"cpu": _run_on_cpu, "cuda": _run_on_cuda}


def guarded_call(device, poison, op, operands, options):
    """Runs an op in one arena of `poison` bytes, where only results and scratch may change."""
    plan = op.plan([spec_of(array) for array in operands], options)
    given = [as_bytes(array) for array in operands if array is not None]
    spans, end = [], GUARD_BYTES
    for spec in [*filter(None, map(spec_of, operands)), *plan.results, plan.scratch]:
        size = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
        spans.append(slice(end, end + size))
        end += size + -size % 256 + GUARD_BYTES
    before = np.full(spans[-1].start, poison, np.uint8)
    for span, data in zip(spans, given, strict=False):
        before[span] = data
    after, tail = RUN_IN_ARENA[device](plan.native, spans, before, end, poison)

    assert (tail == poison).all(), f"{op.name} wrote past its scratch"
    results = []
    for span, spec in zip(spans[len(given) : -1], plan.results, strict=True):
        before[span] = after[span]
        results.append(after[span].copy().view(spec.dtype).reshape(spec.shape))
    assert np.array_equal(after, before), f"{op.name} wrote outside its results"
    return tuple(results)


def guarded(device, poison=0xFF):
    """The default poison reads as NaN in every float type."""
    return Core(partial(guarded_call, device, poison), _native if device == "cuda" else None)


HOST = Core(_host.call)


def make_backend(name):
    if name.startswith("emulated"):
        from tests.support import emulator

        # Few enough to be quick, and odd so that the work rarely divides evenly.
        emulator.set_sm_count(3, hopper=name == "emulated-hopper")
        return Core(emulator.call, emulator)
    kind, device = name.split("-")
    return {"torch": Torch, "jax": Jax, "guarded": guarded}[kind](device)


def backend_params(*kinds):
    """Each kind on each of its devices, unless it names one."""
    params = []
    for kind in kinds:
        if kind.startswith("emulated"):
            params.append(kind)
        elif kind.endswith("-cuda"):
            params.append(pytest.param(kind, marks=pytest.mark.gpu))
        else:
            params += [f"{kind}-cpu", pytest.param(f"{kind}-cuda", marks=pytest.mark.gpu)]
    return params


def describe_device(backend):
    if not backend.endswith("cuda"):
        return describe_gpu(3, 9 if backend == "emulated-hopper" else 8, 228)
    import torch

    facts = torch.cuda.get_device_properties()
    gpu = describe_gpu(
        facts.multi_processor_count, facts.major, facts.shared_memory_per_multiprocessor >> 10
    )
    if _native.cuda_architectures().endswith("@90"):
        return describe_gpu(gpu.sms, 8, 164)
    return gpu._replace(has_wgmma=gpu.has_wgmma and "90a" in _native.cuda_architectures())


def only(*kinds):
    """Chooses a test's back ends: JAX compiles for each new shape, and the emulator is slow."""
    return pytest.mark.parametrize("backend", backend_params(*kinds), indirect=True)


def sanitized(**chosen):
    """Marks `sanitizer` a test's cases on `torch-cuda` whose parameters have the listed values.

    That back end gives each array an allocation of its own, whose bounds memcheck knows.
    """
    return pytest.mark.sanitized(**chosen)


every_kernel = only("guarded", "emulated", "emulated-hopper")
every_backend = only("torch", "jax", "guarded", "emulated")
each_dtype = pytest.mark.parametrize("dtype", ACTIVATION_DTYPES)
