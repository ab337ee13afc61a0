"""Runs ops on real tensors. A call is validated once, and recognised cheaply after that."""

import math
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import _C, Tensor
from torch._C._dynamo.guards import TensorGuards
from twinmoe._declare import Op
from twinmoe._specs import Spec
from twinmoe.torch._arguments import Operands, Options, describe

_ALIGNMENT = 16
_STRIDED = torch.strided
_MAX_KEYS = 1024
_MAX_LAUNCHES_PER_KEY = 8

_data_ptr = Tensor.data_ptr
_dispatch: Any = _C  # its stubs lack the raw allocator

# The dispatch keys at which nothing happens to our ops, while no gradient is wanted.
_PLAIN_KEYS = reduce(
    or_,
    [
        _C.DispatchKeySet(getattr(_C.DispatchKey, name))
        for device in ("CPU", "CUDA")
        for name in (device, f"Autograd{device}", f"Autocast{device}")
    ],
    _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView),
).raw_repr()


def are_plain(keys: Any) -> bool:
    """Whether these dispatch keys hold no mode, transform, tracer or special kind of tensor."""
    return not keys.raw_repr() & ~_PLAIN_KEYS


def _layout(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    sizes = [max(size, 1) for size in spec.shape]
    strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    return spec.shape, strides, getattr(torch, spec.dtype)


def _readable(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Launch:
    """Everything about a validated call but its addresses and its stream.

    Attributes:
        fits: whether tensors match those validated in type, dtype, device, shape, strides,
            `requires_grad` and dispatch keys, the thread's own keys included.
        plain: whether the dispatcher only passes such tensors on to the kernel.
        requires_grad: whether any of them does.
    """

    def __init__(self, op: Op, operands: Operands, options: Options) -> None:
        specs, device = describe(op, operands)
        plan = op.plan(specs, options)
        given = [tensor for tensor in operands if tensor is not None]
        # One call into C++ compares what would take Python several times as long to read.
        self.fits = TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        keys = reduce(or_, map(_C._dispatch_keys, given), _C._dispatch_tls_local_include_set())
        self.plain = are_plain(keys - _C._dispatch_tls_local_exclude_set())
        self.requires_grad = any(tensor.requires_grad for tensor in given)
        self._contiguous = all(tensor.is_contiguous() for tensor in given)
        self._layouts = list(map(_layout, plan.results))
        self._scratch_bytes = max(plan.scratch.shape[0], 1)
        self._device = device
        self._ordinal = device.index if device.type == "cuda" else -1
        self._native = plan.native

    def run(self, given: list[Tensor]) -> tuple[Tensor, ...]:
        addresses = list(map(_data_ptr, given))
        if not self._contiguous or reduce(or_, addresses) % _ALIGNMENT:
            given = list(map(_readable, given))
            addresses = list(map(_data_ptr, given))
        results: tuple[Tensor, ...] = ()
        for shape, strides, dtype in self._layouts:
            result = torch.empty_strided(shape, strides, dtype=dtype, device=self._device)
            results += (result,)
            addresses.append(result.data_ptr())

        ordinal = self._ordinal
        stream = 0 if ordinal < 0 else _C._cuda_getCurrentRawStream(ordinal)
        # The scratch and any copies are freed at once: torch reuses them only later in this stream.
        if ordinal < 0 or ordinal != _C._cuda_getDevice():
            scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            self._native.run([*addresses, scratch.data_ptr()], ordinal, stream)
            return results
        # The same allocator without the cost of a tensor. It serves the current device.
        addresses.append(
            _dispatch._cuda_cudaCachingAllocator_raw_alloc(self._scratch_bytes, stream)
        )
        try:
            self._native.run(addresses, ordinal, stream)
        finally:
            _dispatch._cuda_cudaCachingAllocator_raw_delete(addresses[-1])
        return results


_LAUNCHES: dict[object, tuple[Launch, ...]] = {}


def _key(op: Op, operands: Operands, options: Options, first: Tensor) -> object:
    # The types tell which operands are given, and 1 from True. `Launch.fits` checks the rest.
    return op, options, first.numel(), first.get_device(), tuple(map(type, operands + options))


def find(op: Op, operands: Operands, options: Options, given: list[Tensor]) -> Launch | None:
    """The launch of an earlier call like this one. `given` is the operands that are not None."""
    try:
        for tensor in given:
            if tensor.is_nested or tensor.layout is not _STRIDED:
                return None  # `fits` aborts the process on a tensor that has no strides
        launches = _LAUNCHES.get(_key(op, operands, options, given[0]), ())
    except (AttributeError, IndexError, TypeError):
        return None  # a symbolic size, or a wrong type that the checks will name
    for launch in launches:
        if launch.fits(*given):
            return launch
    return None


def run(op: Op, operands: Operands, options: Options) -> tuple[Tensor, ...]:
    given = [tensor for tensor in operands if tensor is not None]
    launch = find(op, operands, options, given)
    if launch is None:
        launch = Launch(op, operands, options)
        if len(_LAUNCHES) >= _MAX_KEYS:
            _LAUNCHES.clear()  # unlike evicting the oldest, this needs no lock
        key = _key(op, operands, options, given[0])
        _LAUNCHES[key] = (launch, *_LAUNCHES.get(key, ()))[:_MAX_LAUNCHES_PER_KEY]
    return launch.run(given)
