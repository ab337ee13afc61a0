"""Expert parallelism: dispatch, the local experts, combine. Frontends supply the collectives."""

from twinmoe._expert_parallel.buffer import FusedBuffer
from twinmoe._expert_parallel.group import Group
from twinmoe._expert_parallel.layer import block_options, combine, dispatch, moe, moe_block
from twinmoe._expert_parallel.plan import Dispatched
from twinmoe._expert_parallel.terms import Options, Terms, compare

__all__ = [
    "Dispatched",
    "FusedBuffer",
    "Group",
    "Options",
    "Terms",
    "block_options",
    "combine",
    "compare",
    "dispatch",
    "moe",
    "moe_block",
]
