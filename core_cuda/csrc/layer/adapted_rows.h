// The one pass over a forward GEMM's results that LoRA needs, and the activation's derivative.
//
// The pass adds LoRA's term to each row, and does all that follows on the same values, which so
// cross memory once. The sum before the activation is never stored: both directions compute it.
#pragma once

#include "formats/activation_gradient.h"
#include "gemm/plain/problem.h"

namespace twinmoe {

using OctetPair = Vector<Octet, 2>;

// Rows of one part or two, such as the gate and up, which each have `width` channels.
struct SplitRows {
  RowView rows;
  int width;
  bool two;
  bool paired;  // whether the parts alternate, or else follow each other

  // A lone part comes twice.
  TWINMOE_SHARED OctetPair load(Row row, int channel) const {
    const OctetPair stored{{row.octet(column(0, channel)), row.octet(column(1, channel))}};
    if (!paired) return stored;
    OctetPair parts;
    TWINMOE_UNROLL
    for (int i = 0; i < 2 * kOctet; ++i) parts[i % 2][i / 2] = stored[i / kOctet][i % kOctet];
    return parts;
  }

  TWINMOE_SHARED void store(Row row, int channel, const OctetPair& parts) const {
    if (paired) {
      OctetPair stored;
      TWINMOE_UNROLL
      for (int i = 0; i < 2 * kOctet; ++i) stored[i / kOctet][i % kOctet] = parts[i % 2][i / 2];
      row.store(column(0, channel), stored[0]), row.store(column(1, channel), stored[1]);
    } else {
      row.store(column(0, channel), parts[0]);
      if (two) row.store(column(1, channel), parts[1]);
    }
  }

 private:
  TWINMOE_SHARED int column(int octet, int channel) const {
    return paired ? 2 * channel + octet * kOctet : channel + octet * two * width;
  }
};

// A GPU sums along a row span by span, and then adds the spans in order. So where rows are few,
// each span can have a thread block of its own, and the bits stay the same. A second launch then
// adds them, from scratch of [rows][spans][kOctets].
struct RowSpans {
  static constexpr int kChannels = 384;
  static constexpr int kOctets = 5;  // `next`'s ranks, and in the last one the dot product

  static TWINMOE_SHARED int count(int width) { return ceil_div(width, kChannels); }

  // 0 where the rows alone fill a GPU, or are too short to repay a launch.
  static int64_t scratch_octets(int rows, int width) {
    constexpr int kMostRows = 1 << 14, kMostBytes = 8 << 20;
    const int64_t octets = int64_t{rows} * count(width) * kOctets;
    return count(width) > 2 && rows <= kMostRows && octets * sizeof(Octet) <= kMostBytes ? octets
                                                                                         : 0;
  }
};

// For each row, values = source + ranked x B^T, where the rank may be 0.
struct AdaptedRows {
  enum Then {
    kStore,          // target = values. The parts are the two halves of one projection.
    kActivate,       // inner = activation(values)
    kDifferentiate,  // target = row weight * inner * activation'(values)
  };

  RowBlocks blocks;
  int max_blocks;
  SplitRows source;
  RowView ranked;
  gemm::Factor b;
  Then then;
  Activation activation;
  RowView target{};  // split like the source
  RowView inner{};   // down's inputs, or their gradient without the routing weight
  // Takes the result to a rank, if it has one: `inner` by down's A, or `target` by `b`.
  gemm::FactorProduct next{};
  Octet* span_sums = nullptr;  // scratch for a GPU, or null; see `RowSpans`

  // The rest is for `kDifferentiate`. A routing weight's gradient is dy . (a W^T + bias) =
  // (dy W) . a + dy . bias, so down's output need not have been kept.
  float cut_off = 0;                   // see `twinmoe::differentiate`
  bool keeps_inputs = false;           // overwrites `inner` with down's weighted inputs, for LoRA
  const float* row_weights = nullptr;  // null unless they multiply the outputs
  float* bias_terms = nullptr;         // each row's dy . bias; null without a bias
  RowView weights_gradient{};

  TWINMOE_SHARED Octet activate(const OctetPair& values) const {
    Octet inputs;
    for_each_channel(values, [&](int i, Activated result) { inputs[i] = result.value; });
    return inputs;
  }

  // Replaces `values` with their gradient, adds to the row's `dot`, and gives the weighted inputs.
  TWINMOE_SHARED Octet differentiate(OctetPair& values, const Octet& gradient, float weight,
                                     float& dot) const {
    Octet inputs;
    for_each_channel(values, [&](int i, Activated result) {
      dot = fmaf(gradient[i], result.value, dot);
      inputs[i] = weight * result.value;
      values[0][i] = weight * gradient[i] * result.by_gate;
      values[1][i] = weight * gradient[i] * result.by_up;
    });
    return inputs;
  }

  TWINMOE_SHARED void store_weight_gradient(int row, float dot) const {
    if (row_weights) weights_gradient[row].store(0, bias_terms ? dot + bias_terms[row] : dot);
  }

 private:
  template <Activation::Kind Kind, class Body>
  TWINMOE_SHARED void for_each_channel(const OctetPair& values, Body body) const {
    TWINMOE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      const float first = values[0][i];
      if constexpr (Kind == Activation::Kind::kRelu2) {
        body(i, {Activation::relu2(first), first < 0 ? 0 : 2 * first, 0});
      } else {
        body(i, twinmoe::differentiate<Kind>(activation, first, values[1][i], cut_off));
      }
    }
  }

  template <class Body>
  TWINMOE_SHARED void for_each_channel(const OctetPair& values, Body body) const {
    using enum Activation::Kind;
    if (activation.kind == kSigmoid) return for_each_channel<kSigmoid>(values, body);
    if (activation.kind == kGelu) return for_each_channel<kGelu>(values, body);
    if (activation.kind == kSitu) return for_each_channel<kSitu>(values, body);
    for_each_channel<kRelu2>(values, body);
  }
};

namespace gpu {

struct AdaptedRowsLaunch {
  static constexpr char kName[] = "adapted_rows";
  static constexpr int kThreads = 256, kSharedBytes = 71 << 10;
  static constexpr int kRows = 32, kChannels = 128;  // of a tile
  // After those bytes, unless it only stores: the rows' sums so far.
  static constexpr int kTotalsBytes = kRows * RowSpans::kOctets * sizeof(Octet);
  // The most that it sums for `next`, or with B half for each part.
  static constexpr int kRanks = (RowSpans::kOctets - 1) * kOctet;

  LaunchConfig config;
  AdaptedRows rows;
  int turns;                // the thread blocks that divide a block's rows
  int channels;             // of a thread block
  bool with_next;           // or else that has a launch of its own
  bool adds_spans = false;  // and does nothing else
};

void launch(const Launcher& launcher, const AdaptedRowsLaunch& planned);

}  // namespace gpu
}  // namespace twinmoe
