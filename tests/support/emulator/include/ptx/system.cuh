// Stands in for csrc/ptx/system.cuh. Other ranks are real threads, each with its own emulator.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <chrono>

namespace twinmoe::ptx {

using emulator::pause;

inline void release_to_system(uint64_t& word, uint64_t value) {
  std::atomic_ref(word).store(value);
}
inline uint64_t acquire_from_system(uint64_t& word) { return std::atomic_ref(word); }
inline void fence_system() {}
inline void release_add(unsigned& counter, unsigned count) { counter += count; }
inline unsigned acquire(const unsigned& counter) { return counter; }
inline void release_add(uint64_t& counter, int64_t count) { counter += count; }

inline uint64_t acquire_if_zero(uint64_t& word, uint64_t value) {
  const uint64_t held = word;
  if (held == 0) word = value;
  return held;
}

inline uint64_t nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

inline void trap() { emulator::require(false, "trap"); }

}  // namespace twinmoe::ptx
