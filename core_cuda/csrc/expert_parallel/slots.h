// The routing of tokens between ranks. Rank r holds the experts from r * experts_each on.
//
// Each of these is a `Slots` policy for the scatter kernel of tokens/scatter.h, which decides where
// a token's rows go. A slot is one of a token's k choices of an expert.
//   Outgoing   packs a rank's own tokens into its message
//   Incoming   unpacks the messages that arrive into the experts' input
//   Offered    stages a rank's own tokens for the fused mode
#pragma once

#include "expert_parallel/lock.h"
#include "expert_parallel/message.h"
#include "tokens/routing.h"

namespace twinmoe {

struct OwnTokens {
  Routing routing;         // among all ranks' experts
  const uint8_t* padding;  // null, or which tokens to leave out
  int tokens;

  TWINMOE_SHARED bool is_padding(int token) const {
    return token >= tokens || (padding && padding[token]);
  }
};

// For an all-gather, token t takes row t of the message. For a `ragged` all-to-all it takes a row
// for each answer that it expects, and the rows are sorted by the rank that they go to.
//
// A rank answers with one sum for each token, which counts as the answer to the token's first slot
// on that rank. With `per_slot` it answers each slot apart.
struct Outgoing : OwnTokens {
  static constexpr int kBinsAtOnce = 1;

  int capacity;  // padding fills a message that is not ragged
  int experts_each;
  bool ragged, per_slot;
  bool merge_repeats;  // so that an expert gets at most one row for a token
  Message message;
  int* answer_rows;  // of each slot, among those that come back
  Claim claim;
  Statements statement;
  const Ties* ties;  // null for the machine's own

  template <class Machine>
  TWINMOE_SHARED void side_task() const {
    if (statement.rows_each == 0) return;
    claim.write<Machine>(ties ? *ties : Machine::ties(),
                         [&](int index) -> uint32_t& { return statement.word(0, index); });
  }

  // The rank that answers the slot.
  TWINMOE_SHARED int bin(int token, int slot) const {
    if (is_padding(token)) return -1;
    const int expert = routing.expert(token * routing.top_k + slot), rank = expert / experts_each;
    if (expert < 0 || per_slot) return expert < 0 ? -1 : rank;
    bool first = true;
    for_each_slot(token, [&](int other, int theirs) {
      first &= other >= slot || unsigned(theirs - rank * experts_each) >= unsigned(experts_each);
    });
    return first ? rank : -1;
  }

  TWINMOE_SHARED int row(int token, int slot) const {
    return slot == 0 && !is_padding(token) ? token : -1;
  }

  TWINMOE_SHARED void record(int token, int slot, const int* rows) const {
    const int top_k = routing.top_k;
    const Message::Slot staged = stage(token, slot);
    if (!ragged) {
      message.slots_of(token)[slot] = staged;
      if (token >= tokens) return;
      const int rank = bin(token, slot), back = rank * capacity + token;
      answer_rows[token * top_k + slot] = rank < 0 ? -1 : per_slot ? back * top_k + slot : back;
      return;
    }
    answer_rows[token * top_k + slot] = rows[slot];
    if (per_slot && rows[slot] >= 0) *message.slots_of(rows[slot]) = staged;
    for (int other = 0; other < top_k && !per_slot; ++other) {
      if (rows[other] >= 0) message.slots_of(rows[other])[slot] = staged;
    }
  }

 private:
  // Calls `body` with each of a token's slots and its expert, with several loads in flight.
  template <class Body>
  TWINMOE_SHARED void for_each_slot(int token, Body body) const {
    constexpr int kAtOnce = 8;
    const int begin = token * routing.top_k;
    for (int first = 0; first < routing.top_k; first += kAtOnce) {
      int experts[kAtOnce];
      routing.read_experts(experts, begin + first, 1, begin + routing.top_k);
      TWINMOE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) body(first + i, experts[i]);
    }
  }

  TWINMOE_SHARED Message::Slot stage(int token, int slot) const {
    if (is_padding(token)) return {};
    const int begin = token * routing.top_k, expert = routing.expert(begin + slot);
    float weight = routing.weights.real(begin + slot);
    bool kept = expert >= 0;
    if (kept && merge_repeats) {
      for_each_slot(token, [&](int other, int theirs) {
        kept &= other >= slot || theirs != expert;
        if (other > slot && theirs == expert) weight += routing.weights.real(begin + other);
      });
    }
    return kept ? Message::Slot{expert + 1, weight} : Message::Slot{};
  }
};

// Slots for other ranks' experts are skipped. The rest take a row of the experts' input:
//   kBatched    the next free one in their expert's batch
//   kPerSlot    row token * k + slot
//   kPerToken   row `token`, which all the token's slots share
struct Incoming {
  enum class Rows { kBatched, kPerSlot, kPerToken };
  static constexpr int kBinsAtOnce = 4;

  Message message;
  const int* traced_rank;  // null for `rank`
  int rank, experts_each;
  Rows layout;
  int* places;     // each slot's row in the batches, or else its expert
  float* weights;  // of the batches' rows, or else of the slots
  Statements statements;
  int world;
  bool restarts;  // see Judge
  Alarm alarm;
  unsigned* failed;  // receives the `Misfit`, for the final sum

  template <class Machine>
  TWINMOE_SHARED void side_task() const {
    const Judge judge{Machine::ties(), traced_rank ? *traced_rank : rank, world, restarts};
    const unsigned misfit = statements.judge<Machine>(judge, alarm);
    Machine::each(1, [&](int) { *failed = misfit; });
  }

  // The slot's expert among this rank's.
  TWINMOE_SHARED int bin(int token, int slot) const {
    const unsigned first = (traced_rank ? *traced_rank : rank) * experts_each;
    const unsigned id = unsigned(message.slots_of(token)[slot].expert_after) - 1 - first;
    return id < unsigned(experts_each) ? int(id) : -1;
  }

  TWINMOE_SHARED int row(int token, int slot) const {
    if (bin(token, slot) < 0) return -1;
    if (layout == Rows::kPerSlot) return token * message.slots + slot;
    bool first = true;
    for (int earlier = 0; earlier < slot; ++earlier) first &= bin(token, earlier) < 0;
    return first ? token : -1;
  }

  TWINMOE_SHARED void record(int token, int slot, const int* rows) const {
    const int index = token * message.slots + slot, expert = bin(token, slot);
    const float weight = expert < 0 ? 0 : message.slots_of(token)[slot].weight;
    const bool batched = layout == Rows::kBatched;
    places[index] = batched ? rows[slot] : expert;
    if (!batched || expert >= 0) weights[batched ? rows[slot] : index] = weight;
  }
};

// Slots are sorted by expert, and each token is staged once. This begins a step of handshake.h.
struct Offered : OwnTokens {
  static constexpr bool kMovesOnce = true;
  static constexpr int kBinsAtOnce = 1;

  OfferedSlot* slots;
  int* answer_rows;
  Claim claim;
  Buffer buffer;
  Election* election;

  template <class Machine>
  TWINMOE_SHARED void take_lock() const {
    Lock<Machine>::take(buffer, election);
  }

  template <class Machine>
  TWINMOE_SHARED void side_task() const {
    RegionHeader& header = buffer.header(buffer.rank);
    Machine::each(1, [&](int) { take_lock<Machine>(); });
    const unsigned step = header.step;  // early, so that it loads beside the claim's words
    claim.write<Machine>(header.ties,
                         [&](int index) -> uint32_t& { return header.statement.words[index]; });
    Machine::each(1, [&](int) { header.step = step + 1, *election = {}; });
  }

  TWINMOE_SHARED int bin(int token, int slot) const {
    return is_padding(token) ? -1 : routing.expert(token * routing.top_k + slot);
  }

  TWINMOE_SHARED int row(int, int) const { return -1; }  // these are always sorted

  TWINMOE_SHARED void record(int token, int slot, const int* rows) const {
    const int index = token * routing.top_k + slot;
    if (token < tokens) answer_rows[index] = rows[slot];
    if (rows[slot] >= 0) slots[rows[slot]] = {token, routing.weights.real(index)};
  }
};

}  // namespace twinmoe
