// A prologue task readies some of a GEMM's input rows. It pulls them from their owners, or
// quantizes the first GEMM's outputs, and turns either into float16 for a GEMM that folds its
// scales.
#pragma once

#include "common/scan.cuh"
#include "expert_parallel/fused/context.cuh"
#include "tokens/row_chunks.cuh"
#include "tokens/to_float16.cuh"

namespace twinmoe::fused {

// A warp takes a row. A decode tile's few rows are bound by latency, so there the warps share one.
template <class Ctx>
class PrologueTask {
 public:
  __device__ PrologueTask(const Ctx& context, int gemm)
      : context_(context),
        problem_(context.problem()),
        gemm_(gemm),
        thread_(Ctx::kDecode ? context.warp * kLanes + context.lane : context.lane) {}

  __device__ __forceinline__ void run(RowBlock block, int index) const {
    const Prologue& prologue = context_.fused.prologues[gemm_];
    const int end = block.first + min((index + 1) * Ctx::kPrologueRows, block.count);
#pragma unroll 1
    for (int row = block.first + index * Ctx::kPrologueRows + (Ctx::kDecode ? 0 : context_.warp);
         row < end; row += Ctx::kWarps) {
      if (gemm_ == 0) pull(block.expert, row);
      if (prologue.quantizes) quantize(block.expert, row);
      if constexpr (Ctx::kFolded && kIsBfloat16<T>) convert(prologue.conversion, row);
    }
  }

 private:
  using T = typename Ctx::T;

  static constexpr int kStride = Ctx::kDecode ? Ctx::kWarps * kLanes : kLanes;
  static constexpr int kVectors = Ctx::kWarps == 8 ? 14 : 7;  // in flight: what registers allow

  // Calls `take(index, load(index))` with `AtOnce` loads in flight. Past `count` it is for the sake
  // of shuffles, and gets the last one's values.
  template <int AtOnce, class Load, class Take>
  __device__ __forceinline__ void stream(int count, Load load, Take take) const {
#pragma unroll 1
    for (int first = 0; first < count; first += AtOnce * kStride) {
      decltype(load(0)) held[AtOnce];
#pragma unroll
      for (int i = 0; i < AtOnce; ++i)
        held[i] = load(min(first + i * kStride + thread_, count - 1));
#pragma unroll
      for (int i = 0; i < AtOnce; ++i) take(first + i * kStride + thread_, held[i]);
    }
  }

  __device__ __forceinline__ HalfRows inputs() const {
    return {{context_.projection.input, 2 * context_.matrix().columns}, kDtypeOf<T>};
  }

  // An expert's rows are its offers, in the order of their senders.
  __device__ __forceinline__ void pull(int expert, int row) const {
    const Buffer& buffer = problem_.buffer;
    const FusedScratch& scratch = problem_.scratch;
    const int index = row - scratch.first_rows[expert], hidden = buffer.shape.hidden;
    const Offer offer =
        context_.lane < buffer.shape.world ? problem_.offer_of(context_.lane, expert) : Offer{};
    const int through = scan_warp(offer.count);
    const int sender = __popc(__ballot_sync(kWholeWarp, through <= index));
    const int place = __shfl_sync(kWholeWarp, offer.first + offer.count - through, sender) + index;
    const OfferedSlot slot = buffer.slots(sender)[place];
    if (thread_ == 0) {
      const forward::Arguments* const gemms = context_.fused.gemms;
      context_.fused.grouping.row_weights[row] = slot.weight;
      scratch.outputs[0][row] = static_cast<char*>(gemms[0].projection.output) +
                                int64_t{row} * 2 * gemms[1].projection.matrix.columns;
      scratch.outputs[1][row] = reinterpret_cast<char*>(buffer.answer(sender, place));
    }

    const WiredTokens wired = buffer.tokens(sender);
    const Quantizing quantizing = problem_.layer.quantizing;
    if (quantizing == Quantizing::kFp8) return decode(wired.fp8(), slot.token, row);
    if (quantizing == Quantizing::kNvfp4) return decode(wired.nvfp4(), slot.token, row);
    stream<kVectors>(
        hidden / 8, [&](int i) { return wired.rows.at<EightHalves>(slot.token, i); },
        [&](int i, const EightHalves& values) {
          ptx::store_if<16>(i < hidden / 8, &inputs().rows.template at<EightHalves>(row, i),
                            values.at);
        });
  }

  template <class Source>
  __device__ __forceinline__ void decode(const Source& source, int token, int row) const {
    const int chunks = context_.matrix().columns / kChunk;
    stream<kVectors / 2 + 1>(
        chunks, [&](int i) { return source.load({0, token, i}); },
        [&](int i, const typename Source::Encoded& held) {
          if (i < chunks) inputs().store({0, row, i}, inputs().encode({}, held.values(), 0));
        });
  }

  __device__ __forceinline__ void quantize(int expert, int row) const {
    const int chunks = context_.matrix().columns / kChunk;
    const auto into = [&](const auto& sink) TWINMOE_INLINED {
      stream<Ctx::kDecode ? 1 : 2>(
          chunks, [&](int i) { return sink.load({0, row, i}); },
          [&](int i, const HalfRows::Words& held) {
            quantize_chunk<T>(sink, {expert, row, i}, i < chunks ? held : HalfRows::Words{},
                              i < chunks);
          });
    };
    if (problem_.layer.quantizing == Quantizing::kFp8) return into(RoundedFp8{inputs()});
    into(RoundedNvfp4<false>{inputs(), context_.fused.gemms[0].projection.output_scale});
  }

  __device__ __forceinline__ void convert(const Float16Rows& rows, int row) const {
    static_assert(!Ctx::kDecode);
    const auto load = [&](int i) { return inputs().rows.template at<EightHalves>(row, i); };
    LargestExponents largest;
    __syncwarp();
    stream<kVectors>(rows.width / 8, load,
                     [&](int, const EightHalves& held) { largest.add(held); });
    const float factor = factor_of(largest.of_warp());
    stream<kVectors>(rows.width / 8, load, [&](int i, const EightHalves& held) {
      store_float16(rows, row, i, held, factor);
    });
    if (thread_ == 0) rows.note_factor(row, factor);
  }

  const Ctx& context_;
  const FusedProblem& problem_;
  int gemm_, thread_;
};

}  // namespace twinmoe::fused
