// Where the producer learns of blocks of rows: from the grouping kernel's list, or in a small
// decode batch by sorting the slots itself, which takes less time than a launch.
//
// Each class supplies:
//   read_routing()                 called once the routing is written
//   count()                        of blocks
//   open(index, record)            a block; `record` also notes its slots' rows for the combine
//   input_row, copy_row_weight     for a token of the open block
//   prefetch(index)                a hint of the next block
#pragma once

#include "common/scan.cuh"
#include "gemm/forward/context.cuh"

namespace twinmoe::gemm::forward {

class ListedBlocks {
 public:
  __device__ explicit ListedBlocks(const Projection& projection) : projection_(projection) {}

  __device__ void read_routing() const {}
  __device__ int count() const { return projection_.blocks.count(); }

  __device__ RowBlock open(int index, bool) const {
    const RowBlock block = projection_.blocks[index];
    return {uniform(block.expert), uniform(block.first), uniform(block.count)};
  }

  // Brings the block that `index()` names into L1.
  template <class Index>
  __device__ void prefetch(Index index) const {
    if (projection_.blocks.table) ptx::prefetch(projection_.blocks.table + index());
  }

  __device__ int input_row(RowBlock block, int token) const {
    const int row = block.first + token;
    return projection_.input_rows ? projection_.input_rows[row] : row;
  }

  __device__ void copy_row_weight(RowBlock block, int token, float* target) const {
    ptx::cp_async_value(target, projection_.row_weights + block.first + token);
  }

 private:
  const Projection& projection_;
};

// Sorts up to 256 slots in one warp, with a tally for each expert in shared memory. An expert's
// last slot is its leader, and experts come in the order of their leaders' lanes. So every worker
// of both GEMMs finds the same order.
class TableSort {
  using Tally = UnsortedSlots::Tally;
  using Tables = UnsortedSlots::Tables;

 public:
  __device__ TableSort(const Arguments& arguments, char* tables)
      : arguments_(arguments),
        slots_(arguments.unsorted),
        tables_(*reinterpret_cast<Tables*>(tables)) {
    for (int expert = lane(); expert < slots_.routing.experts; expert += kLanes)
      tally_of(expert) = {};
    __syncwarp();
  }

  __device__ __forceinline__ void read_routing() {
    const Routing& routing = slots_.routing;
    routing.read_experts(experts_, lane(), kLanes, slots_.count);
    if (arguments_.projection.row_weights)
      routing.read_weights(weights_, lane(), kLanes, slots_.count);
    for_each_slot([&](int i, int slot) {
      if (experts_[i] >= 0) {
        atomicAdd(&tally_of(experts_[i]).count, 1);
        atomicMax(&tally_of(experts_[i]).leader, slot);
      } else if (slot < slots_.count && slots_.rows && blockIdx.x == 0) {
        slots_.rows[slot] = -1;
      }
    });
    __syncwarp();
    int own = 0;
    for_each_slot([&](int i, int slot) {
      const Tally tally = tally_of(max(experts_[i], 0));
      const unsigned rows = experts_[i] >= 0 && tally.leader == slot ? tally.count : 0;
      own += extents_[i] = rows + (ceil_div(rows, kMmaN) << kBlockShift);
    });
    before_ = scan_warp(own) - own;
    count_ = __reduce_add_sync(kWholeWarp, own) >> kBlockShift;
  }

  __device__ int count() const { return count_; }

  __device__ __forceinline__ RowBlock open(int index, bool record) {
    int expert = 0, start = 0, extent = 0, before = before_;  // stay 0 in all lanes but one
    for_each_slot([&](int i, int) {
      if (unsigned(index - (before >> kBlockShift)) < unsigned(extents_[i] >> kBlockShift)) {
        expert = experts_[i], start = before, extent = extents_[i];
      }
      before += extents_[i];
    });
    start = __reduce_add_sync(kWholeWarp, start);
    const int skipped = (index - (start >> kBlockShift)) * kMmaN;
    const RowBlock block{__reduce_add_sync(kWholeWarp, expert), (start & kRowMask) + skipped,
                         min((__reduce_add_sync(kWholeWarp, extent) & kRowMask) - skipped, kMmaN)};

    int seen = -skipped;
    for_each_slot([&](int i, int slot) {
      const unsigned peers = __ballot_sync(kWholeWarp, experts_[i] == block.expert);
      const unsigned token = seen + count_below(peers, lane());
      seen += __popc(peers);
      if (experts_[i] != block.expert || token >= kMmaN) return;
      tables_.tokens[token] = slot * slots_.input_step >> 16;
      tables_.weights[token] = weights_[i];
      if (record && slots_.rows) slots_.rows[slot] = block.first + token;
    });
    __syncwarp();
    return block;
  }

  template <class Index>
  __device__ void prefetch(Index) const {}

  __device__ int input_row(RowBlock block, int token) const {
    return slots_.input_step ? tables_.tokens[token] : block.first + token;
  }

  __device__ void copy_row_weight(RowBlock, int token, float* target) const {
    *target = tables_.weights[token];
  }

 private:
  static constexpr int kPerLane = UnsortedSlots::kMaxSlots / kLanes;
  // An extent counts rows in its low bits and blocks in its high ones, so one scan serves both.
  static constexpr int kBlockShift = 16, kRowMask = (1 << kBlockShift) - 1;

  static __device__ int lane() { return threadIdx.x % kLanes; }

  __device__ Tally& tally_of(int expert) { return reinterpret_cast<Tally*>(&tables_ + 1)[expert]; }

  template <class Body>
  __device__ __forceinline__ void for_each_slot(Body body) const {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      if (i > 0 && i * kLanes >= slots_.count) break;
      body(i, i * kLanes + lane());
    }
  }

  const Arguments& arguments_;
  const UnsortedSlots& slots_;
  Tables& tables_;
  int experts_[kPerLane];
  float weights_[kPerLane] = {};
  int extents_[kPerLane] = {};  // of the experts that this lane's slots lead
  int before_, count_;
};

// Sorts up to 32 slots, one in each lane, with warp votes alone. Blocks come in the order of their
// first slots. With `Lone` they are one token's, and each is a block, which saves a microsecond.
template <bool Lone>
class LaneSort {
 public:
  __device__ explicit LaneSort(const Arguments& arguments)
      : arguments_(arguments), slots_(arguments.unsorted) {}

  __device__ __forceinline__ void read_routing() {
    slots_.routing.read_experts(expert_, lane(), kLanes, slots_.count);
    if (arguments_.projection.row_weights)
      slots_.routing.read_weights(weight_, lane(), kLanes, slots_.count);
    const bool present = expert_[0] >= 0;
    const int leader = Lone ? lane() : find_leader();
    const unsigned leaders = __ballot_sync(kWholeWarp, present && lane() == leader);
    count_ = __popc(leaders);
    block_ = present ? count_below(leaders, leader) : kLanes;
    if ((Lone || !present) && lane() < slots_.count && slots_.rows && blockIdx.x == 0)
      slots_.rows[lane()] = present ? block_ : -1;
  }

  __device__ int count() const { return count_; }

  __device__ __forceinline__ RowBlock open(int index, bool record) {
    open_ = __ballot_sync(kWholeWarp, block_ == index);
    const RowBlock block{__shfl_sync(kWholeWarp, expert_[0], slot_of(0)),
                         Lone ? index : __popc(__ballot_sync(kWholeWarp, block_ < index)),
                         Lone ? 1 : __popc(open_)};
    if (arguments_.projection.row_weights)
      open_weight_ = __shfl_sync(kWholeWarp, weight_[0], slot_of(min(lane(), block.count - 1)));
    if (!Lone && record && slots_.rows && block_ == index)
      slots_.rows[lane()] = block.first + count_below(open_, lane());
    return block;
  }

  template <class Index>
  __device__ void prefetch(Index) const {}

  __device__ int input_row(RowBlock block, int token) const {
    return slots_.input_step ? slot_of(token) * slots_.input_step >> 16 : block.first + token;
  }

  // Lane n calls this for token n.
  __device__ void copy_row_weight(RowBlock, int, float* target) const { *target = open_weight_; }

 private:
  static __device__ int lane() { return threadIdx.x % kLanes; }

  // The first slot of this lane's block.
  __device__ int find_leader() const {
    unsigned mates = __match_any_sync(kWholeWarp, expert_[0]);
    const int overflows = expert_[0] >= 0 ? count_below(mates, lane()) / kMmaN : 0;
    if (__ballot_sync(kWholeWarp, overflows)) mates &= __match_any_sync(kWholeWarp, overflows);
    return __ffs(mates) - 1;
  }

  __device__ int slot_of(int token) const {
    unsigned slots = open_;
#pragma unroll 1
    for (; !Lone && token > 0; --token) slots &= slots - 1;
    return __ffs(slots) - 1;
  }

  const Arguments& arguments_;
  const UnsortedSlots& slots_;
  int expert_[1], block_, count_;
  float weight_[1] = {}, open_weight_ = 0;
  unsigned open_;  // the slots of the open block
};

}  // namespace twinmoe::gemm::forward
