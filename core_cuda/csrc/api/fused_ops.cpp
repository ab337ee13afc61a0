// The fused mode of expert parallelism: a launch that stages, and one for all the rest.
#include "api/buffers.h"
#include "api/claims.h"
#include "api/ops.h"
#include "expert_parallel/sharing.h"

namespace twinmoe::ops {
namespace {

// There is room for every slot of every rank, and uniform routing would bring a rank's worth.
LayerProblem read_layer(const Call& call, const BufferShape& shape) {
  const int64_t rows = int64_t{shape.world} * shape.max_tokens * shape.top_k;
  LayerProblem layer = read_experts(call);
  layer.tokens = count_rows("all ranks' slots", rows, kMaxSortedRows);
  layer.dtype = call.array("x").dtype;
  layer.routing.top_k = 1;
  layer.batches = {{}, shape.experts_each, layer.tokens, /*ragged=*/true};
  layer.fill = 1.f / shape.world;
  layer.weighted = layer.x_quantized = layer.fused = true;
  layer.batch_invariant = call.number("batch_invariant") != 0;
  return layer;
}

// The host cannot read a rank that is traced on a GPU. That GPU holds just one, which checks it.
Member& read_member(const Call& call, const Runner& run) {
  const int* const traced = call.optional_array("traced_rank").as<int>();
  const int known = call.number("rank"), device = run.call.device;
  const int* const rank = !traced ? &known : device == TWINMOE_CPU ? traced : nullptr;
  return find_member(call.number("buffer"), device, rank);
}

std::unique_lock<std::mutex> take(Member& member) {
  std::unique_lock alone(member.in_use, std::try_to_lock);
  if (alone) return alone;
  throw std::runtime_error("buffer is in use by another call, and serves one at a time");
}

// One rank's way back from a failed call, as `Alarm` describes it.
class Recovery {
 public:
  Recovery(Member& member, void* stream) : member_(member), stream_{member.device, stream} {}

  // Throws for a failure that is news to the host. Gives whether this call restarts after one.
  bool begin(bool final) {
    if (!member_.raised && !member_.has_failed()) return false;
    if (final || (on_gpu() && gpu::is_capturing(stream_))) {
      member_.check();
      return false;
    }
    if (!member_.raised) {
      member_.leave(stream_.handle);  // or the others would wait for this call
      member_.check();
    }
    wait();
    member_.forget_failure();
    return true;
  }

  // A rank that restarts waits for the outcome, and so restarts again until all the others do.
  void end(bool restarts) {
    if (on_gpu() && !restarts) return;
    wait();
    member_.raised = false;
    member_.check();
  }

 private:
  bool on_gpu() const { return member_.device != TWINMOE_CPU; }

  void wait() const {
    if (on_gpu()) gpu::synchronize(stream_);
  }

  Member& member_;
  gpu::Stream stream_;
};

}  // namespace

void leave_fused(const Call& call, Runner& run) {
  call.ignore({"x", "y"});  // which only place the call on a device, and in a graph
  if (run.measuring || run.explanation)
    return call.ignore({"traced_rank", "buffer", "rank"});  // read below
  Member& member = read_member(call, run);
  const auto alone = take(member);
  member.raised = true;
  member.leave(run.call.stream);
}

void fused_moe(const Call& call, Runner& run) {
  const Array x = call.array("x");
  const BufferShape shape{call.number("world"), int(call.array("up_codes").shape[0]), x.width(),
                          call.array("ids").width(), call.number("max_tokens")};
  const OwnTokens own = read_own_tokens(call, read_routing(call, shape.world * shape.experts_each));
  ScatterShape staging{
      std::max(own.tokens, 1), shape.top_k, {own.routing.experts}, x.width() / kChunk};

  const Array scratch = call.optional_array("scratch");
  FusedProblem problem{};
  LayerProblem& layer = problem.layer = read_layer(call, shape);
  problem.scratch = {scratch.data, shape, staging.scratch_bytes()};
  const int64_t bytes = problem.scratch.bytes + layer::scratch_bytes(layer);
  const Array addend = call.optional_array("addend"), y = call.array("y");
  Claim claim = read_claim(call, /*mode=*/0, uint32_t(layer.up.format), layer.batch_invariant,
                           shape.max_tokens);
  call.ignore({"buffer"});  // read below
  if (run.measuring) return run(problem, bytes);

  layer.x = layer.y = problem.scratch.inputs;
  layer.scratch = scratch.as<char>() + problem.scratch.bytes;
  layer.scratch_bytes = bytes - problem.scratch.bytes;
  if (run.explanation) return run(problem);  // which needs no buffer
  problem.claimed_rank = claim.traced_rank;
  Member& member = read_member(call, run);
  const auto alone = take(member);
  // A traced program ends at its first error, and on a GPU each rank's does so at another call.
  problem.final = claim.traced_rank && member.device != TWINMOE_CPU;
  const Buffer& buffer = problem.buffer = member.buffer;
  problem.sms = member.sms;
  // A compiled program could be another process's, whose buffer had the same number.
  BufferShape room = shape;
  room.max_tokens = std::max(shape.max_tokens, buffer.shape.max_tokens);
  if (room != buffer.shape) throw std::invalid_argument("buffer was made for other shapes");
  problem.sum = {.slot_rows = problem.scratch.answer_rows,
                 .rows = buffer.answer(buffer.rank, 0),
                 .addend = addend.data,
                 .y = y.data,
                 .tokens = own.tokens,
                 .top_k = shape.top_k,
                 .hidden = shape.hidden,
                 .row_count = own.tokens * shape.top_k,
                 .weights = {},
                 .dtype = x.dtype,
                 .padding = own.padding};

  staging.side_task = true;
  staging.bins.sizes = problem.scratch.counts;
  staging.span_counts = problem.scratch.span_counts;
  Recovery recovery(member, run.call.stream);
  const bool restarts = recovery.begin(problem.final);
  claim.alarm = &buffer.header(buffer.rank).alarm;
  if (restarts) claim.terms_bits |= Digest::kRestarts;
  const Offered slots{own,    buffer.slots(buffer.rank), problem.scratch.answer_rows, claim,
                      buffer, problem.scratch.election};
  buffer.tokens(buffer.rank)
      .pack(half_rows(x), layer.quantizing, GlobalScale::of_up(layer.input_scales),
            [&](auto tokens, auto wired, int group_shift) {
              staging.group_shift = group_shift;
              run(ExchangeProblem{staging, ScatterJob{slots, tokens, wired}}, bytes);
            });
  run(problem);
  recovery.end(restarts);
}

}  // namespace twinmoe::ops
