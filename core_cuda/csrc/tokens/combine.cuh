// Sums a token's rows in the order of its slots.
#pragma once

#include "common/fragments.cuh"
#include "tokens/combine.h"

namespace twinmoe {

constexpr int kSumsAtOnce = 8;  // vectors in flight

// Writes the vector of a token that starts at `column`. All ones is NaN in both 16-bit types.
__device__ __forceinline__ void store_nans(const TokenSum& sum, int token, int column) {
  const uint32_t nans[] = {~0u, ~0u, ~0u, ~0u};
  uint16_t* const row = static_cast<uint16_t*>(sum.y) + int64_t{token} * sum.hidden;
  ptx::store_if<16>(column < sum.hidden, row + column, nans);
}

// The whole warp calls this. A thread sums `Vectors`, of which each starts at `column(vector)`.
// With `LastUse` nobody reads the rows again.
template <class T, int Vectors, bool LastUse = false, class Column, class Await>
__device__ __forceinline__ void sum_token(const TokenSum& sum, int token, Column column,
                                          Await await_rows) {
  using Words = Vector<uint32_t, kSumWidth / 2>;
  int own_row;  // a slot for each lane
  float own_weight;
  const auto read_slots = [&](int first) {
    const int slot = first + threadIdx.x % kLanes, index = token * sum.top_k + slot;
    own_row = slot < sum.top_k ? sum.slot_rows[index] : -1;
    own_weight = slot < sum.top_k && sum.weights.data ? sum.weights.real(index) : 1;
  };
  read_slots(0);
  await_rows();

  const auto read = [&](Words(&words)[Vectors], const void* matrix, int64_t row, bool present) {
#pragma unroll
    for (int vector = 0; vector < Vectors; ++vector) {
      const T* values = static_cast<const T*>(matrix) + row * sum.hidden + column(vector);
      const bool inside = present && column(vector) < sum.hidden;
      words[vector] = inside && !LastUse ? *reinterpret_cast<const Words*>(values) : Words{};
      if (inside && LastUse) ptx::load_last(words[vector].at, values);
    }
  };
  float sums[Vectors][kSumWidth] = {};
  const auto add = [&](const Words(&words)[Vectors], float weight) {
#pragma unroll
    for (int i = 0; i < Vectors * kSumWidth; ++i)
      sums[i / kSumWidth][i % kSumWidth] +=
          widen_from<T>(words[i / kSumWidth].at, i % kSumWidth) * weight;
  };
  Words addend[Vectors];
  const auto read_addend = [&] {
    read(addend, sum.addend, token, sum.addend && !sum.is_padding(token));
  };
  if (Vectors == 1) read_addend();
  bool wanted = !sum.skips_empty;
#pragma unroll 1
  for (int first = 0; first < sum.top_k; read_slots(first += kLanes)) {
#pragma unroll 1
    for (unsigned left = __ballot_sync(kWholeWarp, unsigned(own_row) < sum.row_count); left;) {
      Words values[kSumsAtOnce / Vectors][Vectors];
      float weights[kSumsAtOnce / Vectors];
      wanted = true;
#pragma unroll
      for (int i = 0; i < kSumsAtOnce / Vectors; ++i, left &= left - 1) {
        const int lane = (__ffs(left) - 1) & (kLanes - 1);
        read(values[i], sum.rows, __shfl_sync(kWholeWarp, own_row, lane), left);
        const float weight = __shfl_sync(kWholeWarp, own_weight, lane);
        weights[i] = left ? weight : 0;
      }
#pragma unroll
      for (int i = 0; i < kSumsAtOnce / Vectors; ++i) add(values[i], weights[i]);
    }
  }
  if (Vectors > 1) read_addend();
  add(addend, 1);
#pragma unroll
  for (int vector = 0; vector < Vectors; ++vector) {
    store_narrowed(static_cast<T*>(sum.y) + int64_t{token} * sum.hidden + column(vector),
                   sums[vector], wanted && column(vector) < sum.hidden);
  }
}

}  // namespace twinmoe
