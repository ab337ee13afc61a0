// The C ABI's buffers for Python, with addresses as plain numbers.
#pragma once

#include "api/python/interrupts.h"
#include "api/python/planned_call.h"

namespace twinmoe::python {

inline void bind_buffers(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<TwinmoeMember>(module, "Member")
      .def(nb::init<int, int, int, int, int, int, int, int, int, double>(), "world"_a,
           "experts_each"_a, "hidden_size"_a, "top_k"_a, "max_tokens"_a, "id"_a, "rank"_a,
           "device"_a, "sms"_a, "timeout"_a)
      .def("region_bytes", twinmoe_region_bytes)
      .def("join", [](const TwinmoeMember& member, const std::vector<uintptr_t>& addresses) {
        std::vector<void*> regions(member.world);
        for (int rank = 0; rank < member.world; ++rank)
          regions[rank] = reinterpret_cast<void*>(addresses.at(rank));
        check(twinmoe_join_buffer(&member, regions.data()));
      });
  module.def("verify_buffer", [](int id) { check(twinmoe_verify_buffer(id)); });
  module.def("note_error", twinmoe_note_error);
  module.def("check_buffer", [](int id) { check(twinmoe_check_buffer(id)); });
  module.def("check_monitor", [](int64_t id) { check(twinmoe_check_monitor(id)); });
  module.def("take_failure", [](int32_t device) { check(twinmoe_take_failure(device)); });
  module.def("clear_monitor", [](int64_t id) { check(twinmoe_clear_monitor(id)); });
  module.def("judge_counts", [](uintptr_t counts, int rank, int world, int device) {
    check(twinmoe_judge_counts(reinterpret_cast<void*>(counts), rank, world, device));
  });
  module.def("abandon_waits", [] { Interrupts::abandoned = true; });
  Interrupts::install();

  module.def("allocate", [](int device, int64_t bytes) {
    void* address;
    char handle[TWINMOE_HANDLE_BYTES];
    check(twinmoe_allocate(device, bytes, &address, handle));
    return nb::make_tuple(reinterpret_cast<uintptr_t>(address), nb::bytes(handle, sizeof handle));
  });
  module.def("open", [](int device, const nb::bytes& handle) {
    if (handle.size() != TWINMOE_HANDLE_BYTES) throw std::invalid_argument("not a handle");
    void* address;
    check(twinmoe_open(device, handle.c_str(), &address));
    return reinterpret_cast<uintptr_t>(address);
  });
  module.def("allow_access",
             [](int device, int owner) { check(twinmoe_allow_access(device, owner)); });
}

}  // namespace twinmoe::python
