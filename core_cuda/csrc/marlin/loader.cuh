// Copies operands into shared memory, some steps ahead of the arithmetic and straight on across
// tile boundaries, so that the pipeline fills only once.
#pragma once

#include "marlin/schedule.cuh"

namespace twinmoe::marlin {

// Each warp copies the weights that it will use itself.
template <class Ctx>
class WeightLoader {
 public:
  __device__ void open(const Ctx& context, int expert, int panel) {
    const PackedMatrix& matrix = context.matrix();
    codes_ = nullptr;
    if (panel >= matrix.panels()) return;
    const uint32_t* square = matrix.square<Ctx::Codec::kBits>(expert, panel, 0);
    codes_ = square + context.first_strip() * Ctx::Layout::kStripWords + context.lane * 4;
    if constexpr (Ctx::Codec::kScaled) {
      const int64_t first = matrix.scale_index(expert, panel * kSquare, 0);
      scales_ = matrix.scales.as<char>() + first * matrix.scales.float_bytes() + context.lane * 16;
    }
  }

  __device__ void copy(const Ctx& context, int step, typename Ctx::Weights& weights) const {
    if (!codes_) return;
    const uint32_t* codes = codes_ + step * Ctx::Layout::kWords;
#pragma unroll
    for (int i = 0; i < Ctx::kStrips * Ctx::kPieces; ++i) {
      ptx::copy_async(&weights.codes[i / Ctx::kPieces][i % Ctx::kPieces][context.lane],
                      codes + i * kLanes * 4);
    }
    if constexpr (Ctx::Codec::kScaled) {
      const PackedMatrix& matrix = context.matrix();
      const int group_bytes = kSquare * matrix.scales.float_bytes();
      if (context.lane * 16 < group_bytes * matrix.groups_per_square()) {
        const int group = step * kSquare >> matrix.group_shift;
        ptx::copy_async(&weights.scales[context.lane], scales_ + group * group_bytes);
      }
    }
  }

 private:
  const uint32_t* codes_;  // null past the end of the matrix
  const char* scales_;
};

// Gathers a block's input rows. Their indices stay in registers for all of the block's tiles.
template <class Ctx>
class InputLoader {
 public:
  __device__ void open(const Ctx& context, RowBlock block) {
    const int* rows = context.projection().input_rows;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int row = block.first + token(i);
      rows_[i] = token(i) >= block.count ? -1 : rows ? rows[row] : row;
    }
  }

  // Rows past the block's count keep stale values, which reach only sums that are never stored.
  __device__ void copy(const Ctx& context, int step, typename Ctx::Inputs& inputs) const {
    const int chunk = threadIdx.x % 8, column = step * kSquare + chunk * 8;
    const int columns = context.matrix().columns;
    const bool present = column < columns;
    const auto* source = static_cast<const uint16_t*>(context.projection().input);
    source += present ? column : 0;
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (rows_[i] < 0) continue;
      ptx::copy_or_zero_async(inputs.at(token(i), chunk), source + int64_t{rows_[i]} * columns,
                              present);
    }
  }

 private:
  static constexpr int kRowsAtOnce = Ctx::kThreads / 8;
  static constexpr int kRowsPerThread = ceil_div(Ctx::kTokens, kRowsAtOnce);

  static __device__ int token(int i) { return threadIdx.x / 8 + i * kRowsAtOnce; }

  int rows_[kRowsPerThread];
};

template <class Ctx>
class Loader {
 public:
  // Starts the next step's copies as one group, which is empty once the work has run out.
  __device__ __forceinline__ void fetch(const Ctx& context, const Schedule& schedule) {
    if (step_ == end_ && opened_ < schedule.segments()) open(context, schedule);
    if (step_ < end_) {
      weights_.copy(context, step_, context.weights(position_.stage));
      if (inputs_to_copy_ > 0) inputs_.copy(context, step_, context.inputs(position_.slot));
      --inputs_to_copy_;
      ++step_;
      position_.advance(context);
    }
    ptx::commit_copies();
  }

 private:
  __device__ __forceinline__ void open(const Ctx& context, const Schedule& schedule) {
    const Segment segment = schedule.segment(opened_++);
    const RowBlock block = context.arguments.blocks[schedule.block(segment)];
    weights_.open(context, block.expert, context.panel(schedule.row_tile(segment)));

    // A ring that holds whole rows comes round to the same inputs, so a block's further tiles find
    // them in place. That needs the steps to go on without a gap.
    const int slots = context.arguments.input_slots, depth = context.matrix().squares();
    if (block.first != first_row_ || segment.begin != 0 || slots % depth != 0) {
      inputs_to_copy_ = slots % depth == 0 ? slots : depth;
    }
    if (block.first != first_row_) inputs_.open(context, block);
    first_row_ = block.first;
    step_ = segment.begin;
    end_ = segment.end;
  }

  WeightLoader<Ctx> weights_;
  InputLoader<Ctx> inputs_;
  RingPosition position_;
  int opened_ = 0, step_ = 0, end_ = 0;
  int first_row_ = -1, inputs_to_copy_ = 0;
};

}  // namespace twinmoe::marlin
