// Shared memory, cp.async, prefetches, atomics and programmatic dependent launch (PDL).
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

// `shared_memory()`, held in a register. The compiler would otherwise derive the address again for
// each use, from a slow special register.
__device__ __forceinline__ char* pinned_shared_memory() {
  const uint32_t address = __shfl_sync(~0u, shared_address(shared_memory()), 0);
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Hides how a pointer was computed, so that constants added to it become immediate offsets.
__device__ __forceinline__ char* pinned_shared(char* pointer) {
  uint32_t address = shared_address(pointer);
  asm("" : "+r"(address));
  return static_cast<char*>(__cvta_shared_to_generic(address));
}

// Hides a value, so that the compiler cannot hoist what is derived from it and tie up registers.
__device__ __forceinline__ unsigned fresh(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Keeps the compiler from moving work on these registers across a wgmma fence or wait, or out of
// a branch.
__device__ __forceinline__ void pin(uint32_t (&r)[4]) {
  asm volatile("" : "+r"(r[0]), "+r"(r[1]), "+r"(r[2]), "+r"(r[3]));
}

__device__ __forceinline__ void pin(float (&r)[4]) {
  asm volatile("" : "+f"(r[0]), "+f"(r[1]), "+f"(r[2]), "+f"(r[3]));
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

// Into L2. Does nothing before sm_90.
__device__ __forceinline__ void tma_prefetch(const void* global, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// Gives up the values in one 128-byte line, so that L2 need not write them back to memory.
__device__ __forceinline__ void discard_line(const void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

// Loads 16 bytes for the last time, so that they leave the caches first.
__device__ __forceinline__ void load_last(uint32_t (&words)[4], const void* global) {
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(global)
               : "memory");
}

// Starts a 16-byte copy from global to shared memory, bypassing L1.
__device__ __forceinline__ void cp_async(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
}

// Likewise for 4 or 8 bytes, through L1.
template <class T>
__device__ __forceinline__ void cp_async_value(T* shared, const T* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)),
               "l"(global), "n"(sizeof(T))
               : "memory");
}

// Predicated, as the compiler would branch around it.
__device__ __forceinline__ void cp_async_if(bool wanted, void* shared, const void* global) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}" ::"r"(
          shared_address(shared)),
      "l"(global), "r"(int{wanted})
      : "memory");
}

// Does nothing unless `wanted`. Otherwise it copies if `present`, and writes zeros if not.
__device__ __forceinline__ void cp_async_zfill_if(bool wanted, void* shared, const void* global,
                                                  bool present) {
  asm volatile(
      "{.reg .pred p, zero; setp.ne.u32 p, %2, 0; setp.eq.u32 zero, %3, 0;\n"
      "@p cp.async.cg.shared.global [%0], [%1], 16, zero;}" ::"r"(shared_address(shared)),
      "l"(global), "r"(int{wanted}), "r"(int{present})
      : "memory");
}

__device__ __forceinline__ void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's committed groups but the newest `Pending`.
template <int Pending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Predicated, as the compiler would branch around it.
template <int Bytes>
__device__ __forceinline__ void store_if(bool wanted, void* global, const uint32_t* words) {
#define TWINMOE_STORE(type, values, ...)                                                 \
  asm volatile("{.reg .pred p; setp.ne.u32 p, %0, 0; @p st.global" type " [%1], " values \
               ";}" ::"r"(int{wanted}),                                                  \
               "l"(global), __VA_ARGS__)
  if constexpr (Bytes == 2) TWINMOE_STORE(".b16", "%2", "h"(static_cast<uint16_t>(words[0])));
  if constexpr (Bytes == 4) TWINMOE_STORE(".b32", "%2", "r"(words[0]));
  if constexpr (Bytes == 8) TWINMOE_STORE(".v2.b32", "{%2, %3}", "r"(words[0]), "r"(words[1]));
  if constexpr (Bytes == 16)
    TWINMOE_STORE(".v4.b32", "{%2, %3, %4, %5}", "r"(words[0]), "r"(words[1]), "r"(words[2]),
                  "r"(words[3]));
#undef TWINMOE_STORE
}

// Returns the old value. What a thread wrote before its addition is visible to all that add later.
__device__ __forceinline__ int atomic_add_acq_rel(int* counter, int count = 1) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(earlier)
               : "l"(counter), "r"(count)
               : "memory");
  return earlier;
}

// PDL: blocks until the previous kernel has finished. common/pdl.h has the rules.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every thread block has called this or exited.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// In this order, the next kernel may rely on all work before this one.
__device__ __forceinline__ void pdl_wait_and_trigger() {
  pdl_wait();
  pdl_trigger();
}

}  // namespace twinmoe::ptx
