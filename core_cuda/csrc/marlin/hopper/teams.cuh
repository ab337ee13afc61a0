// Adds up the sums of the teams that share a narrow tile, always in the same order.
#pragma once

#include "marlin/hopper/operands.cuh"

namespace twinmoe::marlin::hopper {

template <class Ctx>
class TeamSums {
 public:
  __device__ TeamSums(const Ctx& context, typename Ctx::Sums& sums)
      : context_(context), sums_(sums) {}

  // Returns whether this team now holds complete sums: the first, or the first of each half.
  __device__ __forceinline__ bool merge(typename Ctx::Units& units) {
    if (context_.teams() == 1) return true;
#pragma unroll
    for (auto& octet : sums_) scale(octet[0], units);
    units = Ctx::ones();

    // A team's own part follows those that it receives. The first needs one only with halves.
    char* const received = context_.shared + context_.layout().part;
    char* const part = received + context_.halves() * (gridDim.y - 1) * Ctx::kPartBytes;
    const int team_bytes = context_.layout().team_bytes, threads = context_.teams() * kThreads;
    const bool collects = context_.team == context_.half();
    if (context_.team > 0 || context_.halves()) store(part);
    ptx::meet<1>(threads);
    if (collects && context_.halves()) {
      pair_halves(part - context_.team * team_bytes);
    } else if (collects) {
      for (int team = 1; team < context_.teams(); ++team) add(part + team * team_bytes);
    }
    ptx::meet<1>(threads);
    if (collects && gridDim.y > 1) merge_cluster(received);
    return context_.share == 0;
  }

 private:
  using Fragment = Vector<float, 4>;
  static constexpr int kThreads = Ctx::kWarps * kLanes;

  // Of a lane's two rows, each half takes one, with the gate's sums and up's as a paired matrix
  // would have left them.
  __device__ __forceinline__ void pair_halves(char* parts) {
    using Row = Vector<float, 2>;
#pragma unroll
    for (auto& octet : sums_) octet[0] = {};
#pragma unroll 1
    for (int team = 0; team < context_.teams(); team += 2) {
#pragma unroll
      for (int i = 0; i < 2 * Ctx::kOctets; ++i) {
        const Fragment& both = own(parts + (team + i % 2) * context_.layout().team_bytes, i / 2);
        const Row row = reinterpret_cast<const Row*>(&both)[context_.half()];
        float* const sums = sums_[i / 2][0].values + i % 2 * 2;
        sums[0] += row[0], sums[1] += row[1];
      }
    }
  }

  // A cluster has only one tile, so the parts and their barrier serve once.
  __device__ __forceinline__ void merge_cluster(char* parts) {
    const auto part_of = [&](int block) { return parts + (block - 1) * Ctx::kPartBytes; };
    if (blockIdx.y == 0) {
      ptx::receive(context_.sent(), (gridDim.y - 1) * sizeof sums_);
      for (int block = 1; block < int(gridDim.y); ++block) add(part_of(block));
      return;
    }
#pragma unroll
    for (int octet = 0; octet < Ctx::kOctets; ++octet) {
      ptx::send_to_first_block(&own(part_of(blockIdx.y), octet), sums_[octet][0].values,
                               context_.sent());
    }
  }

  __device__ Fragment& own(char* part, int octet) const {
    return reinterpret_cast<Fragment*>(
        part)[octet * kThreads + context_.warp * kLanes + context_.lane];
  }

  __device__ __forceinline__ void store(char* part) const {
#pragma unroll
    for (int octet = 0; octet < Ctx::kOctets; ++octet)
      own(part, octet) = bit_cast<Fragment>(sums_[octet][0]);
  }

  __device__ __forceinline__ void add(char* part) {
#pragma unroll
    for (int octet = 0; octet < Ctx::kOctets; ++octet) {
      const Fragment values = own(part, octet);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums_[octet][0].values[i] += values[i];
    }
  }

  const Ctx& context_;
  typename Ctx::Sums& sums_;
};

}  // namespace twinmoe::marlin::hopper
