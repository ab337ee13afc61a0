#include "api/monitors.h"

#include <map>

#include "api/twinmoe.h"
#include "common/errors.h"
#include "expert_parallel/machines.h"
#include "expert_parallel/message.h"
#include "expert_parallel/report.h"
#include "expert_parallel/sharing.h"

namespace twinmoe {
namespace {

std::mutex monitors_lock;
std::map<std::pair<int64_t, int>, Monitor> monitors;  // by id and device

template <class Body>
void for_each_monitor(int64_t id, Body body) {
  const std::lock_guard lock(monitors_lock);
  auto each = monitors.lower_bound({id, TWINMOE_CPU});
  for (; each != monitors.end() && each->first.first == id; ++each) body(each->second);
}

}  // namespace

std::string describe(const Report& report) {
  return "an expert-parallel call failed: " + ReportText(report).str();
}

Ties& host_ties(int device) {
  if (device == TWINMOE_CPU) return HostThread::ties();
  static Ties* const mapped = static_cast<Ties*>(gpu::allocate_mapped(device, sizeof(Ties)));
  return *mapped;
}

Monitor& Monitor::find(int64_t id, int device) {
  const std::lock_guard lock(monitors_lock);
  return monitors.try_emplace({id, device}, id, device).first->second;
}

Monitor::Monitor(int64_t id, int device) : device_(device) {
  if (device == TWINMOE_CPU) {
    alarm_ = {new unsigned{}, new Report{}};
    return;
  }
  alarm_.report = static_cast<Report*>(gpu::allocate_mapped(device, sizeof(Report)));
  if (id == kUnwatched) return;
  char handle[gpu::kHandleBytes];
  alarm_.raised = static_cast<unsigned*>(gpu::allocate_shared(device, sizeof(unsigned), handle));
  clear();
}

bool Monitor::has_failed() const { return HostThread::acquire(alarm_.report->misfit); }

std::string Monitor::describe_failure() const {
  return describe(*alarm_.report) +
         (alarm_.raised ? ". Results since then are NaN" : ". Its result is NaN");
}

void Monitor::clear() {
  HostThread::release(alarm_.report->misfit, 0);
  const unsigned lowered = 0;
  if (!alarm_.raised) return;
  if (device_ == TWINMOE_CPU) {
    *alarm_.raised = lowered;
  } else {
    gpu::copy_now(device_, alarm_.raised, &lowered, sizeof lowered);
  }
}

void Monitor::raise_failure() {
  if (!has_failed()) return;
  const std::string text = describe_failure();
  clear();
  throw std::runtime_error(text);
}

void Monitor::check_if_new(const void* experts, gpu::Stream stream) {
  const std::lock_guard lock(lock_);
  if (passed_.size() >= kMaxRemembered || passed_.contains(experts)) return;
  if (gpu::is_capturing(stream)) return;
  gpu::synchronize(stream);
  raise_failure();
  passed_.insert(experts);
}

}  // namespace twinmoe

using namespace twinmoe;

const char* twinmoe_check_monitor(int64_t id) {
  return error_of([&] {
    for_each_monitor(id, [](const Monitor& monitor) {
      if (monitor.has_failed()) throw std::runtime_error(monitor.describe_failure());
    });
  });
}

const char* twinmoe_clear_monitor(int64_t id) {
  return error_of([&] { for_each_monitor(id, [](Monitor& monitor) { monitor.clear(); }); });
}

const char* twinmoe_take_failure(int32_t device) {
  return error_of([&] { Monitor::find(Monitor::kUnwatched, device).raise_failure(); });
}

const char* twinmoe_judge_counts(void* counts, int32_t rank, int32_t world, int32_t device) {
  return error_of([&] {
    Report report;
    const Judge judge{host_ties(device), rank, world, /*restarts=*/true};
    if (Statements::after_counts(counts, world).judge<HostThread>(judge, {nullptr, &report}))
      throw std::runtime_error(describe(report));
  });
}
