// The buffers that this process has joined.
#pragma once

#include <mutex>

#include "expert_parallel/buffer.h"

namespace twinmoe {

struct Member {
  int id, device, sms;
  Buffer buffer;
  mutable std::mutex in_use{};  // by a thread
};

// The one of buffer `id` that runs on `device`, and has this `rank` unless that is null. Throws if
// it has met a fault.
const Member& find_member(int id, int device, const int* rank);

void check_member(const Member& member);

}  // namespace twinmoe
