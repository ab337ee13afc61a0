// The grids of the kernels around the GEMMs.
#include <stdexcept>

#include "layer/plan_parts.h"
#include "tokens/tallies.h"

namespace twinmoe::layer {

using namespace gpu;

namespace {

CombineLaunch plan_combine(const TokenSum& sum, const Device& device, int vectors, bool early) {
  constexpr int kThreads = CombineLaunch::kThreads;
  const Grid grid{sum.tokens, ceil_div(sum.hidden, vectors * kThreads * kSumWidth)};
  return {pad_to_partition({grid, kThreads}, device), sum, vectors, early};
}

}  // namespace

ClearLaunch plan_clear(Counters counters) {
  constexpr int kThreads = ClearLaunch::kThreads;
  return {{{ceil_div(counters.count, 4 * kThreads)}, kThreads}, counters};
}

GroupLaunch plan_group(const GroupArguments& arguments, const Device& device) {
  constexpr int kMinSpan = 256;
  // One more thread block lists the blocks of rows.
  const int span = std::max(ceil_div(arguments.slots, std::max(device.sms - 1, 1)), kMinSpan);
  const LaunchConfig config{{ceil_div(arguments.slots, span) + 1},
                            GroupLaunch::kThreads,
                            sort_shared_bytes<BlockTally>(arguments.routing.experts)};
  return {config, arguments, span};
}

ListBatchesLaunch plan_list_batches(const Passes& passes, Batches batches) {
  if (passes.count > 1) batches.most = batches.rows();  // admits any load, and has it added up
  const int shared_bytes = sort_shared_bytes<BlockTally>(batches.experts);
  return {{{1}, ListBatchesLaunch::kThreads, shared_bytes}, passes, batches};
}

ReorderLaunch plan_reorder(const Reordering& job, const Device& device) {
  const int tokens = job.slots / job.routing.top_k, row_bytes = 2 * job.matrix.columns;
  if (row_bytes > device.shared_per_block)
    throw std::invalid_argument("act-order rows this wide do not fit this GPU's shared memory");
  // Slots that all fit at once are bound by latency, and take 16 bytes a thread.
  const Grid by_slot{job.slots, ceil_div(row_bytes, ReorderLaunch::kSlotThreads * 16), job.parts};
  if (by_slot.size() <= kMaxPartitions * device.sms)
    return {pad_to_partition({by_slot, ReorderLaunch::kSlotThreads, row_bytes}, device), job, true};
  const Grid grid{tokens, std::clamp(2 * device.sms / tokens / job.parts, 1, by_slot.y), job.parts};
  return {pad_to_partition({grid, ReorderLaunch::kTokenThreads, row_bytes}, device), job, false};
}

ToFloat16Launch plan_to_float16(const Float16Rows& rows, GroupSums sums, const Device& device) {
  constexpr int kThreads = ToFloat16Launch::kThreads;
  // Odd, so that a thread block does not keep meeting the empty ends of blocks of rows.
  const int blocks = rows.blocks.table ? std::min(rows.count, 16 * device.sms + 1) : rows.count;
  const LaunchConfig config{{blocks}, kThreads, kThreads / kLanes * sizeof(uint32_t)};
  return {config, rows, sums, /*short_rows=*/rows.width <= 2 * 8 * kThreads};
}

// The layer's GEMMs do not write the slots' rows, so this reads those before its wait.
CombineLaunch plan_layer_combine(const TokenSum& sum, const Device& device) {
  constexpr int64_t kMinDiscardedBytes = 8 << 20;  // fewer gain nothing
  constexpr int kLine = CombineLaunch::kLineBytes;
  CombineLaunch launch = plan_combine(sum, device, 1, /*early=*/true);
  const int64_t row_bytes = 2 * sum.hidden;
  launch.discards = sum.row_count * row_bytes > kMinDiscardedBytes && row_bytes % kLine == 0 &&
                    reinterpret_cast<uintptr_t>(sum.rows) % kLine == 0;
  return launch;
}

// A caller's tokens may have few rows each, so many of them take fewer and wider thread blocks.
Plan plan(const TokenSum& sum, const Device& device) {
  if (sum.tokens == 0) return {};
  constexpr int kThreads = CombineLaunch::kThreads;
  const int64_t vectors = int64_t{sum.tokens} * sum.hidden / kSumWidth;
  const int64_t threads = 4 * kThreads * device.sms;  // that fill the GPU
  const bool widest = vectors > 16 * threads && sum.hidden > 4 * kThreads * kSumWidth;
  return {plan_combine(sum, device, widest ? 8 : vectors > threads ? 2 : 1, /*early=*/false)};
}

Plan plan(const RowProblem& problem, const Device& device) {
  const Batches& batches = problem.shape.batches;
  if (batches.rows() == 0) return {};
  const RowShape& shape = problem.shape;
  const bool whole_rows = shape.group_shift == kWholeRow;
  // Few rows are bound by latency, and take a thread block even if a warp could hold them.
  const bool few = batches.rows() <= device.sms;
  const bool by_warp = shape.chunks <= (few ? 1 : RowsLaunch::kHeldChunks) * kLanes;
  const int lanes = whole_rows ? (by_warp ? 1 : RowsLaunch::kWarps) * kLanes
                               : round_up(shape.chunks, 1 << shape.group_shift);
  const int64_t turns = ceil_div(int64_t{batches.rows()} * lanes, kLanes) + batches.experts - 1;
  const int blocks = std::min<int64_t>(ceil_div(turns, RowsLaunch::kWarps),
                                       RowsLaunch::blocks_per_sm(whole_rows) * device.sms);
  Plan launches;
  for (int first = 0; first < batches.experts; first += RowsLaunch::kMaxBatches) {
    const int count = std::min(batches.experts - first, RowsLaunch::kMaxBatches);
    const LaunchConfig config{
        {blocks}, RowsLaunch::kWarps * kLanes, RowsLaunch::shared_bytes(count)};
    launches.push_back(RowsLaunch{config, problem, first, count, lanes});
  }
  return launches;
}

Plan plan(const ElementwiseProblem& problem, const Device& device) {
  if (problem.count == 0) return {};
  // Few elements are bound by the latency of their loads, and spread over more SMs as single warps.
  const int threads =
      problem.count <= kLanes * device.sms ? kLanes : ElementwiseLaunch::kMaxThreads;
  const int blocks = std::min<int64_t>(ceil_div(problem.count, threads), 256 * device.sms);
  return {ElementwiseLaunch{{{blocks}, threads}, problem}};
}

// Small thread blocks spend the least on finding their tile, as long as an SM holds enough of them.
Plan plan(const QuantizeProblem& problem, const Device& device) {
  const QuantizeProblem::Tile tile = problem.tile();
  const int with_copy =
      tile.table_bytes() + tile.rows() * QuantizeLaunch::row_stride(problem, tile);
  const bool staged = with_copy <= device.shared_per_block;
  const bool small = 5 * (with_copy + kReservedShared) <= device.shared_per_sm;
  const LaunchConfig config{{tile.in_all, problem.experts},
                            QuantizeLaunch::kMaxThreads >> small,
                            staged ? with_copy : tile.table_bytes()};
  return {QuantizeLaunch{config, problem, staged}};
}

// Few tokens take a small thread block each, or several that each move a slice of the columns: more
// of them where none has to sort. Many take the fewest that fill the GPU, since each thread block
// counts all the slots for itself.
std::vector<ScatterGrid> plan_scatter(const ScatterShape& shape, const Device& device) {
  constexpr int kMaxThreads = ScatterGrid::kMaxThreads;
  // A side task has a thread block of its own, which should not wait for an SM.
  const int sms = std::clamp(device.sms - shape.side_task, 1, ScatterShape::kMaxSpans / 2);
  const int tokens = std::max(shape.tokens, 1), bins = shape.bins.count;
  const bool few = tokens <= 2 * sms;
  const int span = few ? 1 : ceil_div(tokens, sms), blocks = ceil_div(tokens, span);
  const int slices =
      few ? std::clamp((bins ? 1 : 4) * sms / tokens, 1, shape.chunks / (2 * kLanes) + 1) : 1;
  const int lanes = round_up(ceil_div(shape.chunks, slices), 1 << shape.group_shift);
  const int wanted = std::max({lanes + kLanes, shape.top_k, bins ? kMaxThreads / 2 : 0});
  const int threads = few ? std::min(round_up(wanted, kLanes), kMaxThreads) : kMaxThreads;
  const ScatterGrid moving{
      {{blocks + shape.side_task, slices}, threads, ScatterGrid::shared_bytes(threads, bins)},
      {span, threads / shape.top_k, lanes, blocks}};
  if (!shape.span_counts) return {moving};
  ScatterGrid counting = moving;
  counting.config.grid = {blocks, 1}, counting.division.only_counts = true;
  return {counting, moving};
}

}  // namespace twinmoe::layer
