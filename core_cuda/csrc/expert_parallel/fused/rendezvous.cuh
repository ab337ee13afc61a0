// The start of the kernel. The first thread block to get there meets the other ranks and lists the
// blocks of rows that they offer, while the others wait.
#pragma once

#include "expert_parallel/fused/context.cuh"
#include "tokens/batches.cuh"
#include "tokens/block_list.cuh"

namespace twinmoe::fused {

using OfferSort = CountingSort<BlockTally>;
constexpr int kSortOffset = 16;  // in shared memory, after the word of `ask_first_warp`

// Gives every thread what `ask` gives the first warp's first lane, after all that any has done.
template <class Ask>
__device__ __forceinline__ unsigned ask_first_warp(Ask ask) {
  unsigned& word = *reinterpret_cast<unsigned*>(ptx::shared_memory());
  __syncthreads();
  if (threadIdx.x < kLanes) {
    const unsigned answer = ask();
    if (threadIdx.x == 0) word = answer;
  }
  __syncthreads();
  return word;
}

__device__ __forceinline__ void make_offers(const FusedProblem& problem) {
  const Batches batches = problem.own_batches();
  const OfferSort sort(ptx::shared_memory() + kSortOffset, batches.experts);
  const Share share(batches.experts, ceil_div(unsigned(batches.experts), blockDim.x));
  read_batches(batches, 0, share, sort.tallies(), sort.warp_totals());
  for (int expert = share.begin; expert < share.end; ++expert)
    problem.offer({expert, sort.tallies()[expert].first, sort.tallies()[expert].count});
}

// Of the global scales, the GEMM reads the first two of each line.
__device__ __forceinline__ void calibrate(const Arguments& arguments) {
  const int count = arguments.problem.buffer.shape.experts_each * 4;
  for (int i = threadIdx.x; i < 2 * count; i += blockDim.x) {
    const DivideByInputScales& calibration = arguments.prologues[i % 2].calibration;
    if (calibration.divided) calibration(i / 4 * kAtom + i / 2 % 2);
  }
}

// Lists no blocks unless the ranks have `met`. Returns whether there are any.
__device__ __forceinline__ bool list_offers(const Arguments& arguments, bool met) {
  const FusedProblem& problem = arguments.problem;
  const int world = problem.buffer.shape.world, experts = problem.buffer.shape.experts_each;
  const BlockShape shape = arguments.gemms[0].projection.blocks.shape;
  const OfferSort sort(ptx::shared_memory() + kSortOffset, experts);
  for (int i = threadIdx.x; met && i < world * experts; i += blockDim.x)
    atomicAdd(&sort.tallies()[i % experts].count, problem.offer_of(i / experts, i % experts).count);
  __syncthreads();
  sort.lay_out([&](BlockTally& tally) { tally.cut(shape); });
  list_blocks(sort.tallies(), experts, shape, arguments.grouping);

  int own = 0;
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    problem.scratch.first_rows[expert] = sort.tallies()[expert].first;
    own += sort.tallies()[expert].blocks;
  }
  const unsigned blocks = scan_block(own, sort.warp_totals()).total;
  for (unsigned i = threadIdx.x; i < blocks; i += blockDim.x) problem.scratch.progress[i] = 0;
  if (threadIdx.x == 0) *problem.scratch.queue = {};
  return blocks > 0;
}

__device__ __forceinline__ void rendezvous(const Arguments& arguments) {
  const FusedProblem& problem = arguments.problem;
  Election& election = *problem.scratch.election;
  const Handshake<Warp> handshake(problem.buffer);
  const bool first =
      ask_first_warp([&] { return threadIdx.x == 0 && !atomicExch(&election.claimed, 1); });
  if (!first) {
    // The first thread block gives up on the other ranks in time, so running out means a bug.
    const int64_t start = ptx::nanoseconds(), most = 2 * problem.buffer.timeout + 60'000'000'000;
    for (; threadIdx.x == 0 && !ptx::acquire(election.planned); ptx::pause()) {
      if (int64_t(ptx::nanoseconds()) - start > most) ptx::trap();
    }
    return;
  }

  // One more than the pieces, for the wait of a rank that has none; see `sum_answers`.
  volatile uint64_t& lock = problem.buffer.header(problem.buffer.rank).lock;
  if (threadIdx.x == 0) lock = problem.pieces() + 1;
  calibrate(arguments);
  unsigned verdict = ask_first_warp([&] { return handshake.begin(problem.claimed_rank); });
  if (!verdict) {
    make_offers(problem);
    verdict = ask_first_warp([&] { return handshake.meet(problem.final); });
  }
  const bool busy = list_offers(arguments, !verdict);
  __syncthreads();
  if (threadIdx.x == 0) ptx::release_add(election.planned, 1);
  if (threadIdx.x < kLanes && Verdict::owes_answer(verdict) && !busy) handshake.answer();
}

}  // namespace twinmoe::fused
