// The epilogue of mainloop_8bit.cuh. Four neighbouring lanes hold all of a token's outputs in the
// tile, which make whole spans of 128 values. So it can quantize the next GEMM's inputs in
// registers. It takes one token at a time, and gives the values of gemm/epilogue.cuh.
#pragma once

#include "gemm/forward/fp8/mainloop_8bit.cuh"

namespace twinmoe::gemm::forward {

template <class Ctx>
class TokenEpilogue {
  using T = typename Ctx::T;
  using Accumulators = TokenAccumulators<Ctx>;
  static constexpr int kQuads = Accumulators::kQuads;

 public:
  __device__ TokenEpilogue(const Ctx& context, WorkItem& item, RowBlock block, int tile_m)
      : context_(context),
        projection_(context.projection),
        item_(item),
        block_(block),
        first_(context.first_panel(tile_m) * kAtom),
        outputs_(context.matrix().rows - first_) {}

  __device__ __forceinline__ void run(Accumulators acc, Vector<float, 2> token_scales) {
    if (context_.warp * kMmaM >= block_.count) return;
#pragma unroll 1
    for (int which = 0; which < 2; ++which) {
      const int token = Accumulators::token(context_, which);
      row_ = block_.first + token, present_ = token < block_.count;
      scale(acc, item_.row_weights()[token], token_scales[0]);
      if (projection_.preactivations) [[unlikely]]
        save();
      if (projection_.output) activate();
      // A loop cannot index registers, so the second token takes the place of the first.
      token_scales[0] = token_scales[1];
#pragma unroll
      for (int i = 0; i < 4 * kQuads && which == 0; ++i) value_of(acc, 0, i) = value_of(acc, 1, i);
    }
  }

 private:
  static __device__ float& value_of(Accumulators acc, int which, int i) {
    return acc.at(i / 4 / (kQuads / 2), Accumulators::index(which, i / 4, i % 4));
  }

  __device__ __forceinline__ void scale(Accumulators acc, float weight, float token_scale) {
    const float factor = weight * token_scale, bias_weight = projection_.weight_inputs ? 1 : weight;
    if (!has_output_terms(context_.matrix())) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) values_[i] = value_of(acc, 0, i) * factor;
      return;
    }
    const OutputTerms& terms = context_.output_terms(item_);
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const int first = Accumulators::first_output(context_, quad);
      const auto scales = *reinterpret_cast<const Vector<float, 4>*>(terms.scales + first);
      const auto biases = *reinterpret_cast<const Vector<float, 4>*>(terms.biases + first);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values_[4 * quad + i] =
            fmaf(value_of(acc, 0, 4 * quad + i), scales[i] * factor, biases[i] * bias_weight);
    }
  }

  __device__ __forceinline__ void save() const {
    const int slot = present_ && projection_.row_slots ? projection_.row_slots[row_] : row_;
    store<4>(projection_.preactivations, slot,
             [&](int i) { return projection_.to_save(values_[i], i); });
  }

  __device__ __forceinline__ void activate() {
    const Activation& activation = projection_.activation;
    if (!activation.gated()) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads && activation.kind == Activation::Kind::kRelu2; ++i)
        values_[i] = Activation::relu2(values_[i]);
      return finish<4>();
    }
#pragma unroll
    for (int i = 0; i < 2 * kQuads && activation.limit != INFINITY; ++i)
      activation.clamp(values_[2 * i], values_[2 * i + 1]);
#pragma unroll
    for (int i = 0; i < 2 * kQuads; ++i)
      values_[i] = activation.sigmoid_gated(values_[2 * i], values_[2 * i + 1]);
    finish<2>();
  }

  // `Each` values are left of a quad.
  template <int Each>
  __device__ __forceinline__ void finish() {
    if (projection_.quantizing == Quantizing::kNone)
      return store<Each>(projection_.output, row_, [&](int i) { return values_[i]; });
#pragma unroll
    for (int span = 0; span < Each / 2; ++span) quantize<Each>(span);
  }

  template <int Each, class Value>
  __device__ __forceinline__ void store(void* rows, unsigned row, Value value) const {
    const unsigned width = unsigned(context_.matrix().rows) / 4 * Each;
    T* const start = static_cast<T*>(rows) + uint64_t{row} * width +
                     unsigned(first_ + Accumulators::first_output(context_, 0)) / 4 * Each;
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      float values[Each];
#pragma unroll
      for (int i = 0; i < Each; ++i) values[i] = value(Each * quad + i);
      store_narrowed(start + 4 * Each * quad, values, present_ && 16 * quad < outputs_);
    }
  }

  template <int Each>
  __device__ __forceinline__ void quantize(int span) {
    constexpr int kOwn = kLongGroup / 4, kChunkOutputs = kChunk * 4 / Each;
    float* const values = values_ + span * kOwn;
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kOwn; i += 2) {
      const uint32_t pair = narrow_pair<T>(values[i], values[i + 1]);
      values[i] = widen_from<T>(&pair, 0), values[i + 1] = widen_from<T>(&pair, 1);
      largest = max_or_nan(max_or_nan(largest, fabsf(values[i])), fabsf(values[i + 1]));
    }
    largest = max_or_nan(largest, __shfl_xor_sync(kWholeWarp, largest, 1));
    largest = max_or_nan(largest, __shfl_xor_sync(kWholeWarp, largest, 2));
    const Divisor step{Fp8Recipe{}.choose_scale(largest)};

    const auto target =
        Fp8Operands::of(projection_.output, unsigned(context_.matrix().rows) / 4 * Each);
    const unsigned first = unsigned(first_) / kChunkOutputs + (span << kSpanShift),
                   own = unsigned(context_.lane) % 4;
    const auto inside = [&](int chunk) {
      return present_ && ((span << kSpanShift) + chunk) * kChunkOutputs < outputs_;
    };
    uint16_t* const codes = reinterpret_cast<uint16_t*>(&target.codes(row_, first));
#pragma unroll
    for (int chunk = 0; chunk < 1 << kSpanShift; ++chunk) {
      const auto encode = [&](int i) {
        return encode_e4m3_pair(step.divide(values[4 * chunk + i]),
                                step.divide(values[4 * chunk + i + 1]));
      };
      // Gated, the lane has values 2n, 2n + 1, 2n + 8 and 2n + 9 of the chunk, which are a word of
      // the operand. Otherwise it has four in a row.
      const uint32_t low = encode(0), high = encode(2), word = low | high << 16;
      if constexpr (Each == 2) {
        ptx::store_if<4>(inside(chunk), codes + 8 * chunk + 2 * own, &word);
      } else {
        ptx::store_if<2>(inside(chunk), codes + 8 * chunk + own % 2 * 4 + own / 2, &low);
        ptx::store_if<2>(inside(chunk), codes + 8 * chunk + own % 2 * 4 + own / 2 + 2, &high);
      }
    }
    if (own == 0 && inside(0)) target.scale(row_, first >> kSpanShift) = step.value;
  }

  const Ctx& context_;
  const Projection& projection_;
  WorkItem& item_;
  const RowBlock block_;
  const int first_, outputs_;  // the tile's first output, and the matrix's from there on
  int row_;
  bool present_;
  float values_[4 * kQuads];
};

}  // namespace twinmoe::gemm::forward
