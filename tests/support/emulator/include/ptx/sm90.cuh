// Stands in for csrc/ptx/sm90.cuh. A warp's share of a wgmma needs nothing from the others, and
// here it finishes at once, so a missing wgmma wait or fence does not show.
#pragma once

#include "ptx/mma.cuh"

namespace twinmoe::ptx {

constexpr bool kHasWgmma = true, kMayLackWgmma = true, kClustersCooperate = false;

inline bool has_tma() { return emulator::major >= 9; }
inline bool has_clusters() { return emulator::major == 9; }

using Mbarrier = emulator::Barrier;

inline int expected_bytes = 0;

inline void mbarrier_init(Mbarrier& barrier, uint16_t arrivals) { barrier = {arrivals, 0, 0}; }

inline void arrive(Mbarrier& barrier) { barrier.arrive(); }

// The thread block stands in for its partner.
inline void arrive_remotely_if(bool wanted, Mbarrier& barrier, unsigned) {
  if (wanted) barrier.arrive();
}

inline bool elect_one() { return emulator::lane() == 0; }

inline int read_lane() { return emulator::lane(); }

template <int Place>
void named_barrier(int threads) {
  emulator::sync_threads(Place, threads);
}

// Blocks run one after the other, a cluster's first one last.
inline void cluster_sync() {}

inline int64_t sent_bytes = 0;

template <class Values = float[4]>
void send_to_first_block(void* shared, const Values& values, Mbarrier&) {
  const auto offset = static_cast<char*>(shared) - shared_memory();
  memcpy(emulator::first_shared_memory() + offset, &values, sizeof values);
  sent_bytes += sizeof values;
}

inline void receive(Mbarrier& barrier, unsigned bytes, int = 0) {
  sent_bytes -= bytes;
  barrier.arrive();
  if (barrier.generation == 0) emulator::wait_for_next_generation(barrier);
  emulator::require(sent_bytes == 0, "a barrier expects other bytes than were sent");
}

// Bulk copies land at once, before any other thread runs.
inline void arrive_expect_tx(Mbarrier& barrier, unsigned bytes) {
  emulator::require(expected_bytes == 0, "a barrier expects bytes that were not copied");
  expected_bytes = bytes;
  barrier.arrive();
}

inline void tma_load(void* shared, const void* global, unsigned bytes, Mbarrier&, uint64_t) {
  emulator::require((uintptr_t(shared) | uintptr_t(global) | bytes) % 16 == 0, "misaligned copy");
  expected_bytes -= bytes;
  memcpy(shared, global, bytes);
}

inline char& swizzled(const void* shared, int offset) {
  const auto address = static_cast<const char*>(shared) - shared_memory() + offset;
  return shared_memory()[address ^ (address >> 3 & 0x70)];
}

inline void tma_load_box(void* shared, const void* opaque, const int (&start)[4], Mbarrier&,
                         uint64_t, bool) {
  const auto& map = *static_cast<const emulator::TensorMap*>(opaque);
  emulator::require((static_cast<char*>(shared) - shared_memory()) % 128 == 0, "misaligned box");
  const unsigned words = map.box[0] * map.box[1] * map.box[2] * map.box[3];
  expected_bytes -= 4 * words;
  for (unsigned word = 0; word < words; ++word) {
    uint64_t offset = 0, stride = 4;
    bool inside = true;
    for (unsigned axis = 0, rest = word; axis < 4; rest /= map.box[axis++]) {
      const uint64_t place = start[axis] + rest % map.box[axis];
      inside &= place < map.sizes[axis], offset += place * stride;
      stride = axis ? stride * map.sizes[axis] : map.row_bytes;
    }
    char* const target =
        map.swizzled ? &swizzled(shared, 4 * word) : static_cast<char*>(shared) + 4 * word;
    inside ? memcpy(target, map.data + offset, 4) : memset(target, 0, 4);
  }
}

inline void cp_async_arrive(Mbarrier& barrier) {
  cp_async_commit();
  cp_async_wait<0>();
  barrier.arrive();
}

inline void wait(Mbarrier& barrier, int parity) {
  if (barrier.generation % 2 == parity) emulator::wait_for_next_generation(barrier);
}

template <int>
void setmaxnreg_dec() {}
template <int>
void setmaxnreg_inc() {}
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
inline void wgmma_commit() {}
template <int>
void wgmma_wait() {}

inline uint32_t wgmma_descriptor(const void* rows) {
  return (static_cast<const char*>(rows) - shared_memory()) / 16;
}

using emulator::Operands;

template <int Tokens, Operands Kind, int Stride, int CoreStride = -1, class Sums>
void wgmma(Sums d, const uint32_t (&a)[4], uint32_t b, bool add) {
  float sums[Tokens / 2];
  for (int i = 0; i < Tokens / 2; ++i) sums[i] = add ? d(i) : 0;
  const auto* columns = reinterpret_cast<const uint32_t*>(shared_memory() + 16 * b);
  emulator::multiply({Kind, CoreStride >> 4, Tokens, Stride, a, columns, sums});
  for (int i = 0; i < Tokens / 2; ++i) d(i) = sums[i];
}

template <int Stride, int CoreStride, class Sums>
void wgmma_from_shared(Sums d, uint32_t a, uint32_t b, bool add) {
  uint32_t rows[4];
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x / 32 % 4 * 16 + emulator::lane() / 4 + i % 2 * 8;
    memcpy(rows + i,
           &swizzled(shared_memory(), 16 * a + 128 * row + i / 2 * 16 + emulator::lane() % 4 * 4),
           4);
  }
  wgmma<128, Operands::kE4M3, Stride, CoreStride>(d, rows, b, add);
}

}  // namespace twinmoe::ptx
