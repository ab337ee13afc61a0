// A buffer is never left: recorded graphs and other ranks hold its addresses, and nothing says when
// they are done.
#include "api/buffers.h"

#include <list>
#include <mutex>

#include "api/twinmoe.h"
#include "common/errors.h"
#include "cpu/interrupts.h"
#include "expert_parallel/handshake.h"
#include "expert_parallel/machines.h"
#include "expert_parallel/report.h"
#include "expert_parallel/sharing.h"

namespace twinmoe {

#ifndef TWINMOE_CUDA_ARCHITECTURES
namespace gpu {
void* allocate_shared(int, int64_t, char*) { throw std::runtime_error(kNoCuda); }
void* open_shared(int, const char*) { throw std::runtime_error(kNoCuda); }
void allow_access(int, int) { throw std::runtime_error(kNoCuda); }
void* allocate_mapped(int, int64_t) { throw std::runtime_error(kNoCuda); }
void leave(const Buffer&, Stream) { throw std::runtime_error(kNoCuda); }
void require_hopper(int) { throw std::runtime_error(kNoCuda); }
void copy_now(int, void*, const void*, int64_t) { throw std::runtime_error(kNoCuda); }
void synchronize(Stream) { throw std::runtime_error(kNoCuda); }
bool is_capturing(Stream) { throw std::runtime_error(kNoCuda); }
}  // namespace gpu
#endif

namespace {

static_assert(gpu::kHandleBytes == TWINMOE_HANDLE_BYTES);

std::mutex members_lock;
std::list<Member> members;

template <class Body>
void for_each_member(int id, Body body) {
  const std::lock_guard lock(members_lock);
  for (Member& member : members) {
    if (member.id == id) body(member);
  }
}

BufferShape shape_of(const TwinmoeMember& given) {
  return {given.world, given.experts_each, given.hidden_size, given.top_k, given.max_tokens};
}

uint64_t signature_of(int rank) { return uint64_t{0x7477696e6d6f65} << 8 | rank; }

void copy_now(int device, void* target, const void* source, int64_t bytes) {
  if (device != TWINMOE_CPU) return gpu::copy_now(device, target, source, bytes);
  memcpy(target, source, bytes);
}

void join(const TwinmoeMember& given, void* const* regions) {
  if (given.world > kMaxRanks) throw std::invalid_argument("too many ranks");
  Buffer buffer{};
  buffer.shape = shape_of(given);
  buffer.layout = RegionLayout(buffer.shape);
  buffer.rank = given.rank;
  buffer.timeout = 1e9 * given.timeout;
  if (given.device == TWINMOE_CPU) {
    buffer.status = new BufferStatus{};
  } else {
    gpu::require_hopper(given.device);
    buffer.status =
        static_cast<BufferStatus*>(gpu::allocate_mapped(given.device, sizeof(BufferStatus)));
  }
  for (int rank = 0; rank < given.world; ++rank)
    buffer.regions[rank] = static_cast<char*>(regions[rank]);

  RegionHeader header{};
  header.signature = signature_of(given.rank);
  copy_now(given.device, regions[given.rank], &header, sizeof header);
  const std::lock_guard lock(members_lock);
  members.emplace_back(given.id, given.device, given.sms, buffer);
}

void verify(const Member& member) {
  const Buffer& buffer = member.buffer;
  for (int peer = 0; peer < buffer.shape.world; ++peer) {
    uint64_t found;
    copy_now(member.device, &found, &buffer.header(peer).signature, sizeof found);
    if (found == signature_of(peer)) continue;
    throw std::runtime_error("rank " + std::to_string(buffer.rank) +
                             " cannot read the memory of rank " + std::to_string(peer));
  }
}

std::string describe(unsigned verdict, const Buffer& buffer) {
  const std::string rank = "rank " + std::to_string(Verdict::peer(verdict));
  const std::string within =
      " within the timeout of " + std::to_string(buffer.timeout / 1'000'000) + " ms";
  switch (Verdict::kind(verdict)) {
    case Verdict::kAbsent:
      return rank + " did not arrive" + within;
    case Verdict::kSilent:
      return rank + " arrived but did not answer" + within;
    case Verdict::kInterrupted:
      return rank + " was interrupted while it waited";
    case Verdict::kOverlapped:
      return rank + " used the buffer from two streams at once, which need a buffer each";
    case Verdict::kMisfit:
      return ReportText(buffer.status->report).str();
    default:
      return rank + " of the buffer has another number in the call's mesh";
  }
}

void check_for_fault(const Buffer& buffer) {
  const uint64_t verdict = HostThread::acquire(buffer.status->fault);
  if (verdict == 0) return;
  throw std::runtime_error("a fused call failed: " + describe(verdict, buffer) +
                           ". Its result is NaN, and the buffer cannot be used again");
}

}  // namespace

bool Member::has_failed() const { return HostThread::acquire(buffer.status->report.misfit); }

void Member::forget_failure() { HostThread::release(buffer.status->report.misfit, 0); }

void Member::leave(void* stream) const {
  device == TWINMOE_CPU ? cpu::leave(buffer) : gpu::leave(buffer, {device, stream});
}

void Member::check() {
  check_for_fault(buffer);
  if (!has_failed()) return;
  raised = true;
  throw std::runtime_error("a fused call failed: " + ReportText(buffer.status->report).str() +
                           (device == TWINMOE_CPU ? "" : ". Results since then are NaN"));
}

Member& find_member(int id, int device, const int* rank) {
  Member* found = nullptr;
  for_each_member(id, [&](Member& member) {
    if (member.device == device && (!rank || *rank == member.buffer.rank)) found = &member;
  });
  if (!found) throw std::invalid_argument("buffer was not made for the device that holds x");
  check_for_fault(found->buffer);
  return *found;
}

}  // namespace twinmoe

using namespace twinmoe;

const char* twinmoe_allocate(int32_t device, int64_t bytes, void** address, char* handle) {
  return error_of([&] { *address = gpu::allocate_shared(device, bytes, handle); });
}

const char* twinmoe_open(int32_t device, const char* handle, void** address) {
  return error_of([&] { *address = gpu::open_shared(device, handle); });
}

const char* twinmoe_allow_access(int32_t device, int32_t owner) {
  return error_of([&] { gpu::allow_access(device, owner); });
}

int64_t twinmoe_region_bytes(const TwinmoeMember* member) {
  return RegionLayout(shape_of(*member)).bytes;
}

const char* twinmoe_join_buffer(const TwinmoeMember* member, void* const* regions) {
  return error_of([&] { join(*member, regions); });
}

const char* twinmoe_verify_buffer(int32_t id) {
  return error_of([&] { for_each_member(id, verify); });
}

const char* twinmoe_check_buffer(int32_t id) {
  // Every rank of this process counts as told, though the error is the last one's.
  const char* error = nullptr;
  for_each_member(id, [&](Member& member) {
    if (const char* found = error_of([&] { member.check(); })) error = found;
  });
  return error;
}

void twinmoe_note_error(int32_t id, int32_t rank) {
  for_each_member(id, [&](Member& member) {
    if (member.buffer.rank == rank) member.raised = true;
  });
}

void twinmoe_set_interrupt_check(int (*check)(void)) { cpu::interrupt_check = check; }
