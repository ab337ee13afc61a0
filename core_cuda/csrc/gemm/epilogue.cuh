// The epilogue: scales a tile's accumulators, adds biases, activates and stores. A lane owns
// consecutive outputs, so it stores them without a transpose through shared memory.
//
// Each combination of options is one whole pass that only reads the accumulators. Passes that
// changed them in turn would make the compiler copy more registers than there are. The common
// passes are unrolled. The rare ones are loops, or they would be most of a prefill kernel's code.
#pragma once

#include "gemm/warp_tile.cuh"

namespace twinmoe::gemm {

// Wherever the kernel keeps them.
struct EpilogueInputs {
  const float* row_weights;        // the block's, and as many more as make a whole tile
  const float* global_scales;      // NVFP4's multipliers of even and odd outputs
  int divisor_offset;              // from those to its divisors
  char* const* outputs = nullptr;  // where each token's row goes, in a kernel that scatters them
};

template <class Ctx>
class Epilogue {
 public:
  // `first` is the lane's first output.
  __device__ __forceinline__ Epilogue(const Ctx& context, RowBlock block, int first,
                                      EpilogueInputs inputs, const typename Ctx::Acc& acc,
                                      typename Ctx::AccScales acc_scales)
      : context_(context),
        block_(block),
        first_(first),
        weights_(inputs.row_weights),
        outputs_(inputs.outputs),
        acc_(acc) {
    constexpr int kMissing = Ctx::kFp8Cores ? 0 : kShortfall<T, typename Ctx::Codec>;
#pragma unroll
    for (int output = 0; output < kOutputs; ++output) {
      by_output_[output] = acc_scales[output] * (1 << kMissing);
      if constexpr (std::is_same_v<typename Ctx::Codec, Nvfp4>) {
        const float* global = inputs.global_scales + (context.matrix().paired ? output % 2 : 0);
        by_output_[output] = by_output_[output] * global[0] / global[inputs.divisor_offset];
      }
    }
  }

  // See `Projection::plain`.
  __device__ __forceinline__ void run_plain() const {
    const Activation& activation = context_.projection.activation;
    if (activation.kind == Activation::Kind::kNone)
      return store_unrolled<false, false>([](float value, float) { return value; });
    store_unrolled<false, true>(
        [&](float gate, float up) { return activation.sigmoid_gated(gate, up); });
  }

  __device__ __forceinline__ void run() const {
    using enum Activation::Kind;
    const Activation& activation = context_.projection.activation;
    const auto sigmoid = [&](float gate, float up) { return activation.sigmoid_gated(gate, up); };
    const auto other = [&](float gate, float up) { return activation.otherwise_gated(gate, up); };
    const auto ungated = [&](float value, float) {
      return activation.kind == kRelu2 ? Activation::relu2(value) : value;
    };
    if (!Ctx::kScatters && context_.projection.preactivations) [[unlikely]] {
      store_preactivations();
      if (!context_.projection.output) return;
    }
    if (context_.projection.plain()) [[likely]]
      return run_plain();
    // MXFP4 is the format of gpt-oss, whose layers have biases and a clamp.
    constexpr bool kOftenGeneral = std::is_same_v<typename Ctx::Codec, Mxfp4>;
    constexpr bool kTakesActOrder = !Ctx::kScatters && !Ctx::kFp8Cores;
    if (kTakesActOrder && context_.projection.finds_gate()) {
      // One pass for all kinds would leave the 256x112 tile too few registers for its main loop.
      activation.kind != kSigmoid ? store_over_gate(other) : store_over_gate(sigmoid);
    } else if (activation.kind == kSigmoid) {
      store_general<kOftenGeneral, true>(sigmoid);
    } else if (activation.gated()) {
      store_general<false, true>(other);
    } else {
      store_general<kOftenGeneral, false>(ungated);
    }
  }

  // The lane's two outputs, unactivated, of its first token, which this does not store.
  __device__ __forceinline__ uint32_t first_token() const {
    float values[2];
    TokenWriter<true, false>(*this).finish(values, 0, acc_[0], 0, weights_[context_.token(0)],
                                           [](float value, float, int) { return value; });
    return narrow_pair<T>(values[0], values[1]);
  }

 private:
  using T = typename Ctx::T;
  static constexpr int kOutputs = Ctx::kLaneOutputs;

  using FragN = AccFragment[Ctx::kFragsM];  // a lane's accumulators for one n8 fragment
  using Packed = Vector<uint32_t, kOutputs / 2>;

  // Finishes and stores the lane's outputs of one token at a time. `General` adds biases and
  // clamping. With `Gated`, a gate's output and up's make one value.
  template <bool General, bool Gated>
  class TokenWriter {
    static constexpr int kOutputsEach = Gated ? 2 : 1;

   public:
    __device__ __forceinline__ explicit TokenWriter(const Epilogue& epilogue)
        : tile_(epilogue),
          own_(epilogue.context_.token(0)),
          stride_(unsigned(epilogue.context_.matrix().rows) / kOutputsEach * sizeof(T)),
          within_(unsigned(epilogue.first_) / kOutputsEach * sizeof(T)),
          output_(static_cast<char*>(epilogue.context_.projection.output) +
                  uint64_t{unsigned(epilogue.block_.first + own_)} * stride_ + within_) {
      const PackedMatrix& matrix = tile_.context_.matrix();
#pragma unroll
      for (int output = 0; output < kOutputs && General; ++output)
        bias_[output] =
            matrix.bias.real_or_zero(matrix.bias_index(tile_.block_.expert, tile_.first_ + output));
    }

    // `offset` counts tokens from the lane's first, and `second` says which of its two in `acc`
    // this is. `activate` takes a value, up's if it is gated, and which of the lane's outputs it
    // is.
    template <class Activate>
    __device__ __forceinline__ void finish(float (&values)[kOutputs / kOutputsEach], int offset,
                                           const FragN& acc, int second, float weight,
                                           Activate activate) const {
      const Projection& projection = tile_.context_.projection;
      // On the FP8 tensor cores `weight` includes the token's scale.
      const float bias_weight = !General || projection.weight_inputs ? 1
                                : Ctx::kFp8Cores                     ? tile_.weights_[own_ + offset]
                                                                     : weight;
      const auto scaled = [&](int output) {
        return fmaf(acc[output / 2].at(output % 2, second), tile_.by_output_[output] * weight,
                    bias_[output] * bias_weight);
      };
#pragma unroll
      for (int output = 0; output < kOutputs; output += kOutputsEach) {
        float value = scaled(output), up = Gated ? scaled(output + 1) : 0;
        if (General && Gated) projection.activation.clamp(value, up);
        values[output / kOutputsEach] = activate(value, up, output);
      }
    }

    template <class Activate>
    __device__ __forceinline__ void store(int offset, const FragN& acc, int second, float weight,
                                          Activate activate) const {
      float values[kOutputs / kOutputsEach];
      finish(values, offset, acc, second, weight, activate);
      char* const target = Ctx::kScatters ? tile_.outputs_[own_ + offset] + within_
                                          : output_ + uint64_t{stride_} * offset;
      store_narrowed(reinterpret_cast<T*>(target), values, offset < tile_.block_.count - own_);
    }

    // What `store` would overwrite, or past the block's end the last token's.
    __device__ __forceinline__ Packed load(int offset) const {
      return *reinterpret_cast<const Packed*>(
          output_ + int64_t{stride_} * min(offset, tile_.block_.count - 1 - own_));
    }

   private:
    const Epilogue& tile_;
    int own_;
    unsigned stride_, within_;
    char* output_;
    float bias_[kOutputs] = {};
  };

  template <bool General, bool Gated, class Activate>
  __device__ __forceinline__ void store_unrolled(Activate activate) const {
    const TokenWriter<General, Gated> writer(*this);
    // Loads do not move up past a `break`, so the routing weights are read ahead, where biases
    // leave the registers for that.
    constexpr int kAhead = General ? 0 : 2;
    Vector<float, 2> weights[Ctx::kFragsN];
#pragma unroll
    for (int next = 0; next < Ctx::kFragsN + kAhead; ++next) {
      const int frag_n = next - kAhead;
      if (frag_n % 2 == 0 && frag_n > 0 && frag_n * kMmaN >= block_.count) break;
      if (next < Ctx::kFragsN) weights[next] = context_.own_weights(weights_ + next * kMmaN);
#pragma unroll
      for (int i = 0; i < 2 && frag_n >= 0; ++i) {
        writer.store(frag_n * kMmaN + i, acc_[frag_n], i, weights[frag_n][i],
                     [&](float value, float up, int) { return activate(value, up); });
      }
    }
  }

  // The loops take so many n8 fragments in a step, in which a lane has twice as many tokens.
  static constexpr int kStepFrags = Ctx::kFragsN > 1 && Ctx::kFragsM == 1 ? 2 : 1,
                       kStepTokens = kStepFrags * kMmaN;
  static constexpr int kSteps = Ctx::kFragsN / kStepFrags;

  static constexpr int offset_of(int own_token) { return own_token / 2 * kMmaN + own_token % 2; }

  // A loop cannot index registers, so it branches to a copy of its step's accumulators.
  template <int Begin = 0, int End = kSteps>
  __device__ __forceinline__ void copy_step(int step, FragN (&acc)[kStepFrags]) const {
    if constexpr (constexpr int kMiddle = (Begin + End) / 2; kMiddle > Begin) {
      step < kMiddle ? copy_step<Begin, kMiddle>(step, acc) : copy_step<kMiddle, End>(step, acc);
    } else {
#pragma unroll
      for (int i = 0; i < kStepFrags * Ctx::kFragsM; ++i) {
        AccFragment& fragment = acc[i / Ctx::kFragsM][i % Ctx::kFragsM];
        fragment = acc_[Begin * kStepFrags + i / Ctx::kFragsM][i % Ctx::kFragsM];
        ptx::pin(fragment.values);  // or the branches would become a select for each accumulator
      }
    }
  }

  // Calls `body(offset, acc, own_token, weight)` for each of the lane's tokens, which `own_token`
  // counts within a step.
  template <class Body>
  __device__ __forceinline__ void for_each_token(Body body) const {
#pragma unroll 1
    for (int step = 0; step < kSteps && step * kStepTokens < block_.count; ++step) {
      const int first = step * kStepTokens;
      Vector<float, 2> weights[kStepFrags];
#pragma unroll
      for (int i = 0; i < kStepFrags; ++i)
        weights[i] = context_.own_weights(weights_ + first + i * kMmaN);
      FragN acc[kStepFrags];
      copy_step(step, acc);
#pragma unroll
      for (int i = 0; i < 2 * kStepFrags; ++i)
        body(first + offset_of(i), acc[i / 2], i, weights[i / 2][i % 2]);
    }
  }

  template <bool Unrolled, bool Gated, class Activate>
  __device__ __forceinline__ void store_general(Activate activate) const {
    if constexpr (Unrolled) {
      store_unrolled<true, Gated>(activate);
    } else {
      const TokenWriter<true, Gated> writer(*this);
      for_each_token([&](int offset, const FragN& acc, int i, float weight) TWINMOE_INLINED {
        writer.store(offset, acc, i % 2, weight,
                     [&](float value, float up, int) { return activate(value, up); });
      });
    }
  }

  // See `Projection::finds_gate`. The gate's values are read a step ahead.
  template <class Activate>
  __device__ __forceinline__ void store_over_gate(Activate activate) const {
    const TokenWriter<true, false> writer(*this);
    Packed next[2 * kStepFrags];
#pragma unroll
    for (int i = 0; i < 2 * kStepFrags; ++i) next[i] = writer.load(offset_of(i));
    for_each_token([&](int offset, const FragN& acc, int i, float weight) TWINMOE_INLINED {
      const Packed gates = next[i];
      if (kSteps > 1) next[i] = writer.load(offset + kStepTokens);
      writer.store(offset, acc, i % 2, weight, [&](float up, float, int output) {
        float gate = widen_from<T>(gates.at, output);
        context_.projection.activation.clamp(gate, up);
        return activate(gate, up);
      });
    });
  }

  // Only the first GEMM has any, and there a row's weight leaves the bias alone.
  __device__ __forceinline__ void store_preactivations() const {
    const PackedMatrix& matrix = context_.matrix();
    const int* const slots = context_.projection.row_slots;
    const int last = block_.first + block_.count - 1;
    if (slots) ptx::prefetch(slots + min(block_.first + context_.lane * 8, last));
    const bool unpairs = !Ctx::kFolded && !Ctx::kFp8Cores && context_.projection.unpairs;
    T* const start = static_cast<T*>(context_.projection.preactivations) +
                     matrix.part * matrix.rows + (first_ >> unpairs);
    float bias[kOutputs];
#pragma unroll
    for (int output = 0; output < kOutputs; ++output)
      bias[output] = matrix.bias.real_or_zero(matrix.bias_index(block_.expert, first_ + output));
    for_each_token([&](int offset, const FragN& acc, int i, float weight) TWINMOE_INLINED {
      const int row = block_.first + context_.token(0) + offset;
      const unsigned slot = slots ? slots[min(row, last)] : row;
      float values[kOutputs];
#pragma unroll
      for (int output = 0; output < kOutputs; ++output) {
        const float sum = acc[output / 2].at(output % 2, i % 2);
        values[output] = context_.projection.to_save(
            fmaf(sum, by_output_[output] * weight, bias[output]), output);
      }
      T* const target = start + uint64_t{slot} * unsigned(matrix.stack * matrix.rows);
      store_narrowed(target, values, row <= last && !unpairs);
#pragma unroll
      for (int is_up = 0; is_up < 2; ++is_up) {
        float half[kOutputs / 2];
#pragma unroll
        for (int pair = 0; pair < kOutputs / 2; ++pair) half[pair] = values[2 * pair + is_up];
        store_narrowed(target + is_up * (unsigned(matrix.rows) / 2), half, row <= last && unpairs);
      }
    });
  }

  const Ctx& context_;
  RowBlock block_;
  int first_;
  const float* weights_;
  char* const* outputs_;
  const typename Ctx::Acc& acc_;
  float by_output_[kOutputs];
};

// With `Plain` the caller knows that the projection has no options.
template <bool Plain = false, class Ctx>
__device__ __forceinline__ void run_epilogue(const Ctx& context, RowBlock block, int tile_m,
                                             EpilogueInputs inputs, const typename Ctx::Acc& acc,
                                             typename Ctx::AccScales acc_scales) {
  const int first = context.panel(tile_m) * kAtom + context.output_in_panel();
  if (first < context.matrix().rows) {
    const Epilogue<Ctx> epilogue(context, block, first, inputs, acc, acc_scales);
    Plain ? epilogue.run_plain() : epilogue.run();
  }
}

}  // namespace twinmoe::gemm
