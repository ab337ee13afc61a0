// The ops that move tokens to their experts and back, on one device or between ranks.
#include "api/claims.h"
#include "api/monitors.h"
#include "api/ops.h"

namespace twinmoe::ops {
namespace {

Bins read_bins(const Call& call, int capacity) {
  const Array counts = call.array("counts");
  return {int(counts.shape[0]), capacity, counts.as<int>()};
}

WiredTokens read_wired(const Call& call) {
  return {rows_of(call.array("message")), call.array("x").width()};
}

GlobalScale read_token_scale(const Call& call) {
  return GlobalScale::of_up(call.optional_array("input_scales").as<float>());
}

// Null while the call is planned. Also on the CPU without a `monitor`, where a call simply raises.
Monitor* find_monitor(const Call& call, const Runner& run) {
  const int64_t id = call.has("monitor") ? call.number<int64_t>("monitor") : Monitor::kUnwatched;
  const int device = run.call.device;
  if (run.measuring || run.explanation) return nullptr;
  if (device == TWINMOE_CPU && id == Monitor::kUnwatched) return nullptr;
  return &Monitor::find(id, device);
}

template <class Problem = ExchangeProblem>
void scatter(const Call& call, Runner& run, Problem problem) {
  problem.shape.side_task = std::is_same_v<Problem, ExchangeProblem>;
  const int64_t bytes = problem.shape.scratch_bytes();
  if (bytes) problem.shape.span_counts = call.array("scratch").as<int>();
  run(problem, bytes);
}

}  // namespace

void group_tokens(const Call& call, Runner& run) {
  const Array rows = call.array("rows"), grouped = call.array("grouped");
  const Bins bins = read_bins(call, 0);
  call.ignore({"experts"});  // the length of counts
  const ByExpert slots{read_ids(call, bins.count), rows.as<int>()};
  const int chunks = grouped.width() / kChunk;
  const CopiedRows sink{rows_of(grouped), chunks};
  const CopiedRows source{{call.optional_array("x").data, sink.rows.stride}, chunks};
  scatter<GroupTokensProblem>(
      call, run,
      {{int(rows.shape[0]), rows.width(), bins, chunks}, ScatterJob{slots, source, sink}});
}

void sum_rows(const Call& call, Runner& run) {
  const Array values = call.array("values"), rows = call.array("rows");
  count_rows("rows, flattened,", rows.count(2));
  run(TokenSum{.slot_rows = rows.as<int>(),
               .rows = values.data,
               .addend = call.optional_array("addend").data,
               .y = call.array("y").data,
               .tokens = int(rows.shape[0]),
               .top_k = rows.width(),
               .hidden = values.width(),
               .row_count = count_rows("values", values.shape[0]),
               .weights = call.optional_array("weights"),
               .dtype = values.dtype,
               .padding = call.optional_array("padding").as<uint8_t>(),
               .skips_empty = call.number("skip_empty") != 0,
               .failed = call.optional_array("failed").as<unsigned>()});
}

void pack_tokens(const Call& call, Runner& run) {
  const Array x = call.array("x"), message = call.array("message");
  const Array counts = call.array("counts");
  const int world = call.number("world"), experts_each = call.array("identity").shape[0];
  const bool ragged = call.number("ragged"), per_slot = call.number("per_slot");
  const Routing routing = read_routing(call, world * experts_each);
  Outgoing slots{};
  static_cast<OwnTokens&>(slots) = read_own_tokens(call, routing);
  call.ignore({"capacity"});  // the rows of message
  slots.capacity = ragged ? x.shape[0] : message.shape[0];
  slots.experts_each = experts_each;
  slots.ragged = ragged, slots.per_slot = per_slot;
  slots.merge_repeats = call.number("merge_repeats") != 0;
  slots.message = {message.as<char>(), message.width(), ragged && per_slot ? 1 : routing.top_k};
  slots.answer_rows = call.array("answer_rows").as<int>();
  // A ragged message has no fixed size, so ranks need not share one.
  slots.claim = read_claim(call, call.text_hash("mode"), call.text_hash("format"), per_slot,
                           ragged ? 0 : slots.capacity);
  // The unwatched monitor has no flag to read.
  const Monitor* const monitor = call.has("monitor") ? find_monitor(call, run) : nullptr;
  if (monitor) slots.claim.alarm = monitor->alarm().raised;
  if (monitor && ragged) slots.ties = &host_ties(run.call.device);
  const Statements in_message{slots.message, slots.capacity, call.number("spread")};
  slots.statement = ragged ? Statements::after_counts(counts.data, world) : in_message;
  if (ragged && counts.width() != world + Statement::kWords)
    throw std::logic_error("STATEMENT_WORDS is not the size of a statement");
  const Bins bins{ragged ? world : 0, 0, counts.as<int>()};
  count_rows("the message's slots", int64_t{slots.capacity} * routing.top_k);
  read_wired(call).pack(half_rows(x), read_quantizing(call), read_token_scale(call),
                        [&](auto tokens, auto inputs, int group_shift) {
                          const ScatterShape shape{slots.capacity, routing.top_k, bins,
                                                   x.width() / kChunk, group_shift};
                          scatter(call, run, {shape, ScatterJob{slots, tokens, inputs}});
                        });
}

void unpack_tokens(const Call& call, Runner& run) {
  using enum Incoming::Rows;
  const Array message = call.array("message"), places = call.array("places"), x = call.array("x");
  const bool batched = x.rank == 3;
  call.ignore({"rows_per_token", "hidden_size", "dtype"});  // which the results' specs show
  if (batched) call.ignore({"per_slot"});  // a batch has a row for each slot anyway
  count_rows("the messages' slots", places.count(2), batched ? kMaxSortedRows : INT32_MAX);
  if (batched) count_rows("the batches", x.count(2), kMaxSortedRows);
  const int tokens = message.shape[0], world = call.number("world");
  const Message messages{message.as<char>(), message.width(), call.number("slots")};
  // A ragged exchange's statements came with its sizes. Without those, the host has judged them.
  const Array sizes = call.optional_array("sizes"), identity = call.array("identity");
  const int spread = call.number("spread");
  const Statements statements = sizes.shape
                                    ? Statements::after_counts(sizes.data, world)
                                    : Statements{messages, spread ? tokens / world : 0, spread};
  Monitor* const monitor = find_monitor(call, run);
  Report report{};
  const Incoming slots{.message = messages,
                       .traced_rank = call.optional_array("traced_rank").as<int>(),
                       .rank = call.number("rank"),
                       .experts_each = int(identity.shape[0]),
                       .layout = batched                   ? kBatched
                                 : call.number("per_slot") ? kPerSlot
                                                           : kPerToken,
                       .places = places.as<int>(),
                       .weights = call.array("weights").as<float>(),
                       .statements = statements,
                       .world = world,
                       .restarts = !monitor || call.has("monitor"),
                       .alarm = monitor ? monitor->alarm() : Alarm{nullptr, &report},
                       .failed = call.array("failed").as<unsigned>()};
  const ScatterShape shape{tokens, slots.message.slots, read_bins(call, batched ? x.shape[1] : 0),
                           x.width() / kChunk};
  read_wired(call).unpack(half_rows(x), read_quantizing(call), read_token_scale(call),
                          [&](auto inputs, auto own, int) {
                            scatter(call, run, {shape, ScatterJob{slots, inputs, own}});
                          });
  if (report.misfit) throw std::runtime_error(describe(report));
  if (monitor && !call.has("monitor") && statements.rows_each)
    monitor->check_if_new(identity.data, {int(run.call.device), run.call.stream});
}

}  // namespace twinmoe::ops
