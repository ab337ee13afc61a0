"""Runs ops on real tensors. A call is validated once, and recognised cheaply after that."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import _C, Tensor
from torch._C._dynamo import guards
from twinmoe import _native
from twinmoe._declare import Op, Plan
from twinmoe._specs import Spec
from twinmoe.torch._arguments import Operands, Options, describe

_ALIGNMENT = 16
_MAX_KEYS = 1024
_MAX_LAUNCHES_PER_KEY = 8

# Reasons that a launch may have to go through the dispatcher.
NOT_PLAIN, REQUIRES_GRAD = 1, 2

_REPEATER = _native.Repeater(
    address=Tensor.data_ptr,
    size=Tensor.numel,
    device=Tensor.get_device,
    lacks_strides=vars(_C.TensorBase)["is_nested"].__get__,  # TensorGuards would abort on one
    enter_device=getattr(_C, "_cuda_exchangeDevice", None),
    leave_device=getattr(_C, "_cuda_maybeExchangeDevice", None),
    current_stream=getattr(_C, "_cuda_getCurrentRawStream", None),
    # The caching allocator, without the cost of a tensor.
    allocate=getattr(_C, "_cuda_cudaCachingAllocator_raw_alloc", None),
    release=getattr(_C, "_cuda_cudaCachingAllocator_raw_delete", None),
)
_LAUNCHES: dict[object, tuple[_native.Launch, ...]] = {}

repeat = partial(_REPEATER.repeat, _LAUNCHES)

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


def _allocator(spec: Spec, device: torch.device) -> Callable[[], Tensor]:
    """Makes a contiguous result on the current device, as compiled code does: with no dispatch."""
    sizes = [max(size, 1) for size in spec.shape]
    strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    allocate = getattr(guards, f"_empty_strided_{device.type}")
    return partial(allocate, spec.shape, strides, getattr(torch, spec.dtype))


def _readable(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _prepare(plan: Plan, given: list[Tensor]) -> _native.Launch:
    keys = reduce(or_, map(_C._dispatch_keys, given), _C._dispatch_tls_local_include_set())
    plain = are_plain(keys - _C._dispatch_tls_local_exclude_set())
    return _native.Launch(
        plan.native,
        # Type, dtype, device, shape, strides, requires_grad and dispatch keys, the thread's too.
        fits=guards.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None).check,
        allocators=tuple(_allocator(spec, given[0].device) for spec in plan.results),
        device=given[0].get_device(),
        traits=NOT_PLAIN * (not plain) | REQUIRES_GRAD * any(t.requires_grad for t in given),
    )


def run(op: Op, operands: Operands, options: Options) -> tuple[Tensor, ...]:
    if results := repeat(op, operands, options, 0):
        return results
    specs, _ = describe(op, operands)
    operands = tuple(map(_readable, operands))
    if results := repeat(op, operands, options, 0):
        return results
    launch = _prepare(op.plan(specs, options), [t for t in operands if t is not None])
    if len(_LAUNCHES) >= _MAX_KEYS:
        _LAUNCHES.clear()  # unlike evicting the oldest, this needs no lock
    key = _REPEATER.key(op, operands, options)
    _LAUNCHES[key] = (launch, *_LAUNCHES.get(key, ()))[:_MAX_LAUNCHES_PER_KEY]
    return _REPEATER.run(launch, operands)
