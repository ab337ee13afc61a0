// The protocol by which the ranks of the fused mode synchronize. A call is one step, with two
// barriers across all ranks. Each rank does all of this, for every other rank and for itself:
//
//        as the tokens' owner                            as the experts' host
//
//   1. stage tokens, slots and a statement
//      in its own region
//      write offers (which slots are for  --------->     the host's region
//      which expert)
//   2. release `staged`                   --------->     acquire every rank's `staged`
//   ==================================== barrier ==========================================
//   3.                                                   judge the statements
//      the owner's region                 --------->     read the offered slots and tokens
//                                                        run the experts
//      the owner's region                 <---------     write the answers
//   4. acquire every rank's `answered`    <---------     release `answered`
//   ==================================== barrier ==========================================
//   5. sum each token's answers
//
// Ordering. All that a rank writes in 1 or 3 happens before its release in 2 or 4, through kernel
// boundaries, block barriers and its own GPU's release/acquire pairs. The release is at system
// scope and cumulative, so a rank that acquires the flag sees all of it.
//
// Reuse. The barriers let one region serve every step. A rank cannot begin the next step's 1 until
// all have released this step's 4, and so have read its tokens and offers. None can begin the next
// 3 until this rank has released the next 2, and so has summed its answers. Neither flag can run
// two steps ahead, so each holds the low bits of the step's number, and nothing is ever cleared.
// This needs a rank's own calls to follow each other, which lock.h checks.
//
// Failure. If the statements do not fit, all ranks find so in 3. They skip the experts, still pass
// the second barrier and give NaN, so the buffer can be used again. A rank that times out cannot
// know where the others are. It writes a fault into every region, where it stays: from then on
// ranks offer nothing, wait for nothing and give NaN. They do still stage, perhaps under a late
// reader, but that spoils only their own answers.
#pragma once

#include "expert_parallel/lock.h"

namespace twinmoe {

// `Machine` is that of lock.h, with nanoseconds, pause and interrupted.
template <class Machine>
class Handshake {
 public:
  TWINMOE_SHARED explicit Handshake(const Buffer& buffer)
      : buffer_(buffer),
        own_(buffer.header(buffer.rank)),
        step_(uint64_t{own_.step} << Digest::kBits) {}

  // Comes before the offers. `claimed_rank` is the one that the framework thinks this is, or null.
  TWINMOE_SHARED unsigned begin(const int* claimed_rank) const {
    const bool misnumbered = claimed_rank && *claimed_rank != buffer_.rank;
    return await(Verdict::kMisnumbered, [&](int) {
      return misnumbered ? Verdict::of(Verdict::kMisnumbered, buffer_.rank) : 0;
    });
  }

  // The first barrier. A `staged` flag holds the step above the rank's digest. With `final`, a
  // misfit ends the buffer's use, for hosts that would not come to the calls after it.
  TWINMOE_SHARED unsigned meet(bool final) const {
    const uint32_t* const words = own_.statement.words;
    Machine::each(buffer_.shape.world, [&](int peer) {
      buffer_.header(peer).evidence[buffer_.rank] = {
          words[Statement::kShare], words[Statement::kTotal], words[Statement::kTie]};
    });
    tell([&](RegionHeader& header) -> uint64_t& { return header.staged[buffer_.rank]; },
         step_ | uint64_t{words[Statement::kDigestHigh]} << 32 | words[Statement::kDigestLow]);
    const unsigned verdict = await(Verdict::kAbsent, [&](int peer) {
      const bool pending = (Machine::acquire(own_.staged[peer]) ^ step_) >> Digest::kBits;
      return pending ? Verdict::of(Verdict::kPending, peer) : 0;
    });
    if (verdict) return verdict;
    const Judge judge{own_.ties, buffer_.rank, buffer_.shape.world, /*restarts=*/true};
    const unsigned misfit =
        judge.find_misfit<Machine>([&](int peer) { return Digest{own_.staged[peer]}; },
                                   [&](int peer) { return own_.evidence[peer]; });
    if (!misfit) return 0;
    sound<Machine>({&own_.alarm, &buffer_.status->report}, misfit,
                   [&](int peer, int at) { return buffer_.header(peer).statement.words[at]; });
    if (final) Machine::release(own_.fault, Verdict::of(Verdict::kMisfit, 0));
    return Verdict::of(Verdict::kMisfit, 0);
  }

  // This and the next are the second barrier.
  TWINMOE_SHARED void answer() const {
    tell([&](RegionHeader& header) -> uint64_t& { return header.answered[buffer_.rank]; }, step_);
  }

  // Gives whether the step has failed.
  TWINMOE_SHARED bool await_answers() const {
    const unsigned alarm = own_.alarm;
    return alarm | await(Verdict::kSilent, [&](int peer) {
             const bool answered = Machine::acquire(own_.answered[peer]) == step_;
             return answered ? 0 : Verdict::of(Verdict::kPending, peer);
           });
  }

  // A whole step for a rank that cannot make its call, so that the others hear of it at once.
  static TWINMOE_SHARED void leave(const Buffer& buffer) {
    RegionHeader& own = buffer.header(buffer.rank);
    Machine::each(1, [&](int) { Lock<Machine>::take(buffer, nullptr); });
    Machine::each(Statement::kWords, [&](int index) {
      own.statement.words[index] = 0;
      if (index == 0) ++own.step;
    });
    const Handshake handshake(buffer);
    if (!handshake.begin(nullptr) && Verdict::owes_answer(handshake.meet(false))) {
      handshake.answer();
      handshake.await_answers();
    }
    Machine::each(1, [&](int) { Lock<Machine>::release(buffer); });
  }

 private:
  // Releases one flag in every rank's region.
  template <class Word>
  TWINMOE_SHARED void tell(Word word, uint64_t value) const {
    Machine::each(buffer_.shape.world,
                  [&](int peer) { Machine::release(word(buffer_.header(peer)), value); });
  }

  // Spins until `inspect` finds every peer well and gives 0, or gives a fault.
  template <class Inspect>
  TWINMOE_SHARED unsigned await(Verdict::Kind if_late, Inspect inspect) const {
    const uint64_t start = Machine::nanoseconds();
    for (;; Machine::pause()) {
      unsigned verdict = Machine::worst(buffer_.shape.world, [&](int peer) -> unsigned {
        const bool late = int64_t(Machine::nanoseconds() - start) > int64_t(buffer_.timeout);
        const unsigned found = inspect(peer);
        // After the peer's flag, so that a fault from before the peer's reads cannot be missed.
        if (const unsigned known = Machine::acquire(own_.fault)) return known;
        return found && late && Verdict::kind(found) == Verdict::kPending
                   ? Verdict::of(if_late, peer)
                   : found;
      });
      if (verdict == 0) return 0;
      if (Verdict::kind(verdict) == Verdict::kPending) {
        if (!Machine::interrupted()) continue;
        verdict = Verdict::of(Verdict::kInterrupted, buffer_.rank);
      }
      Machine::release(buffer_.status->fault, verdict);
      if (Verdict::kind(verdict) == Verdict::kMisfit) return verdict;  // which each finds itself
      Machine::each(buffer_.shape.world,
                    [&](int peer) { note_fault<Machine>(buffer_.header(peer), verdict); });
      return verdict;
    }
  }

  const Buffer& buffer_;
  RegionHeader& own_;
  uint64_t step_;
};

// Both run Handshake::leave.
namespace cpu {
void leave(const Buffer& buffer);
}

namespace gpu {
void leave(const Buffer& buffer, Stream stream);
}

}  // namespace twinmoe
