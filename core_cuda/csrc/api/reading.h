// Turns the arrays and options that several ops have in common into the kernels' own types.
#pragma once

#include "api/call.h"
#include "expert_parallel/slots.h"
#include "layer/problem.h"

namespace twinmoe::ops {

// The kernels number the rows that they sort by expert, and those rows' tiles, in 32 bits.
constexpr int kMaxSortedRows = 1 << 22;

// Narrows a count of rows to an int, or throws an error that names the array.
inline int count_rows(std::string_view name, int64_t rows, int most = INT32_MAX) {
  if (rows <= most) return rows;
  throw std::invalid_argument(std::string(name) + " may have " + std::to_string(most) +
                              " rows at most, not " + std::to_string(rows));
}

// Views an array as rows of its last axis.
inline Strided rows_of(const Array& array) {
  return {array.data, int64_t{array.width()} * Values(array).element_bytes()};
}

inline HalfRows half_rows(const Array& array) { return {rows_of(array), array.dtype}; }

// The array `name` is [experts, capacity, ...], and `counts` says how many rows each expert uses.
inline Batches read_batches(const Call& call, const Name& name, int most = INT32_MAX) {
  const Array array = call.array(name);
  count_rows(name.text, array.count(2), most);
  return {call.array("counts"), int(array.shape[0]), int(array.shape[1])};
}

// The array `name` is [rows, ...]: each expert's `counts` rows follow the previous expert's.
inline Batches read_ragged_batches(const Call& call, const Name& name) {
  const Array counts = call.array("counts");
  const int rows = count_rows(name.text, call.array(name).shape[0], kMaxSortedRows);
  return {counts, int(counts.shape[0]), rows, /*ragged=*/true};
}

// A routing without weights.
inline Routing read_ids(const Call& call, int experts) {
  const Array ids = call.array("ids");
  count_rows("ids, flattened,", ids.count(2), kMaxSortedRows);
  return {ids, {}, experts, ids.width()};
}

inline Routing read_routing(const Call& call, int experts) {
  Routing routing = read_ids(call, experts);
  routing.weights = call.array("weights");
  return routing;
}

inline OwnTokens read_own_tokens(const Call& call, const Routing& routing) {
  return {routing, call.optional_array("padding").as<uint8_t>(), int(call.array("x").shape[0])};
}

inline Quantizing read_quantizing(const Call& call) {
  using enum Quantizing;
  return call.choice<Quantizing>(
      "activations", {{"", kNone}, {"fp8", kFp8}, {"nvfp4", kNvfp4}, {"fp8_token", kFp8Token}});
}

// The weights and options of `_ops.layer.ExpertArrays` and `ExpertOptions`, without any tokens.
LayerProblem read_experts(const Call& call);

// The arrays, format and group size whose names start with `prefix`: `parts` matrices of `rows`
// each.
PackedMatrix read_matrix(const Call& call, const Name& prefix, int parts, int rows, int columns);

}  // namespace twinmoe::ops
