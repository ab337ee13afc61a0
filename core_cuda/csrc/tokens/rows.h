// One pass over rows of activations, which quantizes, decodes or moves them.
#pragma once

#include <variant>

#include "common/device.h"
#include "tokens/batches.h"
#include "tokens/row_adapters.h"

namespace twinmoe {

template <class Source, class Sink>
struct RowJob {
  static constexpr bool kSharesScales = Sink::kSharesScales;  // between chunks

  Source source;
  Sink sink;

  TWINMOE_SHARED void write(Spot spot, const Chunk& values, Largest largest) const {
    sink.store(spot, sink.encode(spot, values, largest.value()));
  }

  TWINMOE_SHARED void clear(Spot spot) const { sink.store(spot, {}); }
};

template <class Source, class Sink>
RowJob(Source, Sink) -> RowJob<Source, Sink>;

constexpr int kWholeRow = 30;  // the `group_shift` of a row with a single scale

struct RowShape {
  Batches batches;
  int chunks;           // in a row
  int group_shift = 0;  // log2 of the chunks that share a scale: to `kSpanShift`, or `kWholeRow`
  bool zero_padding = false;  // whether to clear each batch's rows beyond its count
  // Whether to overlap the previous kernel. That one must have waited for all earlier work, and
  // touch none of these rows.
  bool beside = false;
  // Whether the next kernel may start before this one has waited. The previous kernel must have.
  bool triggers_early = false;
};

struct RowProblem {
  RowShape shape;
  std::variant<RowJob<HalfRows, Fp8Rows>, RowJob<HalfRows, Nvfp4Rows>, RowJob<WideRows, Nvfp4Rows>,
               RowJob<Nvfp4Rows, HalfRows>, RowJob<Nvfp4Rows, WideRows>, RowJob<SiluMul, HalfRows>,
               RowJob<SiluMul, Fp8Rows>, RowJob<SiluMul, Nvfp4Rows>, RowJob<BySlot, RoundedFp8>,
               RowJob<BySlot, RoundedNvfp4<true>>, RowJob<BySlot, RoundedNvfp4<false>>,
               RowJob<BySlot, Fp8Operands>, RowJob<Reordered, HalfRows>,
               RowJob<HalfRows, Unshuffled>, RowJob<GivenFp8, HalfRows>,
               RowJob<GivenFp8, GivenFp8Operands>>
      job;
};

namespace cpu {
void run(const RowProblem& problem);
}

}  // namespace twinmoe
