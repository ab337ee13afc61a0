// The fused mode on the CPU: the same handshake and buffer, with the stages one after another.
#include <chrono>
#include <thread>

#include "cpu/interrupts.h"
#include "cpu/rows.h"
#include "expert_parallel/exchange.h"
#include "expert_parallel/fused/problem.h"
#include "expert_parallel/handshake.h"
#include "expert_parallel/machines.h"

namespace twinmoe::cpu {
namespace {

struct Host : HostThread {
  static void pause() { std::this_thread::sleep_for(std::chrono::microseconds(50)); }

  static uint64_t nanoseconds() {
    return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  }

  // Asks only now and then, since the check may have to take a lock.
  static bool interrupted() {
    thread_local uint8_t pauses = 0;
    const auto check = interrupt_check.load();
    return ++pauses == 0 && check && check();
  }
};

void serve(const FusedProblem& problem) {
  const Buffer& buffer = problem.buffer;
  const int hidden = buffer.shape.hidden;
  std::vector<int> counts(buffer.shape.experts_each);
  std::vector<float> weights;
  std::vector<uint16_t*> answers;
  std::vector<Chunk> values(hidden / kChunk);
  LayerProblem layer = problem.layer;
  const HalfRows inputs{{layer.x, 2 * hidden}, layer.dtype};
  for (int expert = 0; expert < std::ssize(counts); ++expert) {
    for (int sender = 0; sender < buffer.shape.world; ++sender) {
      const Offer offer = problem.offer_of(sender, expert);
      counts[expert] += offer.count;
      for (int index = offer.first; index < offer.first + offer.count; ++index) {
        const OfferedSlot slot = buffer.slots(sender)[index];
        const int row = answers.size();
        buffer.tokens(sender).unpack(inputs, layer.quantizing, {}, [&](auto wired, auto own, int) {
          const Scattered<decltype(own)> sink{own, &row, 1};
          take_row(RowJob{wired, sink}, {0, slot.token, 0}, 0, values);
        });
        weights.push_back(slot.weight);
        answers.push_back(buffer.answer(sender, index));
      }
    }
  }
  if (answers.empty()) return;

  layer.batches.counts = {counts.data(), Dtype::kInt32};
  weights.resize(layer.tokens);
  layer.routing.weights = {weights.data(), Dtype::kFloat32};
  run(layer);
  for (int row = 0; row < std::ssize(answers); ++row)
    memcpy(answers[row], &inputs.rows.at<char>(row, 0), 2 * hidden);
}

}  // namespace

void leave(const Buffer& buffer) { Handshake<Host>::leave(buffer); }

// A failure leaves y as it is, since the call then raises.
void run(const FusedProblem& problem) {
  Lock<Host>::release(problem.buffer);  // as `Member::in_use` keeps the CPU's calls apart
  const Handshake<Host> handshake(problem.buffer);
  if (handshake.begin(problem.claimed_rank)) return;
  problem.own_batches().for_each([&](RowBlock batch) { problem.offer(batch); });
  const unsigned verdict = handshake.meet(problem.final);
  if (!Verdict::owes_answer(verdict)) return;
  if (!verdict) serve(problem);
  handshake.answer();
  if (!handshake.await_answers()) run(problem.sum);
}

}  // namespace twinmoe::cpu
