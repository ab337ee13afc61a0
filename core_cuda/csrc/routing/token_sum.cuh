// Sums a token's rows in the order of its slots.
#pragma once

#include "marlin/fragments.cuh"

namespace twinmoe {

struct TokenSum {
  static constexpr int kWidth = 8;  // outputs per thread

  const int* slot_rows;
  const void* rows;    // each slot's output, already weighted
  const void* addend;  // may be null
  void* y;
  int tokens, top_k, hidden;

  __device__ int count_rows(int token) const {
    int count = 0;
#pragma unroll 8
    for (int slot = 0; slot < top_k; ++slot) count += slot_rows[token * top_k + slot] >= 0;
    return count;
  }

  template <class T>
  __device__ __forceinline__ void store(int token, int column) const {
    constexpr int kAtOnce = 8;  // rows in flight
    using Words = Vector<uint32_t, kWidth / 2>;
    const auto find = [&](const void* matrix, int64_t row) {
      return reinterpret_cast<const Words*>(static_cast<const T*>(matrix) + row * hidden + column);
    };
    float sums[kWidth] = {};
    const auto add = [&](Words words) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) sums[i] += widen_from<T>(words.at, i);
    };
#pragma unroll 1
    for (int first = 0; first < top_k; first += kAtOnce) {
      int own_rows[kAtOnce];
      Words values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        own_rows[i] = first + i < top_k ? slot_rows[token * top_k + first + i] : -1;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = own_rows[i] < 0 ? Words{} : *find(rows, own_rows[i]);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) add(values[i]);
    }
    if (addend) add(*find(addend, token));
    store_narrowed(static_cast<T*>(y) + int64_t{token} * hidden + column, sums);
  }
};

}  // namespace twinmoe
