"""Every name of torch's that is not public. A release may drop any of them.

They come in groups, each of which is None if this torch lacks one of its names. Calls then take the
ordinary dispatcher and public functions, which give the same bits more slowly.
"""

from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.utils import _pytree

Group = TypeVar("Group")

pytree = _pytree  # without a fallback, as torch has no public way to register a pytree
_C: Any = torch._C


class DispatchKeys:
    """Reads which of the dispatcher's layers a call would pass through."""

    def __init__(self) -> None:
        self._of_tensor = _C._dispatch_keys
        self._included = _C._dispatch_tls_local_include_set
        self._excluded = _C._dispatch_tls_local_exclude_set
        self._bits = _C.DispatchKeySet.raw_repr
        # Nothing happens to our ops at these keys, as long as no gradient is wanted.
        names = ["BackendSelect", "ADInplaceOrView"]
        names += [
            kind + where for kind in ("", "Autograd", "Autocast") for where in ("CPU", "CUDA")
        ]
        sets = [_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names]
        self._plain = self._bits(reduce(or_, sets))

    def are_plain(self, keys: Any) -> bool:
        """Whether the keys hold no mode, transform, tracer or special kind of tensor."""
        return not self._bits(keys) & ~self._plain

    def call_is_plain(self, tensors: list[Tensor]) -> bool:
        # A tensor's own keys count even while they are excluded, since TensorGuards ignores some.
        own = map(self._of_tensor, tensors)
        return self.are_plain(reduce(or_, own, self._included() - self._excluded()))


class Eager:
    """What the cached eager launch needs. The first attributes are `_native.EagerHooks`."""

    def __init__(self) -> None:
        def cuda(name: str) -> Any:
            return getattr(_C, name) if torch.version.cuda else None

        self.address = Tensor.data_ptr
        self.size = Tensor.numel
        self.device = Tensor.get_device
        self.is_nested = vars(_C.TensorBase)["is_nested"]
        self.storage = Tensor.untyped_storage
        self.storage_offset = Tensor.storage_offset
        self.cpu_threads = torch.get_num_threads
        self.is_grad_enabled = torch.is_grad_enabled
        self.has_torch_function = torch.overrides.has_torch_function
        # A dispatch mode, a profiler or forward-mode autograd must see every call.
        self.watchers = _C._len_torch_dispatch_stack, _C._autograd._profiler_enabled
        self.settings = [
            (profiler, "_is_profiler_enabled", False),
            (forward_ad, "_current_level", -1),
        ]
        for module, name, _ in self.settings:
            getattr(module, name)
        self.enter_device = cuda("_cuda_exchangeDevice")
        self.leave_device = cuda("_cuda_maybeExchangeDevice")
        self.current_stream = cuda("_cuda_getCurrentRawStream")
        # The caching allocator, without the cost of a tensor.
        self.allocate = cuda("_cuda_cudaCachingAllocator_raw_alloc")
        self.release = cuda("_cuda_cudaCachingAllocator_raw_delete")

        guards = _C._dynamo.guards
        # As in compiled code, these allocate on the current device with no dispatch.
        self.empty_strided = {"cpu": guards._empty_strided_cpu, "cuda": guards._empty_strided_cuda}
        self.keys = DispatchKeys()
        self._tensor_guards = guards.TensorGuards
        _ = torch.ops.aten.alias.default._op  # see `put_before`

    def matcher(self, tensors: list[Tensor]) -> Callable[..., bool]:
        """A test of whether other tensors have these ones' types, dtypes, devices, shapes, strides,
        requires_grad and dispatch keys, the thread's included. It overlooks dispatch modes."""
        guards = self._tensor_guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        check: Callable[..., bool] = guards.check
        return check

    def put_before(self, overload: Any, call: Callable[..., object]) -> None:
        """Turns `overload(*args)` into `call(dispatch, *args)`."""
        overload._op = partial(call, overload._op)


class Autograd:
    """What an op's own kernel at the Autograd key needs."""

    def __init__(self) -> None:
        from torch._functorch.utils import enable_single_level_autograd_function

        self.keys = DispatchKeys()
        self.single_level_function: Any = torch.autograd.function._SingleLevelFunction
        self.allow_single_level: Any = enable_single_level_autograd_function
        self.set_forward_grad_enabled: Any = forward_ad._set_fwd_grad_enabled
        self._below_autograd = _C._AutoDispatchBelowAutograd
        self._keys_after_autograd = _C._after_autograd_keyset
        self._any_requires_grad = _C._any_requires_grad
        _ = forward_ad._current_level  # `may_be_differentiated` reads it

    def may_be_differentiated(self, args: tuple[Any, ...]) -> bool:
        backward = torch.is_grad_enabled() and self._any_requires_grad(*args)
        return bool(backward or forward_ad._current_level >= 0)

    def redispatch(self, overload: Any, keys: Any, args: tuple[Any, ...]) -> Any:
        with self._below_autograd():
            return overload.redispatch(keys & self._keys_after_autograd, *args)


class Effects:
    """Tells the compiler to run an op in program order, even if nothing reads its results."""

    def __init__(self) -> None:
        from torch._library.effects import EffectType

        self._ordered = EffectType.ORDERED
        self._register = torch.library._register_effectful_op

    def mark_ordered(self, overload: Any, library: Any) -> None:
        self._register(overload, self._ordered, lib=library)


class Collectives:
    """What two functions of `torch.distributed` come to, after checks that take as long again."""

    def __init__(self) -> None:
        c10d = _C._distributed_c10d
        self._gathering, self._swapping = c10d.AllgatherOptions(), c10d.AllToAllOptions()
        self._gathering.asyncOp = self._swapping.asyncOp = False
        names = dir(c10d.ProcessGroup)  # torch 2.13 has renamed both
        self._gather = "all_gather_single" if "all_gather_single" in names else "_allgather_base"
        self._swap = "all_to_all_single" if "all_to_all_single" in names else "alltoall_base"
        _ = getattr(c10d.ProcessGroup, self._gather), getattr(c10d.ProcessGroup, self._swap)

    def all_gather(self, group: Any, output: Tensor, rows: Tensor) -> None:
        if (work := getattr(group, self._gather)(output, rows, self._gathering)) is not None:
            work.wait()

    def all_to_all(self, group: Any, output: Tensor, rows: Tensor, *splits: list[int]) -> None:
        if (work := getattr(group, self._swap)(output, rows, *splits, self._swapping)) is not None:
            work.wait()


def symmetric_memory() -> Any:
    """The fused mode cannot do without it on GPUs. A torch without CUDA need not load it."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory


def find_process_group(name: str) -> Any:
    """For compiled expert parallelism, as an op can take a group only by its name."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d._resolve_process_group(name)


def mark_static(tensor: Any) -> None:
    """As torch._dynamo.mark_static does, whose import takes seconds. It is only a hint."""
    tensor._dynamo_static_indices = set(range(tensor.ndim))


def _if_present(group: Callable[[], Group]) -> Group | None:
    try:
        return group()
    except (AttributeError, ImportError, KeyError):
        return None


EAGER = _if_present(Eager)
AUTOGRAD = _if_present(Autograd)
EFFECTS = _if_present(Effects)
COLLECTIVES = _if_present(Collectives)
