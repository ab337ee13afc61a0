// How a step of the fused mode ends.
#pragma once

#include "expert_parallel/buffer.h"

namespace twinmoe {

// What a rank has to say of a peer. The larger is the worse, and 0 is that all is well.
struct Verdict {
  enum Kind {
    kWell,
    kPending,
    kMisfit,  // the only failure after which the step goes on
    kAbsent,
    kSilent,
    kInterrupted,
    kMisnumbered,
    kOverlapped
  };

  static TWINMOE_SHARED unsigned of(Kind kind, int peer) { return kind * kMaxRanks + peer; }
  static TWINMOE_SHARED Kind kind(unsigned verdict) { return Kind(verdict / kMaxRanks); }
  static int peer(unsigned verdict) { return verdict % kMaxRanks; }

  // Whether a rank that got this from `meet` must still `answer`.
  static TWINMOE_SHARED bool owes_answer(unsigned verdict) { return kind(verdict) <= kMisfit; }
};

// A region keeps its first fault.
template <class Machine>
TWINMOE_SHARED void note_fault(RegionHeader& header, unsigned verdict) {
  if (!Machine::acquire(header.fault)) Machine::release(header.fault, verdict);
}

}  // namespace twinmoe
