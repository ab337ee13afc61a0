// Shared memory, asynchronous copies and ordering between thread blocks.
#pragma once

#include <cstdint>

namespace twinmoe::ptx {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same address, which the compiler must keep in a register. It would otherwise work it out
// again for each use, from a slow special register.
__device__ __forceinline__ char* pinned_shared_memory() {
  const uint32_t address = __shfl_sync(~0u, shared_address(shared_memory()), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Starts a 16-byte copy from global to shared memory, bypassing L1.
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// The copies below are predicated, as the compiler would branch around them.
__device__ __forceinline__ void copy_async_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

// Unless `present`, writes zeros and reads nothing.
__device__ __forceinline__ void copy_or_zero_async_if(bool wanted, void* shared, const void* global,
                                                      bool present) {
  asm volatile(
      "{.reg .pred p, zero; setp.ne.u32 p, %2, 0; setp.eq.u32 zero, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, zero;}" ::"r"(shared_address(shared)),
      "l"(global), "r"(int{wanted}), "r"(int{present})
      : "memory");
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the newest `Pending`.
template <int Pending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Increments a counter and returns what it held. Writes made before an arrival are visible after
// every later one.
__device__ __forceinline__ int arrive(int* counter) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(earlier)
               : "l"(counter)
               : "memory");
  return earlier;
}

// From sm_90 on, a kernel starts while the one before it still runs. Every kernel calls this before
// it touches global memory: it waits for the previous kernel's results, and lets the next one
// start.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace twinmoe::ptx
