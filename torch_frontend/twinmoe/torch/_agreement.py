"""Compares the ranks' calls, since collectives of unequal sizes hang or scramble their data.

That makes the host wait. So with `max_tokens`, only the first call on the same terms does it.
"""

import json
from ast import literal_eval
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from twinmoe._expert_parallel import Options, Terms, compare

_STATEMENT_BYTES = 512

# torch 2.13 warns at the old name.
all_gather: Any = getattr(dist, "all_gather_single", getattr(dist, "all_gather_into_tensor", None))

# For each group and terms but for the tokens: the last count compared, and the room agreed on.
_AGREED: WeakKeyDictionary[Any, dict[tuple[Any, ...], tuple[int, int]]] = WeakKeyDictionary()


def gather_text(group: Any, gpu: torch.device, text: str) -> list[str]:
    """Each rank's ASCII text, padded with spaces."""
    device = "cpu" if "cpu:" in dist.get_backend_config(group) else gpu
    statement = torch.tensor([*text.encode().ljust(_STATEMENT_BYTES)], dtype=torch.uint8)
    statements = torch.empty(group.size() * _STATEMENT_BYTES, dtype=torch.uint8, device=device)
    all_gather(statements, statement.to(device), group=group)
    return [row.tobytes().decode() for row in statements.cpu().numpy().reshape(group.size(), -1)]


def _gather(group: Any, gpu: torch.device, own: Terms | str) -> list[Terms | str]:
    text = json.dumps(own if isinstance(own, Terms) else ascii(own)[1:-1][: _STATEMENT_BYTES // 3])
    stated = map(json.loads, gather_text(group, gpu, text))
    return [item if isinstance(item, str) else Terms(*item) for item in stated]


def is_capturing() -> bool:
    on_gpu: bool = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return on_gpu and torch.cuda.is_current_stream_capturing()


def _settle(group: Any, gpu: torch.device, terms: Terms, same_tokens: bool) -> int:
    agreed = _AGREED.setdefault(group, {})
    tokens, capacity = agreed.get(terms[1:], (None, 0))
    if terms.max_tokens is not None and tokens is not None:
        return capacity
    if is_capturing():
        if tokens != terms.tokens:
            raise ValueError("make the same expert-parallel call once before capturing it")
        return capacity
    capacity = compare(_gather(group, gpu, terms), same_tokens)
    agreed[terms[1:]] = terms.tokens, capacity
    return capacity


def agree(
    group: Any, gpu: torch.device, state: Callable[[], Terms], options: Options
) -> tuple[Terms, int]:
    try:
        terms = state()
    except (TypeError, ValueError) as error:
        # Only if the others are surely waiting for a statement, and not for data.
        known = [Terms(0, *key).options() for key in _AGREED.get(group, ())]
        if options.max_tokens is None or options not in known:
            _gather(group, gpu, str(error))
        raise
    return terms, _settle(group, gpu, terms, same_tokens=False)


# It claims to write to `first`, which keeps it in the graph and ahead of the collective on that.
@torch.library.custom_op("twinmoe::_agree", mutates_args=("first",))
def _agree(
    first: Tensor, group: str, sizes: Sequence[int], max_tokens: int | None, rest: str
) -> None:
    fields: Any = *sizes, max_tokens, *literal_eval(rest)
    terms = Terms(*fields)
    c10d: Any = dist.distributed_c10d
    found = c10d._resolve_process_group(group)
    _settle(found, first.device, terms, same_tokens=True)


def agree_before(first: Tensor, group: Any, terms: Terms) -> None:
    """For compiled code, where the sizes may be symbolic."""
    _agree(first, group.group_name, terms[:4], terms.max_tokens, repr(terms[5:]))
