// Stands in for csrc/ptx/memory.cuh.
#pragma once

#include <cuda_runtime.h>

namespace twinmoe::ptx {

using emulator::cp_async_commit;
using emulator::shared_memory;
constexpr auto pinned_shared_memory = shared_memory;
inline char* pinned_shared(char* pointer) { return pointer; }
inline unsigned fresh(unsigned value) { return value; }
void pin(auto&) {}
// Makes a later read of the line show.
inline void discard_line(const void* global) {
  emulator::require(uintptr_t(global) % 128 == 0, "misaligned discard");
  memset(const_cast<void*>(global), 0xff, 128);
}

inline void load_last(uint32_t (&words)[4], const void* global) { memcpy(words, global, 16); }

inline void prefetch(const void*) {}
inline void tma_prefetch(const void*, unsigned) {}

inline void cp_async(void* shared, const void* global) { emulator::start_copy(shared, global); }

template <class T>
void cp_async_value(T* shared, const T* global) {
  *shared = *global;
}

inline void cp_async_if(bool wanted, void* shared, const void* global) {
  if (wanted) cp_async(shared, global);
}

inline void cp_async_zfill_if(bool wanted, void* shared, const void* global, bool present) {
  alignas(16) static const char zeros[16] = {};
  cp_async_if(wanted, shared, present ? global : zeros);
}

template <int Pending>
void cp_async_wait() {
  emulator::finish_copies(Pending);
}

template <int Bytes>
void store_if(bool wanted, void* global, const uint32_t* words) {
  emulator::require(!wanted || uintptr_t(global) % Bytes == 0, "misaligned store");
  if (wanted) memcpy(global, words, Bytes);
}

inline int atomic_add_acq_rel(int* counter, int count = 1) { return atomicAdd(counter, count); }
inline void pdl_wait() {}
inline void pdl_trigger() {}
inline void pdl_wait_and_trigger() {}

}  // namespace twinmoe::ptx
