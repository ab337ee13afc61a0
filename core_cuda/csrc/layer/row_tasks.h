// The work between the GEMMs of training and LoRA, one row at a time, on the CPU and the GPU alike.
//
// A task is called with a team, the row's expert and the row's number. A team is a warp, or on the
// CPU one thread. It has `lane` and `kSize`, the reductions `sum` and `max`, and `raise`, which is
// an atomic maximum.
#pragma once

#include <variant>

#include "formats/packed.h"
#include "router/gradient.h"
#include "tokens/batches.h"

namespace twinmoe {

template <class Team, class Body>
TWINMOE_SHARED void for_each_octet(Team team, int width, Body body) {
  for (int column = team.lane * kOctet; column < width; column += Team::kSize * kOctet)
    body(column);
}

// `left` is 16-bit.
template <class Team>
TWINMOE_SHARED float dot(Team team, Row left, Row right, int width) {
  float sum = 0;
  const auto add = [&](const Octet& a, const Octet& b) {
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) sum = fmaf(a[i], b[i], sum);
  };
  constexpr int kAtOnce = 4, kStep = Team::kSize * kOctet;  // loads in flight, of each
  int column = team.lane * kOctet;
  for (; right.dtype != Dtype::kFloat32 && column + (kAtOnce - 1) * kStep < width;
       column += kAtOnce * kStep) {
    HalfOctet a[kAtOnce], b[kAtOnce];
    TWINMOE_UNROLL
    for (int i = 0; i < kAtOnce; ++i)
      a[i] = left.words(column + i * kStep), b[i] = right.words(column + i * kStep);
    TWINMOE_UNROLL
    for (int i = 0; i < kAtOnce; ++i) add(widen(a[i], left.dtype), widen(b[i], right.dtype));
  }
  for (; column < width; column += kStep) {
    const HalfOctet words = left.words(column);
    const Octet b = right.octet(column);
    add(widen(words, left.dtype), b);
  }
  return team.sum(sum);
}

// What down's bias adds to the gradient of a routing weight; see `AdaptedRows`.
struct BiasTerm {
  RowView dy;
  PackedMatrix down;
  float* terms;

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int expert, int row) const {
    const float sum = dot(team, dy[row], Row{down.bias}.from(down.bias_index(expert, 0)), dy.width);
    if (team.lane == 0) terms[row] = sum;
  }
};

// Where routing weights multiply the inputs: gives a weight's gradient, x . dx, and then applies
// the weight to the gradients that pass it.
struct InputWeightsGradient {
  const float* row_weights;
  RowView x, dx, ranked;  // the last is LoRA's, and may be empty
  RowView weights_gradient;

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int row) const {
    const float sum = dot(team, x[row], dx[row], x.width);
    if (team.lane == 0) weights_gradient[row].store(0, sum);
    const auto scale = [&](const RowView& rows) {
      for_each_octet(team, rows.width, [&](int column) {
        Octet values = rows[row].octet(column);
        TWINMOE_UNROLL
        for (float& value : values.at) value *= row_weights[row];
        rows[row].store(column, values);
      });
    };
    scale(dx), scale(ranked);
  }
};

// Converts rows, and takes their columns from where `channels` says.
struct MoveRow {
  RowView source, target;
  Channels channels;
  int part = 0, parts = 1;  // of a stack, whose orders alternate. Later parts add to the target.

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int expert, int row) const {
    const Row from = source[row], to = target[row];
    for_each_octet(team, target.width, [&](int column) {
      Octet values;
      if (channels.order || channels.paired) {
        TWINMOE_UNROLL
        for (int i = 0; i < kOctet; ++i) {
          const Channels::Place place = channels(expert * parts + part, column + i);
          values[i] = from.real(place.part * channels.width + place.channel);
        }
      } else {
        values = from.octet(column);
      }
      if (part > 0) values += to.octet(column);
      to.store(column, values);
    });
  }
};

// Zeroes rows, or given `batches` only those past their expert's count.
struct ClearRow {
  RowView target;
  Batches batches = {};
  const RowBlock* expert_rows = nullptr;

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int row) const {
    if (batches.experts) {
      const RowBlock used =
          expert_rows[batches.ragged ? batches.experts - 1 : row / batches.capacity];
      if (row < used.first + used.count) return;
    }
    const Row to = target[row];
    if (target.width % kOctet == 0)
      return for_each_octet(team, target.width, [&](int column) { to.store(column, Octet{}); });
    for (int column = team.lane; column < target.width; column += team.kSize) to.store(column, 0.f);
  }
};

// Adds up the parts of a sum that was split. Each row of the target has `parts`, `apart` rows
// apart.
struct SumParts {
  RowView source, target;  // float32, and any
  int parts, apart;

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int row) const {
    for (int column = team.lane; column < target.width; column += team.kSize) {
      float sum = 0;
      for (int part = 0; part < parts; ++part)
        sum += source[part * apart + row].template at<float>(column);
      target[row].store(column, sum);
    }
  }
};

// The gradient of `TokenSum` takes a pass over the tokens, and then one over the rows that they
// read. Several slots may read one row, so the first pass finds the range in which those lie, and
// the second adds them in order.
struct TokenSumGradient {
  struct Readers {
    int from_end, end;  // both start at 0 and only rise
  };

  const int* slot_rows;
  Values weights;
  int top_k, slots, row_count;
  RowView dy;
  Readers* readers;
  const unsigned* failed;  // see TokenSum

  // What each sum starts from.
  TWINMOE_SHARED float zero_or_nan() const { return failed && *failed ? NAN : 0; }
};

struct FindReaders : TokenSumGradient {
  RowView rows, weights_gradient;  // needed only with weights
  const uint8_t* padding;
  RowView addend_gradient;  // needed only with padding

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int token) const {
    for (int slot = token * top_k; slot < (token + 1) * top_k; ++slot) {
      const int row = slot_rows[slot];
      const bool read = row >= 0 && row < row_count;
      const float sum = read && weights.data ? dot(team, dy[token], rows[row], dy.width) : 0;
      if (team.lane > 0) continue;
      if (weights.data) weights_gradient[slot].store(0, zero_or_nan() + sum);
      if (read)
        team.raise(readers[row].from_end, slots - slot), team.raise(readers[row].end, slot + 1);
    }
    for_each_octet(team, padding ? dy.width : 0, [&](int column) {
      addend_gradient[token].store(column, padding[token] ? Octet{} : dy[token].octet(column));
    });
  }
};

struct SumReaders : TokenSumGradient {
  RowView target;

  template <class Team>
  TWINMOE_SHARED void operator()(Team team, int, int row) const {
    const Readers range = readers[row];
    const float start = zero_or_nan();
    for_each_octet(team, dy.width, [&](int column) {
      Octet sums;
      TWINMOE_UNROLL
      for (float& sum : sums.at) sum = start;
      for (int slot = slots - range.from_end; slot < range.end; ++slot) {
        if (slot_rows[slot] != row) continue;
        const Octet values = dy[slot / top_k].octet(column);
        const float weight = weights.data ? weights.real(slot) : 1;
        TWINMOE_UNROLL
        for (int i = 0; i < kOctet; ++i) sums[i] = fmaf(values[i], weight, sums[i]);
      }
      target[row].store(column, sums);
    });
  }
};

// Runs a task on every row of the blocks.
struct RowTasks {
  RowBlocks blocks;
  int max_blocks;
  std::variant<BiasTerm, InputWeightsGradient, MoveRow, ClearRow, SumParts, FindReaders, SumReaders,
               LogitsGradient>
      task;
};

namespace gpu {

struct RowTasksLaunch {
  static constexpr char kName[] = "row_tasks";
  static constexpr int kWarps = 8;

  LaunchConfig config;
  RowTasks tasks;
};

void launch(const Launcher& launcher, const RowTasksLaunch& planned);

}  // namespace gpu
}  // namespace twinmoe
