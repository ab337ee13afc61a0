// Release and acquire between thread blocks and between GPUs, and what a polling loop needs.
#pragma once

#include <cstdint>

namespace twinmoe::ptx {

// What came before a release is visible after the acquire that sees its value, on any GPU.
__device__ __forceinline__ void release_to_system(uint64_t& word, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&word), "l"(value) : "memory");
}

__device__ __forceinline__ uint64_t acquire_from_system(const uint64_t& word) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
  return value;
}

__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Likewise on this GPU.
__device__ __forceinline__ void release_add(unsigned& counter, unsigned count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(&counter), "r"(count) : "memory");
}

__device__ __forceinline__ unsigned acquire(const unsigned& counter) {
  unsigned value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(&counter) : "memory");
  return value;
}

__device__ __forceinline__ void release_add(uint64_t& counter, int64_t count) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(&counter), "l"(count) : "memory");
}

// Stores `value` if the word is 0, and gives what it held.
__device__ __forceinline__ uint64_t acquire_if_zero(uint64_t& word, uint64_t value) {
  uint64_t held;
  asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], 0, %2;"
               : "=l"(held)
               : "l"(&word), "l"(value)
               : "memory");
  return held;
}

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t time;
  asm volatile("mov.u64 %0, %globaltimer;" : "=l"(time));
  return time;
}

// Between two polls.
__device__ __forceinline__ void pause() { asm volatile("nanosleep.u32 64;"); }

__device__ __forceinline__ void trap() { asm volatile("trap;"); }

}  // namespace twinmoe::ptx
