"""Gives each process group a `Lockstep`, in eager, compiled and captured code."""

import zlib
from ast import literal_eval
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from twinmoe._expert_parallel import Terms
from twinmoe._expert_parallel.lockstep import TEXT_BYTES, Lockstep, Wire
from twinmoe.torch import _private

# torch 2.13 warns at the old name.
all_gather: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))

_LOCKSTEPS: WeakKeyDictionary[Any, Lockstep] = WeakKeyDictionary()


def find_device(index: int) -> torch.device:
    return torch.device("cpu") if index < 0 else torch.device("cuda", index)


class Link:
    """See `lockstep.Link`. Text travels on `gpu` if the group has no back end for the CPU."""

    def __init__(self, group: Any, size: int, gpu: torch.device) -> None:
        self.group, self.size, self.gpu = group, size, gpu

    def _gather(self, rows: Tensor) -> Tensor:
        gathered = rows.new_empty((self.size * rows.shape[0], rows.shape[1]))
        all_gather(gathered, rows, group=self.group)
        return gathered

    def gather_text(self, text: str) -> list[str]:
        device = "cpu" if "cpu:" in dist.get_backend_config(self.group) else self.gpu
        own = torch.frombuffer(bytearray(text.encode().ljust(TEXT_BYTES)), dtype=torch.uint8)
        return [row.tobytes().decode() for row in self._gather(own[None].to(device)).cpu().numpy()]

    def gather_zeros(self, wire: Wire) -> bool:
        zeros = torch.zeros(wire.gathered, dtype=torch.uint8, device=find_device(wire.device))
        return bool(self._gather(zeros if wire.answers else zeros.view(torch.int32)).any())

    def answer_nans(self, wire: Wire) -> None:
        assert wire.answers
        ones = torch.full(wire.answers, 0xFF, dtype=torch.uint8, device=find_device(wire.device))
        nans = ones.view(torch.bfloat16)
        dist.all_to_all_single(torch.empty_like(nans), nans, group=self.group)

    def synchronize(self, device: int) -> None:
        torch.cuda.current_stream(device).synchronize()


def is_capturing() -> bool:
    on_gpu: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return on_gpu and torch.cuda.is_current_stream_capturing()


def find_lockstep(group: Any) -> Lockstep:
    if (found := _LOCKSTEPS.get(group)) is None:
        # Compiled code holds the number, so it depends on nothing but the group's name.
        found = _LOCKSTEPS[group] = Lockstep(zlib.crc32(group.group_name.encode()))
    return found


def _enter(lockstep: Lockstep, link: Link, terms: Terms, device: int, same_tokens: bool) -> int:
    if device >= 0 and is_capturing():
        return lockstep.recall(terms, device)
    return lockstep.enter(link, terms, device, same_tokens)


def agree(
    lockstep: Lockstep, link: Link, state: Callable[[], Terms], device: int
) -> tuple[Terms, int]:
    try:
        terms = state()
    except Exception as error:
        if not is_capturing():
            lockstep.refuse(link, error)
        raise
    return terms, _enter(lockstep, link, terms, device, same_tokens=False)


@cache
def _parse_terms(text: str) -> tuple[Any, ...]:
    return tuple(literal_eval(text))


def _agree(
    first: Tensor,
    group: str,
    sizes: Sequence[int],
    max_tokens: int | None,
    clamp: float | None,
    rest: str,
) -> None:
    fields: Any = *sizes, max_tokens, clamp, *_parse_terms(rest)
    found = _private.find_process_group(group)
    link = Link(found, found.size(), first.device)
    _enter(find_lockstep(found), link, Terms(*fields), first.get_device(), same_tokens=True)


# It claims to write to `first`, which keeps it in the graph and ahead of the collective on that.
# It is no `custom_op`, whose wrappers for such an op take longer than a layer's launches.
_AGREE = "twinmoe::_agree"
torch.library.define(
    _AGREE,
    torch.library.infer_schema(_agree, mutates_args=["first"]),
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl(_AGREE, "default", _agree)
torch.library.register_fake(_AGREE, lambda *_: None)


def agree_before(first: Tensor, group: Any, terms: Terms) -> None:
    """For compiled code, where the numbers may be symbolic."""
    numbers = terms[:5], terms.max_tokens, terms.clamp
    torch.ops.twinmoe._agree(first, group.group_name, *numbers, repr(terms[7:]))
