// Chooses a layer's tile and the rows of its blocks, among the rows of the table of variants.
#include <numeric>
#include <optional>
#include <stdexcept>

#include "gemm/forward/arguments.h"
#include "layer/tiling.h"

namespace twinmoe::layer {
namespace {

using namespace gemm;
using gemm::forward::UnsortedSlots;

// An expert's rows under uniform routing, so many standard deviations above their mean.
float likely_rows(const LayerProblem& problem, float deviations) {
  const float mean = static_cast<float>(problem.likely_slots()) / problem.routing.experts;
  return std::fmin(problem.most_rows(), mean + deviations * std::sqrt(mean));
}

// The largest whole mean for which that stays within `rows`.
int largest_mean(int rows, float deviations) {
  const float root = std::sqrt(rows + deviations * deviations / 4) - deviations / 2;
  return root * root;
}

// Measured on an H100, as are the other limits in this file.
constexpr int kMinFoldedRows = 48, kMinFoldedAsymRows = 56, kMinFoldedDenseRows = 192;
constexpr int64_t kMinFoldedProducts = int64_t{1} << 32;
// An expert that overflows its block has its weights read twice, so a block should hold nearly all.
constexpr float kMargin = 1.5f;
// A tile that is only a little faster than the next pays where hardly any expert overflows it.
constexpr float kStrictMargin = 3;
// Of an expert, with that margin, up to which decode tiles are the faster.
constexpr int kMaxDecodeRows = 14;
// With folded scales the 256x96 tile fits three stages up to so many rows, and beyond them two.
constexpr int kThreeStageRows = 72;
// In a dense layer's block on the FP8 tensor cores. The tile for FP8 weights takes no fewer.
constexpr int kMinDenseFp8Rows = 128;

// Which kernel runs a tile, where `best` is the GPU's.
Kernel kernel_for(Kernel best, Weights weights, Tile tile) {
  return best == Kernel::kWgmma && (tile.decode() || !suits_wgmma(weights)) ? Kernel::kMma : best;
}

bool serves(const Variant& variant, Kernel best, Math math, Weights weights) {
  return variant.kernel == kernel_for(best, weights, variant.tile) && variant.weights == weights &&
         variant.math == math;
}

// The most tokens whose float16 copies and factors fit a dense layer's scratch, beside stream-K's.
int most_folded_tokens(const LayerProblem& problem) {
  return (17 << 20) / (2 * problem.hidden() + sizeof(float));
}

// Folding beside zero points takes sums of the inputs, which the pass to float16 writes in their
// final order, and which must fit where `Workspace::group_sums` puts them. It pays only once many
// experts would overflow the tile that promotes.
bool folds_zero_points(const LayerProblem& problem) {
  const int bytes = ceil_div(problem.intermediate(), GroupSums::kKBlock) * GroupSums::kKBlockBytes;
  return problem.routed && problem.dtype == Dtype::kBfloat16 && !problem.up.reordered &&
         likely_rows(problem, 0) >= kMinFoldedAsymRows &&
         problem.routing.top_k * bytes <= 2 * problem.hidden();
}

// Scaling the accumulators for each short group costs more than a pass that turns the inputs into
// float16, once experts have many rows or the layer is large. Each row's power of two is applied
// with its routing weight, which would multiply a bias of down too.
bool folds_scales(const LayerProblem& problem) {
  const auto suits = [&](const PackedMatrix& matrix) {
    const bool int4 = matrix.format == Format::kInt4 ||
                      (matrix.format == Format::kInt4Asym && folds_zero_points(problem));
    return int4 && matrix.scales.dtype == Dtype::kBfloat16 && matrix.short_groups();
  };
  if (!suits(problem.up) || !suits(problem.last()) || problem.batch_invariant) return false;
  if (problem.dense()) {
    return !problem.grouped() && problem.tokens >= kMinFoldedDenseRows &&
           problem.tokens <= most_folded_tokens(problem);
  }
  const int64_t products =
      int64_t{problem.likely_slots()} * problem.hidden() * problem.intermediate();
  const bool pays = likely_rows(problem, 0) >= kMinFoldedRows || products >= kMinFoldedProducts;
  const bool fits = problem.slots() <= 1 << 21;  // a factor for each row, in the scratch's bound
  return pays && fits && !problem.down.biased;
}

// A tile, and the largest block that all of the layer's GEMMs can take in it.
struct Candidate {
  Tile tile{};
  int rows = 0;  // 0 where the table has no such tile
};

// The prefill tiles for a layer, from the smallest up. Without wgmma there is only one.
struct PrefillTiles {
  Candidate small;   // four warpgroups, with two k-blocks in a k-tile
  Candidate medium;  // four warpgroups
  Candidate large;   // two warpgroups
  Candidate narrow;  // two warpgroups with half the outputs, for dense layers

  Math math;

  PrefillTiles(const LayerProblem& problem, Kernel kernel)
      : math(kernel != Kernel::kMma && folds_scales(problem) ? Math::kFolded : Math::k16Bit) {
    const auto find = [&](const PackedMatrix& matrix) {
      const Weights weights = weights_of(matrix, problem.dtype);
      std::array<Candidate, 4> found;
      for (const Variant& variant : kVariants) {
        if (!serves(variant, kernel, math, weights) || variant.tile.decode()) continue;
        // This one rescales short groups, which gives other bits than the rest.
        const bool two_warpgroups = variant.tile.frags_m == 2;
        if (problem.batch_invariant && two_warpgroups && variant.groups == Groups::kShort) continue;
        const bool is_narrow = variant.tile == kTile128x128;
        Candidate& best = found[is_narrow ? 3 : two_warpgroups ? 2 : variant.tile.k_blocks == 1];
        const int rows = variant.most_tokens(problem.dtype, matrix.short_groups());
        if (rows > best.rows) best = {variant.tile, rows};
      }
      return found;
    };
    const auto up = find(problem.up), down = find(problem.last());
    // Down may take another of the prefill tiles.
    const int down_rows = std::max({down[0].rows, down[1].rows, down[2].rows});
    const auto both = [&](int i) { return Candidate{up[i].tile, std::min(up[i].rows, down_rows)}; };
    small = both(0), medium = both(1), large = both(2);
    if (problem.dense()) narrow = up[3];
  }

  int four_warpgroup_rows() const { return std::max(small.rows, medium.rows); }
  int most_rows() const { return std::max(four_warpgroup_rows(), large.rows); }

  // The largest mean of an expert's rows for which four warpgroups are the faster. Where short
  // groups limit them, the large tile rescales, and pays only once half the blocks overflow.
  int four_warpgroup_mean() const {
    const int rows = four_warpgroup_rows();
    return rows > kMaxShortGroupTokens ? largest_mean(rows, kMargin) : rows - 1;
  }

  Tile holding(int rows) const {
    return (rows <= small.rows ? small : rows <= medium.rows ? medium : large).tile;
  }
};

// The tile for the FP8 tensor cores, if they can take the layer. Act-order would mix up the spans
// of the inputs' scales, LoRA needs those inputs in 16 bits, and their short sums would break batch
// invariance.
std::optional<Tiling> choose_fp8_cores(const LayerProblem& problem, Kernel kernel, int roomy) {
  const bool by_token = problem.quantizing == Quantizing::kFp8Token;
  if (!by_token && problem.quantizing != Quantizing::kFp8) return {};
  if (problem.up.reordered || problem.batch_invariant || problem.lora.rank()) return {};
  const auto find = [&](const PackedMatrix& matrix) {
    return std::ranges::find_if(kVariants, [&](const Variant& variant) {
      return serves(variant, kernel, Math::kFp8Cores, weights_of(matrix, problem.dtype)) &&
             variant.most_tokens(problem.dtype, matrix.short_groups());
    });
  };
  const Variant *up = find(problem.up), *down = find(problem.last());
  if (std::max(up, down) == std::end(kVariants) || up->tile != down->tile) return {};
  const Tile tile = up->tile;
  if (up->tokens_on_m()) {
    using enum Activation::Kind;
    if (problem.activation.kind == kGelu || problem.activation.kind == kSitu) return {};
    return Tiling{Kernel::kWgmma, tile, Math::kFp8Cores, {tile.tokens, tile.tokens / 2}};
  }
  if (!by_token) return {};
  // More than a kilobyte of scales and zero points in a k-tile would cost the fourth stage.
  const auto crowds = [](const PackedMatrix& matrix) {
    return matrix.short_groups() &&
           (matrix.format == Format::kInt4Asym || matrix.scales.dtype == Dtype::kFloat32);
  };
  const int most = tile.tokens - (crowds(problem.up) || crowds(problem.last()) ? 32 : 0);
  return Tiling{Kernel::kWgmma, tile, Math::kFp8Cores, {std::min(roomy, most), kWidthStep}};
}

// With fewer rows an expert is bound by memory or by converting its weights, and the FP8 cores gain
// nothing. A narrow one also has little work to make up for the sorted copy of its tokens.
int fewest_fp8_rows(const LayerProblem& problem, const Tiling& tiling) {
  if (problem.routed && problem.intermediate() < 384) return 224;
  return tiling.tile == kFp8Tile256x128 ? 64 : 96;
}

// About how many cycles an H100 takes for a dense layer: its waves, times a k-block's measured
// cost.
int64_t estimate_cycles(const LayerProblem& problem, const Tiling& tiling) {
  constexpr int kSms = 132;
  const int rows = tiling.blocks.capacity, k_blocks = ceil_div(problem.hidden(), kLongGroup);
  const int64_t tiles = int64_t{tiling.blocks.count(problem.tokens)} *
                        ceil_div(problem.up.rows, tiling.tile.outputs());
  const bool bytes = code_bits(problem.up.format, problem.up.codes.dtype) == 8;
  if (tiling.tile.decode())
    return ceil_div(tiles, kSms) * k_blocks * (110 + 8 * rows + (bytes ? 120 : 0));
  if (tiling.fp8_cores()) {
    const int64_t pairs = int64_t{tiling.blocks.count(problem.tokens)} *
                          ceil_div(problem.up.rows, kFp8Cluster * tiling.tile.outputs());
    const int cycles =
        tiling.tile == kFp8Tile256x128 ? 500 + 6 * rows : std::max(500 + 2 * rows, 9 * rows / 2);
    return ceil_div(pairs, kSms / kFp8Cluster) * k_blocks * cycles;
  }
  // Few rows are bound by dequantizing, and many by the tensor cores.
  const bool narrow = tiling.tile == kTile128x128;
  const int k_block_cycles = narrow ? std::max(1000, 600 + 6 * rows) + (bytes ? 120 : 0)
                                    : std::max(850 + 10 * rows + (bytes ? 300 : 0), 17 * rows);
  const int left = tiles % kSms;
  const int share = !left ? 0 : tiling.stream_k ? stream_k_share(left, k_blocks, kSms) : k_blocks;
  const int fix_up = share && share < k_blocks
                         ? 9000 + (rows >> narrow) * (40 + 25 * ceil_div(k_blocks, share))
                         : 0;
  return (tiles / kSms * k_blocks + share) * k_block_cycles + fix_up;
}

Tiling choose_decode(const LayerProblem& problem, Kernel kernel) {
  // Blocks of 8 suit batches that the GEMMs can sort themselves. Larger ones lose much to skew.
  const bool few =
      likely_rows(problem, kMargin) <= 6 && problem.likely_slots() <= UnsortedSlots::kMaxSlots;
  const int rows = few || problem.most_rows() <= kMmaN ? kMmaN : kTile64x16.tokens;
  const Tile tile = rows == kMmaN && !problem.fused ? kTile64x8 : kTile64x16;
  return {.kernel = kernel, .tile = tile, .blocks = {rows, kMmaN}};
}

// The most rows of a block, for a layer with routing.
int block_limit(const LayerProblem& problem, const PrefillTiles& tiles) {
  for (const int rows : {std::min(tiles.small.rows, kThreeStageRows), tiles.small.rows}) {
    if (likely_rows(problem, kStrictMargin) <= rows) return rows;
  }
  const bool one_block = likely_rows(problem, 0) < tiles.four_warpgroup_mean() + 1;
  return one_block ? tiles.four_warpgroup_rows() : tiles.most_rows();
}

Tiling choose_tile(const LayerProblem& problem, Kernel kernel) {
  const Tiling decode = choose_decode(problem, kernel);
  if (likely_rows(problem, kMargin) <= kMaxDecodeRows || problem.most_rows() <= kTile64x16.tokens)
    return decode;

  // The fused kernel's workers take whole tiles, as they come free.
  const bool may_split = !problem.batch_invariant && !problem.fused;
  // A stage has room for uneven routing, but no more, as that would cost the pipeline stages.
  const int roomy = round_up(int(likely_rows(problem, 6)), kWidthStep);
  const std::optional<Tiling> fp8 = choose_fp8_cores(problem, kernel, roomy);
  if (fp8 && problem.grouped() && likely_rows(problem, 0) >= fewest_fp8_rows(problem, *fp8))
    return *fp8;

  const PrefillTiles tiles(problem, kernel);
  const auto holding = [&](int rows, bool stream_k) -> Tiling {
    return {kernel, tiles.holding(rows), tiles.math, {rows, std::gcd(rows, kWidthStep)}, stream_k};
  };
  if (problem.grouped() || kernel == Kernel::kMma)
    return holding(std::min(roomy, block_limit(problem, tiles)), may_split);

  // A dense layer's rows are known, so on Hopper it takes the cheapest of all block sizes.
  Tiling best = decode;
  const auto consider = [&](const Tiling& tiling) {
    if (estimate_cycles(problem, tiling) < estimate_cycles(problem, best)) best = tiling;
  };
  for (int rows = tiles.most_rows(); rows > 0; rows -= kWidthStep) {
    for (const bool stream_k : {false, may_split}) {
      Tiling tiling = holding(rows, stream_k);
      consider(tiling);
      tiling.tile = tiles.narrow.tile;
      if (rows <= tiles.narrow.rows) consider(tiling);
    }
  }
  for (int rows = fp8 ? fp8->blocks.capacity : 0; rows >= kMinDenseFp8Rows;
       rows -= fp8->blocks.step) {
    Tiling tiling = *fp8;
    tiling.blocks.capacity = rows;
    consider(tiling);
  }
  return best;
}

Kernel best_kernel(const LayerProblem& problem, bool has_wgmma) {
  return !has_wgmma ? Kernel::kMma : problem.fused ? Kernel::kFused : Kernel::kWgmma;
}

}  // namespace

Tiling choose_tiling(const LayerProblem& problem, bool has_wgmma) {
  Tiling tiling = choose_tile(problem, best_kernel(problem, has_wgmma));
  if (tiling.kernel == Kernel::kFused) return tiling;
  // Running both needs a second permuted copy of the inputs, in the scratch that stream-K leaves.
  tiling.gate_beside_up = tiling.tile.decode() && problem.up.stack == 2 && !problem.dense() &&
                          !problem.batched() &&
                          int64_t{problem.slots()} * problem.hidden() * 2 <= kMaxPartialBytes;
  // No tile has a token's whole row, and a decode tile has too few outputs for a span.
  const bool whole_groups = problem.quantizing == Quantizing::kNvfp4 ||
                            (problem.quantizing == Quantizing::kFp8 && !tiling.tile.decode());
  tiling.requantizes = whole_groups && !problem.dense() && !problem.lora.rank() &&
                       (problem.up.paired || tiling.fp8_cores());
  return tiling;
}

int64_t tokens_at_once(LayerProblem problem, int64_t tokens) {
  constexpr int kFewest = 1024;  // shorter passes would lose what folding gains
  if (!problem.dense() || problem.quantizing != Quantizing::kNone) return tokens;
  problem.tokens = most_folded_tokens(problem);
  if (tokens <= problem.tokens || problem.tokens < kFewest || !folds_scales(problem)) return tokens;
  return ceil_div(tokens, ceil_div(tokens, problem.tokens));
}

int choose_variant(const Tiling& tiling, const PackedMatrix& matrix, Dtype dtype) {
  const Weights weights = weights_of(matrix, dtype);
  int similar = -1;
  for (int index = 0; index < kVariantCount; ++index) {
    const Variant& variant = kVariants[index];
    if (!serves(variant, tiling.kernel, tiling.math, weights) ||
        variant.most_tokens(dtype, matrix.short_groups()) < tiling.blocks.capacity) {
      continue;
    }
    if (variant.tile == tiling.tile) return index;
    const bool alike =
        variant.tile.decode() == tiling.tile.decode() && variant.tile != kTile128x128;
    if (similar < 0 && alike) similar = index;
  }
  if (similar < 0) throw std::logic_error("chose a tiling that no variant has");
  return similar;
}

std::vector<LayerProblem> plan_passes(LayerProblem problem, bool has_wgmma) {
  if (!problem.unknown_fill) return {problem};
  const PrefillTiles tiles(problem, best_kernel(problem, has_wgmma));
  const int medium = tiles.four_warpgroup_rows();
  const int small = tiles.small.rows < medium ? std::min(tiles.small.rows, kThreeStageRows) : 0;
  // For each tile but the largest: the largest mean at which it is chosen, and its most rows.
  const std::pair<int, int> limits[] = {{largest_mean(kMaxDecodeRows, kMargin), kTile64x16.tokens},
                                        {largest_mean(kTile256x64.tokens, kStrictMargin), small},
                                        {tiles.four_warpgroup_mean(), medium}};
  static_assert(std::extent_v<decltype(limits)> + 1 == Batches::kMaxPasses);
  std::vector<LayerProblem> passes;
  Batches& batches = problem.batches;
  for (const auto& [mean, rows] : limits) {
    if (rows == 0) continue;
    if (batches.capacity <= rows) break;
    LayerProblem& pass = passes.emplace_back(problem);
    pass.fill = float(mean) / batches.capacity;
    pass.batches.most = mean * batches.experts;
    batches.fewest = pass.batches.most + 1;
    ++problem.pass;
  }
  passes.push_back(problem);
  return passes;
}

}  // namespace twinmoe::layer
