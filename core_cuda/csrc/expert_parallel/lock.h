// Catches two calls of one rank that use a buffer at once, as from two streams. That is the
// device's job, since the host sees neither when a call runs nor when a graph is replayed.
//
// `RegionHeader::lock` goes through three states in each call:
//
//   0           no call is using the region
//   a mark      one is staging. Each of its thread blocks takes the lock before it writes anything.
//   a count     its fused kernel has so many pieces of the result still to sum
//
// A call that finds the lock held cannot wait, as it may occupy the SMs that the holder needs, and
// the ranks may have chosen different holders. It leaves a fault in every region instead, before it
// writes. Whoever then sees its writes also sees the fault, and gives NaN. Its own fused kernel
// finds the fault before it offers anything.
#pragma once

#include "expert_parallel/verdict.h"

namespace twinmoe {

// One thread calls these. `Machine` is that of statement.h, with acquire, fence, and
// acquire_if_zero(word, value), a compare-and-swap that gives the old value.
template <class Machine>
struct Lock {
  // `call` is an address in the call's scratch, which no other running call has. It is null for a
  // call that takes the lock just once.
  static TWINMOE_SHARED void take(const Buffer& buffer, const void* call) {
    const uint64_t mark = uint64_t{1} << 63 | reinterpret_cast<uintptr_t>(call);
    const uint64_t held = Machine::acquire_if_zero(buffer.header(buffer.rank).lock, mark);
    if (held == 0 || (call && held == mark)) return;
    TWINMOE_ROLLED
    for (int peer = 0; peer < buffer.shape.world; ++peer)
      note_fault<Machine>(buffer.header(peer), Verdict::of(Verdict::kOverlapped, buffer.rank));
    Machine::fence();
  }

  static TWINMOE_SHARED void release(const Buffer& buffer) {
    Machine::release(buffer.header(buffer.rank).lock, 0);
  }
};

// By which the fused kernel's thread blocks choose the one that meets the other ranks. It is in the
// call's scratch, so that a call that overlaps another cannot disturb it. Staging zeroes it.
struct Election {
  unsigned claimed, planned;
};

}  // namespace twinmoe
