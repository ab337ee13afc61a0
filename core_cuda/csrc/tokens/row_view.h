// Rows of floats whose dtype is known only at run time, for the passes of training and LoRA. These
// are bound by memory, so one kernel serves all dtypes.
#pragma once

#include "common/scalars.h"

namespace twinmoe {

constexpr int kOctet = 8;  // the values in one access
using Octet = Vector<float, kOctet>;
using HalfOctet = Vector<uint32_t, kOctet / 2>;

TWINMOE_SHARED void operator+=(Octet& sums, const Octet& values) {
  TWINMOE_UNROLL
  for (int i = 0; i < kOctet; ++i) sums[i] += values[i];
}

TWINMOE_SHARED Octet widen(const HalfOctet& words, Dtype dtype) {
  Octet values;
  if (dtype == Dtype::kBfloat16) {
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) values[i] = widen_from<Bfloat16>(words.at, i);
  } else {
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) values[i] = widen_from<Float16>(words.at, i);
  }
  return values;
}

template <class T>
TWINMOE_SHARED HalfOctet narrow_octet(const Octet& values) {
  HalfOctet words;
  TWINMOE_UNROLL
  for (int i = 0; i < kOctet; i += 2) words[i / 2] = narrow_pair<T>(values[i], values[i + 1]);
  return words;
}

// An octet's column is a multiple of 8.
struct Row : Values {
  template <class T>
  TWINMOE_SHARED T& at(int64_t index) const {
    return const_cast<T*>(as<T>())[index];
  }

  TWINMOE_SHARED Row from(int64_t column) const {
    return {{as<char>() + column * element_bytes(), dtype}};
  }

  // Of a 16-bit dtype. Loading these first keeps several loads in flight.
  TWINMOE_SHARED HalfOctet words(unsigned column) const { return at<HalfOctet>(column / kOctet); }

  TWINMOE_SHARED Octet octet(unsigned column) const {
    if (dtype != Dtype::kFloat32) return widen(words(column), dtype);
    return at<Octet>(column / kOctet);
  }

  TWINMOE_SHARED void store(unsigned column, const Octet& values) const {
    if (dtype == Dtype::kFloat32) {
      at<Octet>(column / kOctet) = values;
    } else {
      at<HalfOctet>(column / kOctet) = dtype == Dtype::kBfloat16 ? narrow_octet<Bfloat16>(values)
                                                                 : narrow_octet<Float16>(values);
    }
  }

  TWINMOE_SHARED void store(unsigned column, float value) const {
    if (dtype == Dtype::kFloat32) {
      at<float>(column) = value;
    } else {
      at<uint16_t>(column) =
          dtype == Dtype::kBfloat16 ? narrow<Bfloat16>(value).bits : narrow<Float16>(value).bits;
    }
  }
};

struct RowView {
  Values values;
  int width;
  const int* places = nullptr;  // where each row lies; null for in order
  int stride = width;

  TWINMOE_SHARED int64_t offset(int row) const {
    return int64_t{places ? places[row] : row} * stride;
  }
  TWINMOE_SHARED Row operator[](int row) const { return Row{values}.from(offset(row)); }

  RowView columns(int first, int count) const {
    return {Row{values}.from(first), count, places, stride};
  }
};

// Where the packed outputs of gate and up, or the packed inputs of down, lie in a checkpoint.
struct Channels {
  int width;                   // of one projection
  const int* order = nullptr;  // act-order's, [experts][width]
  bool paired = false;         // whether gate and up alternate; otherwise up follows the gate

  struct Place {
    int part, channel;
  };

  TWINMOE_SHARED Place operator()(int expert, int index) const {
    const int part = paired ? index % 2 : index >= width;
    const int own = paired ? index / 2 : index - part * width;
    const unsigned channel = order ? order[int64_t{expert} * width + own] : own;
    return {part, channel < unsigned(width) ? int(channel) : 0};  // users can write to `order`
  }
};

}  // namespace twinmoe
