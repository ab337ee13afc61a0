// How the ranks of the fused mode keep in step. In each step, a rank
//
//   1. stages its tokens and slots in its own region, and writes offers into the others'
//   2. releases `staged` in every region, and acquires every rank's in its own
//   3. reads the others' slots and tokens, and writes answers into their regions
//   4. releases `answered` in every region, and acquires every rank's in its own
//   5. sums its answers
//
// All that a rank wrote in 1 or 3 happens before its release, through barriers and its own GPU's
// releases and acquires, and a release at system scope carries that along. So 2 and 4 show it.
//
// The same two meetings let one region serve every step. A rank cannot begin the next step's 1
// until all have released this step's 4, and so have read its tokens and offers. None can begin the
// next 3 until it has released the next 2, and so has summed its answers. Neither flag can run two
// steps ahead, so each holds the step's number, and nothing is ever cleared.
//
// A rank that waits too long, or meets other terms, writes a fault into every region, where it
// stays. From then on it offers nothing and gives NaN. It does still stage, perhaps under a late
// reader, but that spoils only its own answers.
#pragma once

#include "expert_parallel/buffer.h"

namespace twinmoe {

// What a rank has to say of a peer. The larger is the worse, and 0 is that all is well.
struct Verdict {
  enum Kind { kWell, kPending, kAbsent, kSilent, kDisagrees, kOutOfStep, kMisplaced };

  static TWINMOE_SHARED unsigned of(Kind kind, int peer) { return kind * kMaxRanks + peer; }
  static TWINMOE_SHARED Kind kind(unsigned verdict) { return Kind(verdict / kMaxRanks); }
  static int peer(unsigned verdict) { return verdict % kMaxRanks; }
};

// `Machine` supplies release, acquire, nanoseconds and pause, and two loops over the peers:
// each(world, body), and worst(world, body), which gives the largest result.
template <class Machine>
class Handshake {
 public:
  TWINMOE_SHARED explicit Handshake(const Buffer& buffer)
      : buffer_(buffer),
        own_(buffer.header(buffer.rank)),
        step_(uint64_t{own_.step} << kStepShift) {}

  // Comes before the offers. `claimed_rank` is the one that the framework thinks this is, or null.
  TWINMOE_SHARED unsigned begin(const int* claimed_rank) const {
    const bool misplaced = claimed_rank && *claimed_rank != buffer_.rank;
    return await(Verdict::kMisplaced, [&](int) {
      return misplaced ? Verdict::of(Verdict::kMisplaced, buffer_.rank) : 0;
    });
  }

  // A rank that alone has left a call out would serve the others' tokens with the wrong layer.
  // So would one that starts its next batch after an overflow. That strikes in a batch's first
  // layer, so such a rank repeats its layer where the others do not.
  TWINMOE_SHARED unsigned meet(const Statement& call) const {
    const uint64_t ours = step_ | uint64_t{uint8_t(own_.refusals)} << 32 | call.terms |
                          (call.layer == own_.previous.layer ? kRepeats : 0);
    // Otherwise a rank's layers may well look alike, as experts of zeros do.
    const uint64_t ignored = own_.previous.overflows ? 0 : kRepeats;
    tell([&](RegionHeader& header) -> uint64_t& { return header.staged[buffer_.rank]; }, ours);
    own_.previous = call;
    return await(Verdict::kAbsent, [&](int peer) {
      const uint64_t unlike = (Machine::acquire(own_.staged[peer]) ^ ours) & ~ignored;
      const Verdict::Kind kind = unlike >> kStepShift ? Verdict::kPending
                                 : unlike >= kRepeats ? Verdict::kOutOfStep
                                                      : Verdict::kDisagrees;
      return unlike ? Verdict::of(kind, peer) : 0;
    });
  }

  TWINMOE_SHARED void answer() const {
    tell([&](RegionHeader& header) -> uint64_t& { return header.answered[buffer_.rank]; }, step_);
  }

  TWINMOE_SHARED unsigned await_answers() const {
    return await(Verdict::kSilent, [&](int peer) {
      return Machine::acquire(own_.answered[peer]) == step_ ? 0
                                                            : Verdict::of(Verdict::kPending, peer);
    });
  }

 private:
  // In a flag.
  static constexpr int kStepShift = 40;
  static constexpr uint64_t kRepeats = 1u << 31;

  template <class Word>
  TWINMOE_SHARED void tell(Word word, uint64_t value) const {
    Machine::each(buffer_.shape.world,
                  [&](int peer) { Machine::release(word(buffer_.header(peer)), value); });
  }

  // Gives a fault, or 0 once `judge` finds every peer well.
  template <class Judge>
  TWINMOE_SHARED unsigned await(Verdict::Kind if_late, Judge judge) const {
    const uint64_t start = Machine::nanoseconds();
    for (;; Machine::pause()) {
      const unsigned verdict = Machine::worst(buffer_.shape.world, [&](int peer) -> unsigned {
        if (const unsigned known = Machine::acquire(own_.fault)) return known;
        const bool late = int64_t(Machine::nanoseconds() - start) > int64_t(buffer_.timeout);
        const unsigned found = judge(peer);
        return found && late && Verdict::kind(found) == Verdict::kPending
                   ? Verdict::of(if_late, peer)
                   : found;
      });
      if (verdict == 0) return 0;
      if (Verdict::kind(verdict) == Verdict::kPending) continue;
      Machine::release(*buffer_.status, verdict);
      Machine::each(buffer_.shape.world, [&](int peer) {
        uint64_t& fault = buffer_.header(peer).fault;
        if (!Machine::acquire(fault)) Machine::release(fault, verdict);
      });
      return verdict;
    }
  }

  const Buffer& buffer_;
  RegionHeader& own_;
  uint64_t step_;
};

}  // namespace twinmoe
