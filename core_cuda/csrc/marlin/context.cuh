// What the parts of a GEMM kernel share: its variant, its arguments and its shared memory.
#pragma once

#include "marlin/fragments.cuh"
#include "marlin/gemm.h"
#include "ptx/hopper.cuh"

namespace twinmoe::marlin {

struct Arguments {
  Projection projection;
  FusedSum fused_sum;
  int* arrivals;
  float* partials;
  int run;                // consecutive tiles that a worker takes at a time
  int input_slots;        // length of the ring of input tiles
  int groups_per_square;  // at least 1
  int group_bytes;        // of a panel's scales
  bool whole_tiles;       // no tile is split between workers
  bool resident;          // that ring holds whole rows, a whole number of times
  bool scale_by_halves;   // scales apply every 32 inputs, even where a group is longer
  bool early;             // the previous kernel writes neither the weights nor the blocks
};

template <class Activation, class WeightCodec, int TileIndex>
struct Context {
  using T = Activation;
  using Codec = WeightCodec;
  using Layout = SquareLayout<Codec::kBits>;

  static constexpr Tile kTile = Tiles<Codec::kBits>::kAll[TileIndex];
  static constexpr int kTokens = kTile.tokens, kOctets = kTokens / kOctet;
  static constexpr int kStrips = kTile.strips, kWarps = kTile.warps, kStages = kTile.stages;
  static constexpr int kRows = kTile.rows(), kPanels = kRows / kSquare;
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm;
  static constexpr bool kHopper = kTile.hopper, kWgmma = kTile.wgmma(), kNarrow = kTile.narrow();
  // On Hopper further warps do the copying. Otherwise all warps share it.
  static constexpr int kLoaderWarps = kWgmma ? 4 : kHopper ? 1 : kWarps;
  static constexpr int kThreads = (kWarps + (kHopper ? kLoaderWarps : 0)) * kLanes;
  static constexpr int kLaneRows = 2 * kStrips;  // consecutive outputs that a lane owns
  static constexpr int kPieces = Codec::kBits / 4;
  // Other scales go into the weights, where that is exact, or there are none.
  static constexpr bool kScalesSums =
      Codec::kScales == Scales::kFloat || Codec::kScales == Scales::kE8M0;

  using Chunk = Vector<uint32_t, 4>;
  using Sums = SumFragment[kOctets][kStrips];

  // One square of one panel.
  struct Weights {
    Chunk codes[kStripsPerPanel][kPieces][kLanes];
    Chunk scales[Codec::kScales == Scales::kNone ? 1 : kLanes];  // up to two groups of floats
    Chunk zeros[Codec::kZeroPoints ? 8 : 1];
  };

  // One square's inputs for every token. Chunks are swizzled, so that the eight rows of a matrix
  // lie in different banks; wgmma knows this as its 128-byte swizzle.
  struct Inputs {
    Chunk chunks[kTokens][8];

    __device__ Chunk* at(unsigned token, unsigned chunk) {
      return &chunks[token][chunk ^ token % 8];
    }
  };

  // Shared memory holds the schedule, the barriers, the ring of weights and the ring of inputs.
  static constexpr int kScheduleBytes = 32, kHeaderBytes = 256;
  static constexpr int shared_bytes(int input_slots) {
    const int before = round_up(kHeaderBytes + kStages * kPanels * sizeof(Weights), 1024);
    return before + input_slots * sizeof(Inputs);
  }

  static_assert(kScheduleBytes + 2 * kStages * sizeof(ptx::Barrier) <= kHeaderBytes);
  static_assert(kRows % kSquare == 0 && kStripsPerPanel % kStrips == 0);
  static_assert(shared_bytes(kStages) <= (kHopper ? 227 : 99) << 10, "99 KiB on sm_89 and sm_120");

  const Arguments& arguments;
  char* const shared = ptx::pinned_shared_memory();
  const int lane = threadIdx.x % kLanes;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kLanes, 0);  // so it counts as uniform

  __device__ const Projection& projection() const { return arguments.projection; }
  __device__ const PackedMatrix& matrix() const { return arguments.projection.matrix; }

  // Hopper's barriers: a stage's operands have landed, and all warps are done with them.
  __device__ ptx::Barrier& full(int stage) const {
    return reinterpret_cast<ptx::Barrier*>(shared + kScheduleBytes)[stage];
  }
  __device__ ptx::Barrier& empty(int stage) const { return full(kStages + stage); }

  __device__ Weights& weights(int stage, int panel_in_tile) const {
    return reinterpret_cast<Weights*>(shared + kHeaderBytes)[stage * kPanels + panel_in_tile];
  }

  __device__ Inputs& inputs(int slot) const {
    return reinterpret_cast<Inputs*>(shared + shared_bytes(0))[slot];
  }

  // Where this warp multiplies. Its panel may lie past the end of the matrix.
  __device__ int panel_in_tile() const { return unsigned(warp) / (kStripsPerPanel / kStrips); }
  __device__ int panel(int row_tile) const { return row_tile * kPanels + panel_in_tile(); }
  __device__ int first_strip() const { return unsigned(warp) * kStrips % kStripsPerPanel; }
  __device__ int row_in_panel() const { return lane / 4 * 8 + 2 * first_strip(); }

  // The first of this lane's two tokens in an octet.
  __device__ int token(int octet) const { return octet * kOctet + lane % 4 * 2; }
};

// Where a step's operands lie in shared memory.
struct RingPosition {
  int stage = 0, slot = 0;
  int lap = 0;  // the parity of the turns that `stage` has made

  template <class Ctx>
  __device__ void advance(const Ctx& context) {
    lap ^= stage + 1 == Ctx::kStages;
    stage = stage + 1 == Ctx::kStages ? 0 : stage + 1;
    slot = slot + 1 == context.arguments.input_slots ? 0 : slot + 1;
  }
};

}  // namespace twinmoe::marlin
