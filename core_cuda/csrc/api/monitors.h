// Where the modes that use collectives keep their `Alarm`, which must outlive a call on a GPU.
#pragma once

#include <mutex>
#include <set>

#include "common/device.h"
#include "expert_parallel/statement.h"

namespace twinmoe {

// One group's, on one device. Like a fused buffer it lasts as long as the process, since recorded
// graphs hold its addresses.
class Monitor {
 public:
  // For a framework whose ranks run one program, and which has no host code between its ops.
  static constexpr int64_t kUnwatched = -1;

  static Monitor& find(int64_t id, int device);

  Monitor(int64_t id, int device);

  const Alarm& alarm() const { return alarm_; }
  bool has_failed() const;
  std::string describe_failure() const;

  // No kernel that uses the alarm may be running.
  void clear();

  // For `kUnwatched`: throws for a failure that has been reported, and forgets it.
  void raise_failure();

  // For `kUnwatched`, after a launch: waits for the first call with these `experts`, so that wrong
  // ones raise at once. A call that is being recorded cannot wait.
  void check_if_new(const void* experts, gpu::Stream stream);

 private:
  static constexpr size_t kMaxRemembered = 1 << 12;

  int device_;
  Alarm alarm_{};
  std::mutex lock_;
  std::set<const void*> passed_;
};

// For a ragged exchange whose statements `device` writes and the host judges.
Ties& host_ties(int device);

// The text of the error for a failed call.
std::string describe(const Report& report);

}  // namespace twinmoe
