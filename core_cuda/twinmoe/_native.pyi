from collections.abc import Callable, Sequence
from typing import Any, Protocol

class Call:
    def __init__(
        self, op: str, arrays: str, options: str, specs: Sequence[tuple[Sequence[int], str]]
    ) -> None: ...
    def scratch_bytes(self) -> int: ...
    def explain(
        self, sms: int, major: int, shared_per_sm: int, shared_per_block: int, has_wgmma: bool
    ) -> str:
        """The launches on such a GPU, as JSON."""

    def run(self, addresses: Sequence[int], device: int, stream: int) -> None:
        """`device` is a CUDA ordinal, or -1 for the CPU."""

class CachedLaunch:
    """A validated call on contiguous operands.

    Args:
        matches: whether the operands that are not None are like those that were validated.
        operand_sizes: of the same operands, the number of elements and the bytes in one.
        allocators: each makes one result, on the current device.
        plain: whether the dispatcher would pass the call straight to its kernel, but for autograd.
        requires_grad: whether any operand does.
    """

    def __init__(
        self,
        call: Call,
        matches: Callable[..., bool],
        operand_sizes: Sequence[tuple[int, int]],
        allocators: tuple[Callable[[], Any], ...],
        device: int,
        plain: bool,
        requires_grad: bool,
    ) -> None: ...

class EagerHooks(Protocol):
    """How `EagerLauncher` reaches torch. All are functions, unless noted."""

    # Of a tensor. `size` counts elements; `device` is as in `Call.run`.
    address: Any
    size: Any
    device: Any
    storage: Any
    storage_offset: Any
    is_nested: Any  # the attribute's descriptor; `matches` would abort on a nested tensor
    cpu_threads: Any
    is_grad_enabled: Any
    has_torch_function: Any  # of the operands
    # Calls take the dispatcher while a watcher gives a true value, or a setting is not as usual.
    watchers: Any
    settings: Any  # each is a module, an attribute's name, and its usual value
    # None without CUDA.
    enter_device: Any  # makes a device current, and gives the last one for `leave_device`
    leave_device: Any
    current_stream: Any
    allocate: Any  # from the bytes and the stream, an address on the current device
    release: Any

class EagerLauncher:
    def __init__(self, hooks: EagerHooks, /) -> None: ...
    def key(self, op: object, operands: tuple[Any, ...], options: tuple[Any, ...]) -> object: ...
    def run_cached(
        self,
        cache: dict[object, tuple[CachedLaunch, ...]],
        op: object,
        operands: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> tuple[Any, ...] | None:
        """The results, if a launch under the call's key matches."""

    def skip_dispatcher(
        self,
        cache: dict[object, tuple[CachedLaunch, ...]],
        op: object,
        operands: tuple[Any, ...],
        options: tuple[Any, ...],
    ) -> tuple[Any, ...] | None:
        """The same, if nothing in the dispatcher would change or record the call."""

    def run(self, launch: CachedLaunch, operands: tuple[Any, ...]) -> tuple[Any, ...]: ...

def set_cpu_threads(count: int, /) -> None:
    """For the CPU calls that this thread makes from now on."""

def variants() -> str:
    """The table of GEMM variants, as JSON."""

def cuda_architectures() -> str:
    """Separated by spaces; empty in a CPU-only build."""

class Member:
    """One rank of a buffer; see `TwinmoeMember` in csrc/api/twinmoe.h, as for what follows it."""

    def __init__(
        self,
        world: int,
        experts_each: int,
        hidden_size: int,
        top_k: int,
        max_tokens: int,
        id: int,
        rank: int,
        device: int,
        sms: int,
        timeout: float,
    ) -> None: ...
    def region_bytes(self) -> int: ...
    def join(self, regions: Sequence[int], /) -> None: ...

def verify_buffer(id: int, /) -> None: ...
def note_error(id: int, rank: int, /) -> None: ...
def check_buffer(id: int, /) -> None: ...
def check_monitor(id: int, /) -> None: ...
def take_failure(device: int, /) -> None: ...
def clear_monitor(id: int, /) -> None: ...
def judge_counts(address: int, rank: int, world: int, device: int, /) -> None: ...
def abandon_waits() -> None:
    """Ends every wait of a fused call on the CPU, now and later."""

def allocate(device: int, size: int, /) -> tuple[int, bytes]:
    """The address and the handle."""

def open(device: int, handle: bytes, /) -> int: ...
def allow_access(device: int, owner: int, /) -> None: ...
def xla_handler(kind: str, /) -> object: ...
def xla_api_version() -> tuple[int, int]: ...
