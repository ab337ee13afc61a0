// The GPU's `Machine`, for statement.h and handshake.h: a whole warp, with a lane for each index.
#pragma once

#include "common/fragments.cuh"
#include "ptx/system.cuh"

namespace twinmoe {

// Without `Loops` a count is at most 32, which spares the fused kernel a loop's registers.
template <bool Loops>
struct WarpMachine {
  static __device__ void release(uint64_t& word, uint64_t value) {
    ptx::release_to_system(word, value);
  }
  static __device__ uint64_t acquire(uint64_t& word) { return ptx::acquire_from_system(word); }
  static __device__ uint64_t acquire_if_zero(uint64_t& word, uint64_t value) {
    return ptx::acquire_if_zero(word, value);
  }
  static __device__ void fence() { ptx::fence_system(); }
  static __device__ uint64_t nanoseconds() { return ptx::nanoseconds(); }
  static __device__ void pause() { ptx::pause(); }
  static __device__ bool interrupted() { return false; }

  template <class Body>
  static __device__ __forceinline__ void each(int count, Body body) {
    __syncwarp();  // so that each lane's release covers what any other has written or acquired
    if constexpr (Loops) {
#pragma unroll 1
      for (int index = threadIdx.x % kLanes; index < count; index += kLanes) body(index);
    } else if (int(threadIdx.x % kLanes) < count) {
      body(threadIdx.x % kLanes);
    }
    __syncwarp();
  }

  template <class Body>
  static __device__ __forceinline__ unsigned worst(int count, Body body) {
    unsigned own = 0;
    each(count, [&](int index) {
      const unsigned found = body(index);
      own = found > own ? found : own;
    });
    return __reduce_max_sync(kWholeWarp, own);
  }

  template <class Body>
  static __device__ __forceinline__ unsigned sum(int count, Body body) {
    unsigned own = 0;
    each(count, [&](int index) { own += body(index); });
    return __reduce_add_sync(kWholeWarp, own);
  }
};

using Warp = WarpMachine<false>;
using LoopingWarp = WarpMachine<true>;

}  // namespace twinmoe
