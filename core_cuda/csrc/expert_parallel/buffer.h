// The symmetric memory of the fused mode. Each rank owns a region of the same layout, which all the
// others can address. handshake.h says who writes what, and when.
//
//   +--------------+--------------------+--------------+--------------+---------------------+
//   | RegionHeader | offers             | slots        | tokens       | answers             |
//   |              | [world][experts]   | [tokens * k] | [tokens][H]  | [tokens * k][H]     |
//   +--------------+--------------------+--------------+--------------+---------------------+
//    by all ranks   by each sender       by the owner   by the owner   by each expert's rank
#pragma once

#include "common/scratch.h"
#include "expert_parallel/judge.h"
#include "expert_parallel/wire.h"

namespace twinmoe {

constexpr int kMaxRanks = kLanes;  // so that each lane of one warp can poll a rank

// Each word is zero at first.
struct RegionHeader {
  uint64_t signature;   // by which set-up knows that it has reached the right region
  unsigned step;        // calls so far
  unsigned alarm;       // see Alarm::raised
  uint64_t lock;        // see lock.h
  Statement statement;  // of the present step
  // Other ranks write these, so they have cache lines of their own.
  alignas(128) uint64_t fault;  // a Verdict after which the buffer cannot be used
  uint64_t staged[kMaxRanks], answered[kMaxRanks];
  Evidence evidence[kMaxRanks];
  alignas(128) Ties ties;  // only the owner's
};

// In host memory that the device can write, so that the host reads it without synchronizing.
struct BufferStatus {
  uint64_t fault;  // a copy of the header's
  Report report;
};

// The slots that one rank has for one expert, as a range of that rank's `slots`.
struct alignas(8) Offer {
  int first, count;
};

struct alignas(8) OfferedSlot {
  int token;
  float weight;
};

struct BufferShape {
  int world, experts_each, hidden, top_k, max_tokens;

  bool operator==(const BufferShape&) const = default;
};

// The offsets of a region's arrays, held as pointers into a region at address 0.
struct RegionLayout : Scratch {
  Offer* offers;       // [world][experts_each], written by each sender
  OfferedSlot* slots;  // the rank's own, sorted by expert
  uint16_t* tokens;    // its own, with room for unquantized ones
  uint16_t* answers;   // a row for each of `slots`, written by its expert's rank

  RegionLayout() = default;

  explicit RegionLayout(const BufferShape& shape)
      : Scratch{nullptr, round_up(int64_t{sizeof(RegionHeader)}, 256)} {
    const int64_t most = shape.max_tokens;
    take(offers, shape.world * shape.experts_each);
    take(slots, most * shape.top_k);
    take(tokens, most * shape.hidden);
    take(answers, most * shape.top_k * shape.hidden);
  }
};

// One rank's view of all the regions.
struct Buffer {
  BufferShape shape;
  RegionLayout layout;
  int rank;
  uint64_t timeout;  // nanoseconds
  BufferStatus* status;
  char* regions[kMaxRanks];

  TWINMOE_SHARED RegionHeader& header(int owner) const {
    return *reinterpret_cast<RegionHeader*>(regions[owner]);
  }

  TWINMOE_SHARED Offer& offer(int owner, int sender, int expert) const {
    return in(owner, layout.offers)[sender * shape.experts_each + expert];
  }

  TWINMOE_SHARED OfferedSlot* slots(int owner) const { return in(owner, layout.slots); }

  TWINMOE_SHARED WiredTokens tokens(int owner) const {
    return {{in(owner, layout.tokens), 2 * shape.hidden}, shape.hidden};
  }

  TWINMOE_SHARED uint16_t* answer(int owner, int slot) const {
    return in(owner, layout.answers) + int64_t{slot} * shape.hidden;
  }

 private:
  template <class T>
  TWINMOE_SHARED T* in(int owner, T* array) const {
    return reinterpret_cast<T*>(regions[owner] + reinterpret_cast<uintptr_t>(array));
  }
};

}  // namespace twinmoe
