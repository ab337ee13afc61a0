// The CPU's `Machine`, for statement.h and handshake.h. The GPU's is in machines.cuh.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "expert_parallel/ties.h"

namespace twinmoe {

struct HostThread {
  static void release(uint64_t& word, uint64_t value) { std::atomic_ref(word).store(value); }
  static uint64_t acquire(uint64_t& word) { return std::atomic_ref(word); }

  static void fence() {}  // as all of these are sequentially consistent

  static uint64_t acquire_if_zero(uint64_t& word, uint64_t value) {
    uint64_t held = 0;
    std::atomic_ref(word).compare_exchange_strong(held, value);
    return held;
  }

  static void each(int count, auto body) {
    for (int index = 0; index < count; ++index) body(index);
  }

  static unsigned worst(int count, auto body) {
    unsigned found = 0;
    each(count, [&](int index) { found = std::max(found, body(index)); });
    return found;
  }

  static unsigned sum(int count, auto body) {
    unsigned total = 0;
    each(count, [&](int index) { total += body(index); });
    return total;
  }

  static Ties& ties() {
    static Ties of_process{};
    return of_process;
  }
};

}  // namespace twinmoe
