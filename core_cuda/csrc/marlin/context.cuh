// What the parts of the GEMM kernel share: its variant, its arguments and its shared memory.
#pragma once

#include "marlin/fragments.cuh"
#include "marlin/workspace.h"

namespace twinmoe::marlin {

struct Arguments {
  Projection projection;
  const int* block_count;
  const RowBlock* blocks;
  int* arrivals;
  float* partials;
  int run;          // consecutive tiles that a worker takes at a time
  int share_step;   // a worker's share of the remaining steps is a multiple of this
  int input_slots;  // length of the ring of input tiles
};

template <class Activation, class WeightCodec, int TileIndex>
struct Context {
  using T = Activation;
  using Codec = WeightCodec;
  using Layout = SquareLayout<Codec::kBits>;

  static constexpr Tile kTile = Tiles<Codec::kBits>::kAll[TileIndex];
  static constexpr int kTokens = kTile.tokens, kOctets = kTokens / kOctet;
  static constexpr int kStrips = kTile.strips, kWarps = kTile.warps, kStages = kTile.stages;
  static constexpr int kRows = kTile.rows(), kThreads = kTile.threads();
  static constexpr int kBlocksPerSm = kTile.blocks_per_sm;
  static constexpr int kLaneRows = 2 * kStrips;  // consecutive outputs that a lane owns
  static constexpr int kPieces = Codec::kBits / 4;

  using Chunk = Vector<uint32_t, 4>;
  using Sums = SumFragment[kOctets][kStrips];

  // What one warp needs of the weights for one step.
  struct Weights {
    Chunk codes[kStrips][kPieces][kLanes];
    Chunk scales[Codec::kScaled ? kLanes : 1];  // up to two groups of the panel, of up to 4 bytes
  };

  // One square's inputs for every token. Chunks are swizzled, so that the eight rows of a matrix
  // lie in different banks.
  struct Inputs {
    Chunk chunks[kTokens][8];

    __device__ Chunk* at(int token, int chunk) { return &chunks[token][chunk ^ token % 8]; }
  };

  // Shared memory holds the schedule, the ring of weights and the ring of inputs.
  static constexpr int kScheduleBytes = 128;
  static constexpr int shared_bytes(int input_slots) {
    return kScheduleBytes + kStages * kWarps * sizeof(Weights) + input_slots * sizeof(Inputs);
  }

  static_assert(kRows % kSquare == 0 && kStripsPerPanel % kStrips == 0);
  static_assert(shared_bytes(kStages) <= 99 << 10, "must fit sm_89 and sm_120");

  const Arguments& arguments;
  char* const shared = ptx::pinned_shared_memory();
  const int lane = threadIdx.x % kLanes;
  const int warp = __shfl_sync(kWholeWarp, threadIdx.x / kLanes, 0);  // so it counts as uniform

  __device__ const Projection& projection() const { return arguments.projection; }
  __device__ const PackedMatrix& matrix() const { return arguments.projection.matrix; }

  __device__ Weights& weights(int stage) const {
    return reinterpret_cast<Weights*>(shared + kScheduleBytes)[stage * kWarps + warp];
  }

  __device__ Inputs& inputs(int slot) const {
    return reinterpret_cast<Inputs*>(shared + shared_bytes(0))[slot];
  }

  // Where this warp works. Its panel may lie past the end of the matrix.
  __device__ int panel(int row_tile) const {
    return row_tile * (kRows / kSquare) + warp / (kStripsPerPanel / kStrips);
  }
  __device__ int first_strip() const { return warp % (kStripsPerPanel / kStrips) * kStrips; }
  __device__ int row_in_panel() const { return lane / 4 * 8 + 2 * first_strip(); }

  // The first of this lane's two tokens in an octet.
  __device__ int token(int octet) const { return octet * kOctet + lane % 4 * 2; }
};

// Where a step's operands lie in shared memory.
struct RingPosition {
  int stage = 0, slot = 0;

  template <class Ctx>
  __device__ void advance(const Ctx& context) {
    stage = stage + 1 == Ctx::kStages ? 0 : stage + 1;
    slot = slot + 1 == context.arguments.input_slots ? 0 : slot + 1;
  }
};

}  // namespace twinmoe::marlin
