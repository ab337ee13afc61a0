// What the planner hands the kernel, and the layout of its shared memory.
//
// A pipeline stage holds one k-tile: 64 to 256 inputs of the tile's tokens and of its weights. The
// prefill main loop multiplies a k-tile as one or two k-blocks, of 128 inputs, or of 64 with
// unquantized weights or mma.sync.
#pragma once

#include "common/pdl.h"
#include "gemm/projection.h"
#include "gemm/stream_k.h"
#include "gemm/variants.h"
#include "tokens/combine.h"
#include "tokens/routing.h"
#include "tokens/to_float16.h"

namespace twinmoe::gemm::forward {

constexpr int kMaxStages = 12;
// The FP8 kernel's work items have a ring with barriers of its own.
constexpr int kFp8Items = 3, kMaxFp8Stages = kMaxStages - kFp8Items;

// Of a decode tile, on an SM. GPUs that are not like Hopper have less shared memory.
constexpr int most_pipelines(bool like_hopper) { return like_hopper ? 4 : 3; }

// What the producer tells the consumers about their next tile. The routing weights of the tile's
// tokens follow it in memory, and on the FP8 tensor cores either their scales or `OutputTerms`.
struct alignas(16) WorkItem {
  RowBlock block;  // has no rows in the item after the last
  int tile_m;      // which tile along the outputs
  int k_blocks;    // fewer than the matrix has, in a stream-K part
  Sharers sharers;
  float global_scales[2][2];  // NVFP4's multipliers of even and odd outputs, then their divisors
  bool shares_weights;        // with the cluster's other thread block, and not tokens

  TWINMOE_SHARED float* row_weights() { return reinterpret_cast<float*>(this + 1); }
};

// What multiplies, and is then added to, each output of a tile whose tokens are on M.
struct OutputTerms {
  float scales[kFp8Tile256x128.outputs()], biases[kFp8Tile256x128.outputs()];
};

// A k-tile's scales for half of such a tile. Usually its even outputs share one, and its odd
// outputs another: those are the gate's and up's. They vary if blocks were cut or permuted.
struct StageScales {
  struct alignas(16) Shared {
    float by_parity[2];  // ones if they vary
    int vary;
  } shared;
  Vector<float, 4> by_output[kLanes];  // only if they vary
  Vector<float, 2>
      by_token[kLanes];  // of half the tile's tokens, as the consumers' lanes pair them
};

TWINMOE_SHARED bool has_output_terms(const PackedMatrix& matrix) {
  return matrix.groups == 1 || matrix.biased;
}

// The sizes that follow from a variant.
struct Geometry {
  // wgmma reads the inputs under the 128-byte swizzle, whose atom is 128 bytes of each of 8 tokens.
  static constexpr int kSwizzleAtomBytes = kMmaN * 128;

  int panels;
  int producer_warps;  // with wgmma a warpgroup, as `setmaxnreg` needs
  int threads;         // of one pipeline: its consumer warps, and then its producer warps
  int atoms;           // of each panel, in a k-tile
  int code_bytes;      // of those
  int swizzle_atoms;   // of an n8 fragment of tokens, in a k-tile
  int frag_n_bytes;    // of those
  int sum_bytes;       // of the tokens' group sums, in a k-tile
  int box_rows;        // a stage has a multiple of so many tokens, which FP8's TMA loads at once
  int alignment;       // of a stage
  int work_items;      // or 0 for one more than the stages
  int work_item_bytes;
  int acc_bytes;  // of all consumers

  constexpr explicit Geometry(const Variant& variant) {
    const Tile tile = variant.tile;
    const int bits = variant.bits();
    const bool fp8 = variant.math == Math::kFp8Cores;
    panels = tile.panels();
    producer_warps = variant.uses_wgmma() ? 4 : panels;
    threads = (tile.warps + producer_warps) * kLanes;
    // A decode k-tile is 8 KB of codes. Without wgmma a few prefill stages must fit in 99 KB.
    atoms = tile.decode()                       ? ceil_div(16, bits)
            : variant.uses_wgmma() && bits < 16 ? 2 * tile.k_blocks
                                                : 1;
    code_bytes = atoms * kAtom * kAtom * bits / 8;
    swizzle_atoms = fp8 ? atoms / 2 : atoms;
    frag_n_bytes = swizzle_atoms * kSwizzleAtomBytes;
    sum_bytes = variant.takes_group_sums() * tile.tokens * tile.k_blocks * GroupSums::kKBlockBytes;
    box_rows = variant.tokens_on_m() ? tile.tokens / kFp8Cluster : fp8 ? 32 : kMmaN;
    work_items = fp8 ? kFp8Items : 0;
    alignment = variant.uses_wgmma() ? kSwizzleAtomBytes : 128;
    work_item_bytes = sizeof(WorkItem) + tile.tokens * sizeof(float);
    if (fp8)
      work_item_bytes += variant.tokens_on_m() ? sizeof(OutputTerms) : tile.tokens * sizeof(float);
    acc_bytes = tile.outputs() * tile.tokens * sizeof(float);
  }
};

// Byte offsets in one pipeline's shared memory. A decode thread block may hold several pipelines.
//
//   0                mbarriers: full[kMaxStages], empty[kMaxStages]
//   kWorkItems       a ring of stages + 1 work items, or of `kFp8Items`
//   cluster_barrier  only with `partials` or FP8
//   partials         only with split-K, or the rows for cluster_combine.cuh
//   tables           only for `TableSort`, the fused kernel's task number, and FP8's ticket
//   token            }
//   gathered         } only for act_order.cuh
//   first_stage      stage 0, stage 1, ...
//
// and in a stage:
//
//   0                inputs [n8 fragment][swizzle atom][token: 8][128 bytes]
//   panels           for each panel: codes, lines of scales, lines of zero points
//                    and after the last, any sums for zero_points.cuh
struct SharedLayout {
  static constexpr int kWorkItems = 2 * kMaxStages * sizeof(uint64_t);

  int work_item_bytes, cluster_barrier, partials, tables, token, gathered, first_stage;
  int stages, stage_bytes;
  int panels;
  int pipeline_bytes;  // from one pipeline to the next

  int bytes() const { return first_stage + stages * stage_bytes; }
};

// A decode batch so small that each GEMM sorts it by expert itself; see row_blocks.cuh.
struct UnsortedSlots {
  static constexpr int kMaxSlots = 256, kMaxExperts = 1024;

  struct Tally {
    int count, leader;  // an expert's slots, and the last of them
  };

  // In shared memory, for more slots than a warp has lanes. A tally for each expert follows.
  struct Tables {
    int tokens[kMmaN];  // of the open block
    float weights[kMmaN];
  };

  Routing routing;
  int count;       // 0 where the sort has a launch of its own
  int input_step;  // input rows a slot, in 16.16 fixed point; 0 where each row reads its own
  int* rows;       // where to record each slot's row for the combine; may be null
  bool lone;       // they are one token's, and each may have a block to itself

  int table_bytes() const {
    return count > kLanes ? sizeof(Tables) + routing.experts * sizeof(Tally) : 0;
  }
};

// What one TMA load takes of a panel's array: in any k-tile, and in the last.
struct LoadSize {
  unsigned bytes, last_bytes;
};

struct Arguments {
  Projection projection;
  UnsortedSlots unsorted;
  // If not null, the router still runs, and counts here how many of `tokens` it has routed.
  const unsigned* routed_tokens;
  unsigned tokens;
  SharedLayout layout;
  StreamKScratch stream_k_scratch;

  // The loads of a panel's k-tile
  int k_tiles;
  int partial_k_tile;  // the last if K ends inside it, or else -1
  LoadSize codes, scales, zeros;
  unsigned panel_bytes;               // of the three together
  unsigned scale_bytes, line_bytes;   // of one scale, and of a line of 64
  int scale_lines[8], zero_lines[8];  // offsets in a stage's panel, for each 32 inputs
  int experts;
  uint64_t cache_policy;  // of the weights, in L2

  // The schedule
  int run_length;       // consecutive tiles of one block that a worker takes
  int runs;             // in a block
  int raster_blocks;    // blocks whose tiles are interleaved, so that they share weights in L2
  int full_block_rows;  // a block of so many rows is likely not its expert's only one; may be 0
  int slices;           // split-K pipelines in a thread block
  int splits;           // split-K pipelines in a cluster
  bool stream_k;
  bool batch_invariant;
  bool may_be_idle;  // as all passes but one are; see `plan_passes`
  Pdl pdl;
  int* tickets;     // if not null, the FP8 kernel's clusters draw their tiles from this counter
  bool combines;    // whether the GEMM also does `sum`; see cluster_combine.cuh
  bool no_options;  // the epilogue is plain, saves nothing and quantizes nothing
  TokenSum sum;
  GroupSums group_sums;
};

// L2 cache policies, as `createpolicy.fractional` makes them.
constexpr uint64_t kEvictNormally = 0x10ull << 56, kEvictFirst = 0x12f0ull << 48;

}  // namespace twinmoe::gemm::forward
