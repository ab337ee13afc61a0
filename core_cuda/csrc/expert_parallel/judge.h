// How every rank judges whether the ranks' statements fit. `Machine` is that of statement.h.
#pragma once

#include "expert_parallel/statement.h"

namespace twinmoe {

// Gives the worst `Misfit` that the digests show.
template <class Machine, class DigestOf>
TWINMOE_SHARED unsigned compare_digests(int world, DigestOf digest_of) {
  // Layers are compared with the first rank that knows its own.
  const int anchor = world - Machine::worst(world, [&](int rank) -> unsigned {
                       return digest_of(rank).layer() ? world - rank : 1;
                     });
  const Digest first = digest_of(0);
  const uint32_t layer = digest_of(anchor).layer();
  return Machine::worst(world, [&](int rank) -> unsigned {
    const Digest own = digest_of(rank);
    // If all have left, none has been let down.
    if (!own.terms() != !first.terms()) return Misfit::of(Misfit::kLeft, own.terms() ? 0 : rank, 0);
    if (own.terms() != first.terms()) return Misfit::of(Misfit::kOtherTerms, rank, 0);
    if (own.layer() && own.layer() != layer) return Misfit::of(Misfit::kOtherLayer, rank, anchor);
    if (own.bits & Digest::kUnfit) return Misfit::of(Misfit::kUnfit, rank, 0);
    const bool restarts = own.bits & Digest::kRestarts;
    if (restarts == bool(first.bits & Digest::kRestarts)) return 0;
    return Misfit::of(Misfit::kOutOfStep, restarts ? rank : 0, 0);
  });
}

// Tells a fine-tune from its base model. A rank that could read the whole layer knows what the
// shares of all must add up to. Without such a rank, they compare what rank 0 could read.
template <class Machine, class EvidenceOf>
TWINMOE_SHARED unsigned compare_weights(int world, EvidenceOf evidence_of) {
  const int informed = world - Machine::worst(world, [&](int rank) -> unsigned {
                         return Total::is_whole(evidence_of(rank).total) ? world - rank : 0;
                       });
  const int anchor = informed < world ? informed : 0;
  const uint32_t total = evidence_of(anchor).total;
  if (!total) return 0;
  const uint32_t sum = Machine::sum(world, [&](int rank) { return evidence_of(rank).share; });
  const bool loose = Machine::worst(
      world, [&](int rank) -> unsigned { return !(evidence_of(rank).share & Evidence::kInPlace); });
  const bool adds_up = loose || informed == world || sum % Total::kPartial == total;
  return Machine::worst(world, [&](int rank) -> unsigned {
    const uint32_t own = evidence_of(rank).total;
    const bool fits = !Total::conflict(own, total) && (Total::is_whole(own) || adds_up);
    return fits ? 0 : Misfit::of(Misfit::kOtherWeights, rank, anchor);
  });
}

// A rank that judges statements.
struct Judge {
  Ties& ties;
  int rank, world;
  bool restarts;  // whether the ranks start again together after a failure

  // Gives the worst `Misfit`. Every rank sees the same statements, so all reach the same result.
  template <class Machine, class DigestOf, class EvidenceOf>
  TWINMOE_SHARED unsigned find_misfit(DigestOf digest_of, EvidenceOf evidence_of) const {
    if (unanimous<Machine>(digest_of, evidence_of)) return 0;
    if (const unsigned misfit = compare_digests<Machine>(world, digest_of)) return misfit;
    if (const unsigned misfit = compare_weights<Machine>(world, evidence_of)) return misfit;
    const bool unknown =
        Machine::worst(world, [&](int peer) -> unsigned { return !digest_of(peer).layer(); });
    return unknown ? compare_ties<Machine>(evidence_of) : 0;
  }

 private:
  // The usual case, in one round of loads: every comparison below would pass, and tie nothing new.
  template <class Machine, class DigestOf, class EvidenceOf>
  TWINMOE_SHARED bool unanimous(DigestOf digest_of, EvidenceOf evidence_of) const {
    return !Machine::worst(world, [&](int peer) -> unsigned {
      const Digest first = digest_of(0), own = digest_of(peer);
      const Evidence model = evidence_of(0), each = evidence_of(peer);
      const bool tied = (each.tie == model.tie) & (Tie::state(each.tie) == Tie::kServedTwice);
      // Without short circuits, or each load would wait for the one before.
      return (own.bits != (first.bits & ~Digest::kUnfit)) | (each.total != model.total) |
             (!own.layer() & !tied);
    });
  }

  template <class Machine, class EvidenceOf>
  TWINMOE_SHARED unsigned compare_ties(EvidenceOf evidence_of) const {
    // They are compared with the first rank's in the best state.
    const unsigned best = Machine::worst(world, [&](int peer) -> unsigned {
      return Tie::state(evidence_of(peer).tie) << 16 | (world - peer);
    });
    const int anchor = world - (best & 0xffff);
    const uint32_t tie = evidence_of(anchor).tie;
    // A new label is the sum of all fingerprints, which stays when experts move between ranks.
    const uint32_t sum = Machine::sum(world, [&](int peer) { return evidence_of(peer).share; });
    const bool same_experts = !Tie::label(sum ^ tie);
    const bool takes_new = same_experts || Tie::state(tie) != Tie::kServedOnce;
    const unsigned misfit = Machine::worst(world, [&](int peer) -> unsigned {
      const Evidence each = evidence_of(peer);
      if (each.tie)
        return Tie::label(each.tie ^ tie) ? Misfit::of(Misfit::kUntied, peer, anchor) : 0;
      return each.fingerprint() && !takes_new ? Misfit::of(Misfit::kNewTooSoon, peer, anchor) : 0;
    });
    if (misfit && Tie::state(tie) >= Tie::kServedOnce) {
      if (restarts) ties.make_stale<Machine>();
      return misfit;
    }
    const bool all_tied = !Machine::worst(world, [&](int peer) -> unsigned {
      const Evidence each = evidence_of(peer);
      return each.fingerprint() && Tie::state(each.tie) < Tie::kServedOnce;
    });
    const Evidence own = evidence_of(rank);
    if (!own.fingerprint() || (all_tied && Tie::state(own.tie) == Tie::kServedTwice)) return 0;
    ties.note<Machine>(Ties::key(own.fingerprint(), rank, world),
                       Tie::label(tie && !misfit ? tie : sum), all_tied);
    return 0;
  }
};

// Raises the alarm, and reports the misfit if it is the first. `word(rank, index)` reads
// statements.
template <class Machine, class Word>
TWINMOE_SHARED void sound(const Alarm& alarm, unsigned misfit, Word word) {
  if (alarm.raised && *alarm.raised) return;
  Machine::each(Statement::kWords, [&](int index) {
    alarm.report->of_rank.words[index] = word(Misfit::rank(misfit), index);
    alarm.report->of_other.words[index] = word(Misfit::other(misfit), index);
  });
  Machine::each(1, [&](int) {
    if (alarm.raised) *alarm.raised = 1;
    Machine::release(alarm.report->misfit, misfit);
  });
}

}  // namespace twinmoe
