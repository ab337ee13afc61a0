// How many thread blocks a GEMM has, and how they share an SM.
//
// A prefill GEMM has one thread block on each SM. A decode GEMM is bound by memory, and one
// pipeline draws only part of an SM's share of the bandwidth. So it goes by the tiles for each SM:
//
//   K       tiles for each SM    thread blocks on an SM    split-K
//   long    up to 1/2            1                         2 slices, in clusters of 2 or 4
//   long    up to 1              1                         2 or 4 slices
//   long    2, or over 4         2                         2 slices
//   else                         3 or 4, by a cost model   none
//
// For a lone token, down's workers without split-K are clusters that also combine.
//
// That is for GPUs like Hopper. Others have room for fewer pipelines, and take `choose_plainly`.
#include "layer/plan_parts.h"

namespace twinmoe::layer {
namespace {

static_assert(gemm::forward::most_pipelines(true) == kMaxPartitions);

// From so many k-tiles on, K is long. That is more than any tile's splits, so each has work.
constexpr int kMinSplitKTiles = 16;

int64_t most_tiles(const Workspace& workspace, const PackedMatrix& matrix) {
  return int64_t{workspace.max_blocks} * ceil_div(matrix.rows, workspace.tiling.tile.outputs());
}

class DecodeOccupancy {
 public:
  DecodeOccupancy(const gpu::Device& device, const GemmRequest& gemm, int k_tile_atoms)
      : device_(device), gemm_(gemm), layer_(gemm.problem), k_tile_atoms_(k_tile_atoms) {}

  Occupancy choose() const {
    if (!device_.like_hopper()) return choose_plainly();
    const PackedMatrix& matrix = gemm_.projection.matrix;
    const int64_t per_sm = tiles_per_sm(matrix);
    if (!splits_k(matrix)) {
      const int partitions = choose_partitions();
      if (const int cluster = combining_cluster(partitions); cluster > 1)
        return {matrix.panels(), partition_bytes(device_, partitions), /*slices=*/1, cluster,
                /*combines=*/true};
      // Where there is an SM for each tile, sharing one would only slow both.
      if (starts_op() && per_sm < kMaxPartitions)
        return {workers(partitions), limit_to(per_sm == 1 ? 1 : 3)};
      return {workers(partitions), partition_bytes(device_, partitions)};
    }
    // Over several waves, fewer and faster workers also leave less of the last wave idle.
    if (per_sm > 1) return {workers(2), partition_bytes(device_, 2), /*slices=*/2};

    // Every worker then has a single tile, as a cluster must.
    const int64_t tiles = concurrent_tiles(matrix);
    const int cluster = 8 * tiles <= device_.sms ? 4 : 2 * tiles <= device_.sms ? 2 : 1;
    // Up's GEMM should take other SMs than the gate's, beside which it runs.
    const bool spreads = starts_op() || (cluster > 1 && gemm_.pdl.wait == Pdl::kForOutputs);
    if (spreads) return {workers(1), limit_to(1), /*slices=*/2, cluster};
    if (cluster > 1) return {workers(1), partition_bytes(device_, 2), /*slices=*/2, cluster};
    return {workers(1), partition_bytes(device_, 1), /*slices=*/kMaxPartitions};
  }

 private:
  Occupancy choose_plainly() const {
    constexpr int kLeastBytes = 48 << 10;  // for three stages of most formats
    const int pipelines =
        std::min(device_.shared_per_sm / kLeastBytes, gemm::forward::most_pipelines(false));
    const PackedMatrix& matrix = gemm_.projection.matrix;
    if (tiles_per_sm(matrix) == 1 && splits_k(matrix))
      return {workers(1), partition_bytes(device_, 1), /*slices=*/pipelines};
    return {workers(pipelines), partition_bytes(device_, pipelines)};
  }

  // The thread blocks that share a panel in gemm/forward/cluster_combine.cuh, or 0. Clusters leave
  // some SMs unused, and must not take more rounds than free tiles would.
  int combining_cluster(int partitions) const {
    constexpr int kMaxCluster = 8;
    if (!gemm_.sum || !gemm_.unsorted.lone) return 0;
    const int slots = gemm_.unsorted.count, panels = gemm_.projection.matrix.panels();
    const int room = partitions * device_.sms, rounds = ceil_div(slots * panels, room);
    const int cluster = ceil_div(slots, rounds);
    return cluster <= kMaxCluster && 16 * cluster * panels <= 15 * room ? cluster : 0;
  }

  int k_tiles(const PackedMatrix& matrix) const { return ceil_div(matrix.atoms(), k_tile_atoms_); }

  int64_t concurrent_tiles(const PackedMatrix& matrix) const {
    const Workspace& workspace = gemm_.workspace;
    return most_tiles(workspace, matrix) * (workspace.tiling.gate_beside_up ? matrix.stack : 1);
  }

  int64_t tiles_per_sm(const PackedMatrix& matrix) const {
    return ceil_div(concurrent_tiles(matrix), device_.sms);
  }

  // With 3 or 4 tiles for each SM, one wave of whole tiles already has enough pipelines.
  bool splits_k(const PackedMatrix& matrix) const {
    const int64_t per_sm = tiles_per_sm(matrix);
    return k_tiles(matrix) >= kMinSplitKTiles && !layer_.batch_invariant &&
           (per_sm <= 2 || per_sm > kMaxPartitions);
  }

  int workers(int per_sm) const {
    return std::min<int64_t>(device_.sms * per_sm,
                             most_tiles(gemm_.workspace, gemm_.projection.matrix));
  }

  // An op's first kernel starts while another op's kernels end, and its thread blocks crowd onto
  // the first SMs to come free, unless their shared memory keeps them apart.
  bool starts_op() const { return gemm_.unsorted.rows && !gemm_.pdl.reads_weights_early(); }

  // The least shared memory with which no SM takes more thread blocks. The next kernel has the
  // rest.
  int limit_to(int per_sm) const { return device_.shared_per_sm / (per_sm + 1); }

  // Under PDL thread blocks go wherever there is room, so in each wave some SM gets as many as it
  // has partitions. The cost is the k-tiles of that SM. Both GEMMs take the same partitions, or the
  // first would break up the room that the second needs. No GEMM follows down, so that one may also
  // take three that it fills exactly.
  int choose_partitions() const {
    constexpr int kFewWaves = 8;  // tiles for each SM; beyond them a full SM is the faster
    const int64_t own = tiles_per_sm(gemm_.projection.matrix);
    const bool is_down = gemm_.projection.input == gemm_.workspace.activated;
    if (is_down && own % 3 == 0 && own <= kFewWaves) return 3;

    const bool up_spreads = gemm_.unsorted.count && !layer_.in_block;
    int64_t most = 0, in_three = 0, in_four = 0;
    for (const PackedMatrix* matrix : {&layer_.up, &layer_.down}) {
      if (matrix->rows == 0 || splits_k(*matrix)) continue;
      const int64_t per_sm = tiles_per_sm(*matrix);
      const bool spreads = matrix == &layer_.up && up_spreads && per_sm < kMaxPartitions;
      most = std::max(most, per_sm);
      in_three += k_tiles(*matrix) * round_up(per_sm, 3);
      in_four += k_tiles(*matrix) * (spreads ? 3 : round_up(per_sm, 4));
    }
    // With up to two tiles for each SM, four partitions hold both GEMMs at once.
    return most > 2 && most <= kFewWaves && in_three < in_four ? 3 : kMaxPartitions;
  }

  const gpu::Device& device_;
  const GemmRequest& gemm_;
  const LayerProblem& layer_;
  int k_tile_atoms_;
};

}  // namespace

Occupancy plan_occupancy(const GemmRequest& gemm, const gemm::forward::Geometry& geometry,
                         const gpu::Device& device) {
  const Workspace& workspace = gemm.workspace;
  if (workspace.tiling.tile.decode()) return DecodeOccupancy(device, gemm, geometry.atoms).choose();
  if (workspace.tiling.fp8_cores()) {
    constexpr int kCluster = gemm::kFp8Cluster;
    const int64_t most = most_tiles(workspace, gemm.projection.matrix);
    return {int(std::min<int64_t>(ceil_div(device.sms - 1, kCluster), most)),
            device.shared_per_block, 1, kCluster};
  }
  const int64_t most = workspace.tiling.stream_k ? workspace.max_workers
                                                 : most_tiles(workspace, gemm.projection.matrix);
  return {int(std::min<int64_t>(device.sms, most)), device.shared_per_block};
}

int partition_bytes(const gpu::Device& device, int partitions) {
  constexpr int kSpare = 12 << 10;  // for a small kernel that is still ending
  return (device.shared_per_sm - kSpare) / partitions - gpu::kReservedShared;
}

gpu::LaunchConfig pad_to_partition(gpu::LaunchConfig config, const gpu::Device& device,
                                   int partitions) {
  if (device.like_hopper() && config.grid.size() <= partitions * device.sms)
    config.shared_bytes = std::max(config.shared_bytes, partition_bytes(device, partitions));
  return config;
}

}  // namespace twinmoe::layer
