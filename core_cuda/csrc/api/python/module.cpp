// twinmoe._native: the C ABI for Python.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "api/python/buffers.h"
#include "api/python/eager_launch.h"

NB_MODULE(_native, module) {
  using namespace twinmoe::python;
  using namespace nb::literals;
  using Object = nb::object;
  // The frameworks' registries keep cached calls alive past interpreter shutdown.
  nb::set_leak_warnings(false);
  nb::class_<PlannedCall>(module, "Call")
      .def(nb::init<std::string, std::string, std::string, std::vector<PlannedCall::Spec>>(),
           "op"_a, "arrays"_a, "options"_a, "specs"_a)
      .def("scratch_bytes", &PlannedCall::scratch_bytes)
      .def(
          "explain",
          [](const PlannedCall& call, int sms, int major, int per_sm, int per_block, bool wgmma) {
            return call.explain({sms, major, per_sm, per_block, wgmma});
          },
          "sms"_a, "major"_a, "shared_per_sm"_a, "shared_per_block"_a, "has_wgmma"_a)
      .def("run", [](const PlannedCall& call, const std::vector<uintptr_t>& addresses,
                     int64_t device, uintptr_t stream) { call.run(addresses, device, stream); });
  nb::class_<CachedLaunch>(module, "CachedLaunch")
      .def(nb::init<Object, Object, decltype(CachedLaunch::operand_sizes), nb::tuple, int64_t, bool,
                    bool>(),
           "call"_a, "matches"_a, "operand_sizes"_a, "allocators"_a, "device"_a, "plain"_a,
           "requires_grad"_a);
  nb::class_<EagerLauncher>(module, "EagerLauncher")
      .def(nb::init<nb::handle>())
      .def("key", &EagerLauncher::key)
      .def("run_cached", &EagerLauncher::run_cached)
      .def("skip_dispatcher", &EagerLauncher::skip_dispatcher)
      .def("run", &EagerLauncher::run);
  module.def("variants", twinmoe_variants);
  module.def("set_cpu_threads", twinmoe_set_cpu_threads);
  module.def("cuda_architectures", twinmoe_cuda_architectures);
  bind_buffers(module);
  module.def("xla_handler",
             [](const char* kind) { return nb::capsule(twinmoe_xla_handler(kind)); });
  module.def("xla_api_version", [] {
    std::pair<int, int> version;
    twinmoe_xla_api_version(&version.first, &version.second);
    return version;
  });
}
