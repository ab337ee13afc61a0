"""Ranks as threads over NumPy arrays, which take the expert-parallel plan through any back end."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import numpy as np

from tests.support.harness import describe, tree_map
from twinmoe import _expert_parallel, _native
from twinmoe._expert_parallel import Options, compare


class Group(_expert_parallel.Group):
    """Notes in `sent` the bytes that each collective hands to other ranks."""

    exact, identity, rank, empty, refuse = True, None, None, None, None
    describe, join = staticmethod(describe), staticmethod(np.concatenate)

    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier
        self.sent = []

    def share(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values

    def agree(self, state):
        terms = state()
        return terms, compare(self.share(terms), same_tokens=False)

    def records(self):
        return False

    def all_gather(self, rows):
        self.sent.append(rows.nbytes * (self.size - 1))
        return self.join(self.share(rows))

    def gather_sizes(self, counts):
        gathered = np.stack(self.share(counts))
        _native.judge_counts(gathered.ctypes.data, self.rank, self.size, -1)
        return gathered

    def exchange(self, rows, sizes, limit=None):
        sent = sizes[self.rank, : self.size].tolist()
        parts = [rows[a:b] for a, b in pairwise([0, *accumulate(sent)])]
        self.sent.append(sum(part.nbytes for part in parts) - parts[self.rank].nbytes)
        # A collective moves bytes, whatever dtype the sender had.
        return self.join([theirs[self.rank].view(rows.dtype) for theirs in self.share(parts)])

    def all_to_all(self, rows):
        return self.exchange(rows, np.full((self.size, self.size), len(rows) // self.size))


class Trusting(Group):
    """Its hosts compare nothing, as in JAX, and in torch once the sizes are known."""

    def agree(self, state):
        terms = state()
        return terms, terms.tokens


class Monitored(Trusting):
    """For a GPU, real or emulated, where a call that fails gives NaN."""

    def monitor(self):
        return 2**41 + self.rank


def find_errors(backend, world, body):
    """Each rank's error from `body(call, group)`, or "". A GPU's comes from its monitor."""
    monitors = backend.monitors

    def attempt(call, group):
        if monitors:
            monitors.clear_monitor(group.monitor())
        try:
            y = body(call, group)
        except RuntimeError as error:
            return str(error)
        try:
            monitors and monitors.check_monitor(group.monitor())
        except RuntimeError as error:
            assert np.isnan(y).all()
            return str(error)
        assert np.isfinite(y).all()
        return ""

    return run_ranks(backend, world, attempt, Monitored if monitors else Trusting)


def run_ranks(backend, world, body, kind=Group):
    """Gives each rank's `body(call, group)`."""
    board, barrier, lock = [None] * world, threading.Barrier(world, timeout=120), threading.Lock()

    def call(op, operands, options):
        with lock:  # the emulator runs one kernel at a time
            return backend.run(backend.call, op, operands, options)

    def run(rank):
        try:
            return body(call, kind(rank, board, barrier))
        except threading.BrokenBarrierError:
            return None  # another rank has the error to show
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(run, range(world)))


def shard(experts, rank, world):
    return tree_map(lambda array: np.split(array, world)[rank], experts)


def own_rows(arrays, counts, rank):
    first = sum(counts[:rank])
    return [None if array is None else array[first : first + counts[rank]] for array in arrays]


def options_of(mode, activations=None, batch_invariant=False, max_tokens=None):
    return Options(mode, activations, batch_invariant, max_tokens)


def run_on_ranks(backend, experts, inputs, counts, mode, padding=None, sent=None, **options):
    """`counts` says how many of the tokens each rank holds."""

    def body(call, group):
        x, *rest = own_rows([*inputs, padding], counts, group.rank)
        own = shard(experts, group.rank, group.size)
        y = _expert_parallel.moe(call, group, x, own, *rest, options_of(mode, **options))
        if sent is not None:
            sent[group.rank] = group.sent
        return y

    return np.concatenate(run_ranks(backend, len(counts), body))
