// Finishes a tile. A lane owns consecutive outputs, so it stores them without a transpose.
#pragma once

#include "marlin/dequantize.cuh"
#include "marlin/fused_sum.cuh"
#include "marlin/merge.cuh"

namespace twinmoe::marlin {

// Calls `body(octet, second)` for a lane's tokens, up to the block's last few octets.
template <class Ctx, class Body>
__device__ __forceinline__ void for_each_token(int count, Body body) {
#pragma unroll
  for (int i = 0; i < 2 * Ctx::kOctets; ++i) {
    if (i % 4 == 0 && i > 0 && i / 2 * kOctet >= count) break;
    body(i / 2, i % 2);
  }
}

// Applies global scales, biases and routing weights, each only where there are any.
template <class Ctx>
__device__ __forceinline__ void scale_sums(const Ctx& context, RowBlock block, int first,
                                           typename Ctx::Sums& sums) {
  const Projection& projection = context.projection();
  const PackedMatrix& matrix = context.matrix();
  const auto update = [&](auto change) {
    for_each_token<Ctx>(block.count, [&](int octet, int second) {
#pragma unroll
      for (int row = 0; row < Ctx::kLaneRows; ++row) {
        change(sums[octet][row / 2].at(row % 2, second), row, 2 * octet + second);
      }
    });
  };

  if constexpr (std::is_same_v<typename Ctx::Codec, Nvfp4>) {
    const float factors[2] = {matrix.apply_global_scale(1 << kNvfp4Shortfall, block.expert, 0),
                              matrix.apply_global_scale(1 << kNvfp4Shortfall, block.expert, 1)};
    update([&](float& sum, int row, int) { sum *= factors[row % 2]; });
  }
#pragma unroll 1
  for (int turn = 0; turn < 2; ++turn) {
    if (turn == projection.weight_inputs) {
      if (!matrix.bias.data) continue;
      float bias[Ctx::kLaneRows];
#pragma unroll
      for (int row = 0; row < Ctx::kLaneRows; ++row) {
        bias[row] = matrix.bias.real(matrix.bias_index(block.expert, first + row));
      }
      update([&](float& sum, int row, int) { sum += bias[row]; });
    } else if (projection.row_weights) {
      float weights[2 * Ctx::kOctets];  // past the block's rows they are unused
      const float* source = projection.row_weights + block.first + context.token(0);
#pragma unroll
      for (int i = 0; i < 2 * Ctx::kOctets; ++i) weights[i] = source[i / 2 * kOctet + i % 2];
      update([&](float& sum, int, int token) { sum *= weights[token]; });
    }
  }
}

// Stores `Width` values for each of a lane's tokens. `value(index, octet, second)` gives them.
template <int Width, class Ctx, class Value>
__device__ __forceinline__ void store_tokens(const Ctx& context, RowBlock block, int first,
                                             Value value) {
  constexpr int kOutputsPerValue = Ctx::kLaneRows / Width;
  const int stride = context.matrix().rows / kOutputsPerValue;
  auto* const output = static_cast<typename Ctx::T*>(context.projection().output) +
                       int64_t{block.first + context.token(0)} * stride + first / kOutputsPerValue;
  const int tokens_left = block.count - context.token(0);
  for_each_token<Ctx>(block.count, [&](int octet, int second) {
    float values[Width];
#pragma unroll
    for (int i = 0; i < Width; ++i) values[i] = value(i, octet, second);
    const int offset = octet * kOctet + second;
    if (offset < tokens_left) store_narrowed(output + offset * stride, values);
  });
}

template <class Ctx>
__device__ __forceinline__ void activate_and_store(const Ctx& context, RowBlock block, int first,
                                                   typename Ctx::Sums& sums) {
  const Activation& activation = context.projection().activation;
  const auto update_pairs = [&](auto change) {
    for_each_token<Ctx>(block.count, [&](int octet, int second) {
#pragma unroll
      for (SumFragment& pair : sums[octet]) change(pair.at(0, second), pair.at(1, second));
    });
  };
  const auto store_gated = [&](auto gated) {
    store_tokens<Ctx::kStrips>(context, block, first, [&](int strip, int octet, int second) {
      return gated(sums[octet][strip].at(0, second), sums[octet][strip].at(1, second));
    });
  };

  if (activation.limit < INFINITY)
    update_pairs([&](float& gate, float& up) { activation.clamp(gate, up); });
  if (activation.kind == Activation::Kind::kSigmoid) {
    store_gated([&](float gate, float up) { return activation.sigmoid_gated(gate, up); });
  } else if (activation.kind == Activation::Kind::kGelu) {
    store_gated([](float gate, float up) { return Activation::gelu_gated(gate, up); });
  } else {
    if (activation.kind == Activation::Kind::kRelu2) {
      update_pairs([](float& a, float& b) { a = Activation::relu2(a), b = Activation::relu2(b); });
    }
    store_tokens<Ctx::kLaneRows>(context, block, first, [&](int row, int octet, int second) {
      return sums[octet][row / 2].at(row % 2, second);
    });
  }
}

template <class Ctx>
__device__ __forceinline__ void finish_segment(const Ctx& context, const Segment& segment,
                                               typename Ctx::Sums& sums) {
  const int panel = context.panel(segment.row_tile);
  if (panel >= context.matrix().panels() || !merge_partial_sums(context, segment, sums)) return;
  const int first = panel * kSquare + context.row_in_panel();
  if (first < context.matrix().rows) {
    scale_sums(context, segment.block, first, sums);
    activate_and_store(context, segment.block, first, sums);
  }
  if constexpr (Ctx::kNarrow) sum_finished_tokens(context, segment.block, panel);
}

// For a lambda that takes the sums: a real call would move them to local memory.
#define TWINMOE_INLINED __attribute__((always_inline))

// Runs `multiply(segment, sums)` for each of this worker's segments, and finishes them.
template <class Ctx, class Multiply>
__device__ __forceinline__ void for_each_segment(const Ctx& context, const Schedule& schedule,
                                                 Multiply multiply) {
  if constexpr (Ctx::kNarrow) sum_unrouted_tokens(context);
  for (int index = 0; index < schedule.segments(); ++index) {
    const Segment segment = schedule.segment(context.arguments, index);
    typename Ctx::Sums sums = {};
    multiply(segment, sums);
    // Wide tiles look the segment up again, which frees its registers for the main loop.
    finish_segment(context, Ctx::kNarrow ? segment : schedule.segment(context.arguments, index),
                   sums);
  }
}

}  // namespace twinmoe::marlin
