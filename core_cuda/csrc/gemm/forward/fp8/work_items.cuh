// The producer warp that finds a cluster's tiles, and tells the other warps of each in a work item.
#pragma once

#include "gemm/forward/fp8/context.cuh"

namespace twinmoe::gemm::forward {

struct FoundTile {
  RowBlock block;  // without rows if there is none
  int tile_m;
  bool shares_weights;
};

// Tiles that run at the same time should share their tokens and their weights in L2. So they are
// numbered in rasters of one expert's blocks, in which the block changes fastest. A raster lies
// within 32 blocks of the list, which the warp reads at once.
//
// A number stands for a block and two tiles along the outputs, one for each thread block of the
// cluster. But FP8 weights are twice the bytes of the tokens, and L2 can hardly keep up. So there
// the numbers of two neighbouring blocks divide their four tiles the other way.
template <bool PairsBlocks>
__device__ __forceinline__ FoundTile find_tile(const Arguments& arguments, unsigned index,
                                               unsigned blocks) {
  const unsigned lane = threadIdx.x % kLanes, tiles = arguments.runs, place = index / tiles;
  if (place >= blocks) return {};
  const unsigned start = place / kLanes * kLanes;
  const RowBlock own =
      start + lane < blocks ? arguments.projection.blocks[start + lane] : RowBlock{-1};
  const unsigned same =
      __ballot_sync(kWholeWarp, own.expert == __shfl_sync(kWholeWarp, own.expert, place - start));
  const unsigned begin = start + __ffs(same) - 1, count = __popc(same);
  const unsigned each = ceil_div(count, ceil_div(count, unsigned(arguments.raster_blocks)));
  const unsigned first = begin + (place - begin) / each * each,
                 height = min(each, begin + count - first);
  const unsigned within = index - first * tiles, step = within % height, rank = blockIdx.y;
  const bool paired = PairsBlocks && (step | 1) < height;
  const unsigned source = first + (paired ? step / 2 * 2 + rank : step) - start;
  const auto take = [&](int value) { return __shfl_sync(kWholeWarp, value, source); };
  return {{take(own.expert), take(own.first), take(own.count)},
          int(within / height * kFp8Cluster + (paired ? step % 2 : rank)),
          paired};
}

template <class Ctx>
__device__ __forceinline__ void write_output_terms(const Ctx& context, OutputTerms& terms,
                                                   FoundTile tile) {
  constexpr int kEach = Ctx::kOutputs / kLanes;
  const PackedMatrix& matrix = context.matrix();
  const int expert = tile.block.expert, own = context.lane * kEach,
            row = context.first_panel(tile.tile_m) * kAtom + own;
  const auto copy = [&](float* target, Values values, bool present, int64_t index,
                        float otherwise) {
    Vector<float, kEach> wide;
    if (!present || row >= matrix.rows) {
      for (float& value : wide.at) value = otherwise;
    } else if (values.dtype == Dtype::kFloat32) {
      load_widened(wide.at, values.as<float>() + index);
    } else if (values.dtype == Dtype::kFloat16) {
      load_widened(wide.at, values.as<Float16>() + index);
    } else {
      load_widened(wide.at, values.as<Bfloat16>() + index);
    }
    *reinterpret_cast<decltype(wide)*>(target + own) = wide;
  };
  copy(terms.scales, matrix.scales, matrix.groups == 1, matrix.scale_index(expert, row, 0), 1);
  copy(terms.biases, matrix.bias, matrix.biased, matrix.bias_index(expert, row), 0);
}

template <class Ctx>
__device__ __forceinline__ void write_work_item(const Ctx& context, WorkItem& item,
                                                FoundTile tile) {
  constexpr int kScalesPerSector = 8;
  const RowBlock block = tile.block;
  if (context.lane == 0)
    item.block = block, item.tile_m = tile.tile_m, item.shares_weights = tile.shares_weights;
  if (block.count == 0) return;
  const float* const weights = context.projection.row_weights;
#pragma unroll 1
  for (int token = context.lane; token < block.count; token += kLanes) {
    float* const target = item.row_weights() + token;
    weights ? ptx::cp_async_value(target, weights + block.first + token) : void(*target = 1);
    const float* const scales = context.token_scales(block.first + token);
    if constexpr (Ctx::kTokensOnM) {  // for the warps that copy these into the stages
      const int spans = context.projection.span_scales ? context.arguments.k_tiles : 1;
      for (int span = 0; span < spans; span += kScalesPerSector) ptx::prefetch(scales + span);
    } else {
      ptx::cp_async_value(target + Ctx::kTokens, scales);
    }
  }
  copy_global_scales(context, item, block.expert, context.lane);
  if constexpr (Ctx::kTokensOnM) {
    if (has_output_terms(context.matrix()))
      write_output_terms(context, context.output_terms(item), tile);
  }
}

// Draws the number of a cluster's next tile. Tiles differ in cost, and with fixed shares the
// clusters would drift waves apart, and no longer find each other's loads in L2. The cluster's
// second thread block draws, and hands the ticket to the first over a barrier in each.
template <class Ctx>
__device__ __forceinline__ unsigned draw_ticket(const Ctx& context, int phase, unsigned tickets) {
  float* const slot = reinterpret_cast<float*>(context.shared + context.layout().tables);
  unsigned ticket = 0;
  if (context.lane == 0 && blockIdx.y == 1) {
    ticket = atomicAdd(context.arguments.tickets, 1);
    ptx::wait(context.cluster_barrier(), phase ^ 1);
    ptx::send_to_first_block(slot, {bit_cast<float>(ticket)}, context.cluster_barrier());
  } else if (context.lane == 0) {
    ptx::receive(context.cluster_barrier(), 4 * sizeof(float), phase);
    ticket = bit_cast<unsigned>(*slot);
    // After the last ticket the other thread block may be gone.
    ptx::arrive_remotely_if(ticket < tickets, context.cluster_barrier(), 1);
  }
  return uniform(ticket);
}

// Blocks come sorted with the most rows first. The first waves, whose items are written at once, go
// back and forth over the clusters, which evens out their loads.
template <class Ctx>
__device__ __forceinline__ void write_work_items(const Ctx& context) {
  const unsigned blocks = context.projection.blocks.count(), dealt = kFp8Items * gridDim.x;
  const bool draws = ptx::kClustersCooperate && context.arguments.tickets;
  const unsigned tickets = max(blocks * context.arguments.runs, dealt) - dealt;
  PipelineState state;
  for (unsigned wave = 0;; ++wave, state.advance(kFp8Items)) {
    ptx::wait(context.item_empty(state.stage), state.phase ^ 1);
    const unsigned index =
        draws && wave >= kFp8Items
            ? dealt + draw_ticket(context, (wave - kFp8Items) % 2, tickets)
            : wave * gridDim.x + (wave % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const FoundTile tile = find_tile<Ctx::kTokensOnM>(context.arguments, index, blocks);
    write_work_item(context, context.work_item(state.stage), tile);
    ptx::arrive(context.item_full(state.stage));
    ptx::cp_async_arrive(context.item_full(state.stage));
    if (tile.block.count == 0) break;
  }
  ptx::cp_async_commit();
  ptx::cp_async_wait<0>();
}

}  // namespace twinmoe::gemm::forward
