"""The cached eager launch: a call is validated once, and recognised cheaply after that.

csrc/api/python/eager_launch.h looks launches up and runs them. This module fills the cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from twinmoe import _native
from twinmoe._declare import Op, Plan
from twinmoe._specs import Spec
from twinmoe.torch import _launch, _private
from twinmoe.torch._arguments import Operands, Options

_MAX_KEYS = 1024
_MAX_LAUNCHES_PER_KEY = 8

Results = tuple[Tensor, ...]


class LaunchCache:
    def __init__(self, private: _private.Eager) -> None:
        self.launches: dict[object, tuple[_native.CachedLaunch, ...]] = {}
        self._private = private
        self._launcher = _native.EagerLauncher(private)
        self._run_cached = partial(self._launcher.run_cached, self.launches)
        self.skip_dispatcher = partial(self._launcher.skip_dispatcher, self.launches)

    def serve(self, op: Op, overload: object) -> None:
        """Lets the op's `torch.ops` object, which compiled code calls, skip the dispatcher."""
        count, skip_dispatcher = len(op.operands), self.skip_dispatcher

        def call(dispatch: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
            if len(args) >= count and not kwargs:
                results = skip_dispatcher(op, args[:count], args[count:])
                if results is not None:
                    return results[0] if len(results) == 1 else results
            return dispatch(*args, **kwargs)

        self._private.put_before(overload, call)

    def run(self, op: Op, operands: Operands, options: Options) -> Results:
        """The op's kernel, which the dispatcher calls last. It caches a call that is new."""
        if (results := self._run_cached(op, operands, options)) is not None:
            return results
        specs, operands = _launch.make_readable(op, operands)
        if (results := self._run_cached(op, operands, options)) is not None:  # on the copies
            return results
        launch = self._prepare(op.plan(specs, options), [t for t in operands if t is not None])
        if len(self.launches) >= _MAX_KEYS:
            self.launches.clear()  # unlike evicting the oldest, this needs no lock
        key = self._launcher.key(op, operands, options)
        self.launches[key] = (launch, *self.launches.get(key, ()))[:_MAX_LAUNCHES_PER_KEY]
        return self._launcher.run(launch, operands)

    def _prepare(self, plan: Plan, given: list[Tensor]) -> _native.CachedLaunch:
        return _native.CachedLaunch(
            plan.native,
            matches=self._private.matcher(given),
            operand_sizes=[(tensor.numel(), tensor.element_size()) for tensor in given],
            allocators=tuple(self._allocator(spec, given[0].device) for spec in plan.results),
            device=given[0].get_device(),
            plain=self._private.keys.call_is_plain(given),
            requires_grad=any(tensor.requires_grad for tensor in given),
        )

    def _allocator(self, spec: Spec, device: torch.device) -> Callable[[], Tensor]:
        sizes = [max(size, 1) for size in spec.shape]
        strides = tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        allocate = self._private.empty_strided[device.type]
        return partial(allocate, spec.shape, strides, getattr(torch, spec.dtype))


CACHE = LaunchCache(_private.EAGER) if _private.EAGER else None
