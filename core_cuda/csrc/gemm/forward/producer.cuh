// The producer warps: they walk the worker's tiles, and keep the pipeline full.
#pragma once

#include "common/progress.cuh"
#include "gemm/forward/pipeline_writer.cuh"
#include "gemm/forward/row_blocks.cuh"

namespace twinmoe::gemm::forward {

// `Blocks` is one of the classes in row_blocks.cuh.
template <class Ctx, class Blocks>
class Producer {
 public:
  __device__ Producer(const Ctx& context, Blocks& blocks)
      : context_(context),
        arguments_(context.arguments),
        blocks_(blocks),
        scheduler_(context.arguments, blocks.count()) {}

  // Fills the stages with weights alone, which it may do while the previous kernel still runs.
  // `load_tiles` then goes over the same k-tiles, and adds their inputs.
  __device__ __forceinline__ void prefetch_weights() {
    int& stage = writer_.prefetched;
    for (int wave = 0, item = 0; stage < stages(); ++wave) {
      TileRun run = scheduler_[wave];
      if (run.k_end == 0) return;
      const RowBlock block = blocks_.open(run.block, false);
      for (int tiles = arguments_.run_length; tiles > 0 && stage < stages();
           --tiles, ++run.tile_m) {
        write_work_item(context_, blocks_, context_.work_item(item++), block, run);
        const WeightLoader<Ctx> weights(context_, block, run.tile_m);
#pragma unroll 1
        for (int k_tile = run.k_begin + context_.split; k_tile < run.k_end && stage < stages();
             k_tile += context_.splits()) {
          k_tile == arguments_.partial_k_tile ? weights.load_partial(k_tile, stage++)
                                              : weights.load(k_tile, stage++);
        }
      }
    }
  }

  __device__ __forceinline__ void load_tiles() {
    for (int wave = 0;; ++wave) {
      TileRun run = scheduler_[wave];
      if (run.k_end == 0) break;
      const RowBlock block = blocks_.open(run.block, run.tile_m == 0 && context_.split == 0);
      const InputLoader<Ctx> inputs(context_, blocks_, block);
      blocks_.prefetch([&] { return scheduler_[wave + 1].block; });
      if (wave == 0 && arguments_.pdl.wait == Pdl::kForInputs) ptx::pdl_wait();

      for (int tiles = arguments_.run_length; tiles > 0; --tiles, ++run.tile_m) {
        const WeightLoader<Ctx> weights(context_, block, run.tile_m);
        writer_.acquire_stage(context_);
        if (writer_.prefetched == 0)
          write_work_item(context_, blocks_, context_.work_item(writer_.item), block, run);
        writer_.load_tile(context_, weights, inputs, run, block.count);
      }
    }
    writer_.finish(context_);
  }

 private:
  __device__ int stages() const { return arguments_.layout.stages; }

  const Ctx& context_;
  const Arguments& arguments_;
  Blocks& blocks_;
  const Scheduler<Ctx> scheduler_;
  PipelineWriter<Ctx> writer_;
};

template <class Ctx>
__device__ __forceinline__ void produce(const Ctx& context) {
  const Arguments& arguments = context.arguments;
  const Pdl pdl = arguments.pdl;
  const auto run = [&](auto blocks) TWINMOE_INLINED {
    if (!pdl.reads_weights_early()) ptx::pdl_wait();
    if (Ctx::kDecode && arguments.routed_tokens)
      await_progress(*arguments.routed_tokens, arguments.tokens, [] {});
    blocks.read_routing();
    Producer producer(context, blocks);
    if (pdl.wait == Pdl::kForInputs) producer.prefetch_weights();
    producer.load_tiles();
  };
  if (!Ctx::kSortsSlots || !arguments.unsorted.count) {
    run(ListedBlocks(arguments.projection));
  } else if (arguments.unsorted.lone) {
    run(LaneSort<true>(arguments));
  } else if (arguments.unsorted.count <= kLanes) {
    run(LaneSort<false>(arguments));
  } else {
    run(TableSort(arguments, context.shared + context.layout().tables));
  }
  if (pdl.reads_inputs_early() && blockIdx.x == 0) ptx::pdl_wait();  // see common/pdl.h
}

}  // namespace twinmoe::gemm::forward
