// The cached eager launch: runs a torch call that matches one validated before, without the
// dispatcher and without Python code, either of which takes longer than a decode layer's kernels.
//
// This module does not link to libtorch. It reaches tensors through `Hooks`, which are torch's own
// C functions, handed over by the frontend and described in _native.pyi.
#pragma once

#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <exception>
#include <memory>

#include "api/python/planned_call.h"

namespace twinmoe::python {

// A validated call, with what it takes to recognize and run it again. See _native.pyi.
struct CachedLaunch {
  nb::object call, matches;
  std::vector<std::pair<int64_t, int64_t>> operand_sizes;  // elements, and bytes in each
  nb::tuple allocators;
  int64_t device;
  bool plain, requires_grad;
};

inline nb::object own(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// A C method without arguments, such as Tensor.data_ptr. Each operand of each call needs several,
// so they are called directly and not through the interpreter.
class Method {
 public:
  explicit Method(nb::object descriptor) : descriptor_(descriptor) {
    const auto* method = reinterpret_cast<PyMethodDescrObject*>(descriptor.ptr());
    if (Py_IS_TYPE(descriptor.ptr(), &PyMethodDescr_Type) &&
        method->d_method->ml_flags == METH_NOARGS)
      function_ = method->d_method->ml_meth;
  }

  // `tensor` must be known to be one.
  nb::object operator()(nb::handle tensor) const {
    return own(function_ ? function_(tensor.ptr(), nullptr)
                         : PyObject_CallOneArg(descriptor_.ptr(), tensor.ptr()));
  }

  int64_t integer(nb::handle tensor) const { return nb::cast<int64_t>((*this)(tensor)); }

 private:
  nb::object descriptor_;
  PyCFunction function_ = nullptr;  // null if the method is of another kind
};

struct Hooks {
  explicit Hooks(nb::handle source) : source(nb::borrow(source)) {}

  nb::object source;
  Method address{source.attr("address")}, size{source.attr("size")}, device{source.attr("device")};
  Method storage{source.attr("storage")}, storage_offset{source.attr("storage_offset")};
  nb::object is_nested = source.attr("is_nested");
  nb::object cpu_threads = source.attr("cpu_threads");
  nb::object is_grad_enabled = source.attr("is_grad_enabled");
  nb::object has_torch_function = source.attr("has_torch_function");
  using Setting = std::tuple<nb::object, nb::object, nb::object>;
  std::vector<nb::object> watchers = nb::cast<std::vector<nb::object>>(source.attr("watchers"));
  std::vector<Setting> settings = nb::cast<std::vector<Setting>>(source.attr("settings"));
  nb::object enter_device = source.attr("enter_device"), leave_device = source.attr("leave_device");
  nb::object current_stream = source.attr("current_stream");
  nb::object allocate = source.attr("allocate"), release = source.attr("release");
};

class EagerLauncher {
 public:
  explicit EagerLauncher(nb::handle hooks) : hooks_(hooks) {}

  // Narrows the cache to a few launches, whose `matches` check the rest. The arguments' types tell
  // which operands are None, and tell the option 1 from True.
  nb::object key(nb::handle op, const nb::tuple& operands, const nb::tuple& options) const {
    uint64_t hash = 0;
    const auto mix = [&](uint64_t word) {
      hash = (std::rotl(hash, 29) ^ word) * 0x9e3779b97f4a7c15;
    };
    for (const nb::tuple* items : {&operands, &options}) {
      for (const nb::handle item : *items) mix(uintptr_t(item.type().ptr()));
    }
    mix(is_nested(operands[0]));
    mix(hooks_.size.integer(operands[0]));
    mix(hooks_.device.integer(operands[0]));
    return nb::make_tuple(op, options, hash);
  }

  // Returns None on a miss. The frontend then validates the call, and names whatever is wrong.
  nb::object run_cached(const nb::dict& cache, nb::handle op, const nb::tuple& operands,
                        const nb::tuple& options) const {
    return run_if(cache, op, operands, options, [](const CachedLaunch&) { return true; });
  }

  // The same, if nothing in the dispatcher would change or record the call.
  nb::object skip_dispatcher(const nb::dict& cache, nb::handle op, const nb::tuple& operands,
                             const nb::tuple& options) const {
    if (is_watched(operands)) return nb::none();
    return run_if(cache, op, operands, options, [&](const CachedLaunch& launch) {
      return launch.plain && !(launch.requires_grad && says_yes(hooks_.is_grad_enabled));
    });
  }

  // For operands that the frontend has just validated.
  nb::object run(const CachedLaunch& launch, const nb::tuple& operands) const {
    Operands given;
    if (!read(operands, given)) throw std::invalid_argument("operands must be dense and aligned");
    return execute(launch, given);
  }

 private:
  // Those that are not None.
  struct Operands {
    PyObject* tensors[PlannedCall::kMaxArrays];
    uintptr_t addresses[PlannedCall::kMaxArrays];  // later also of the results and the scratch
    size_t count = 0;
  };

  // Calls `function` without nanobind's conversion of each argument.
  static nb::object apply(nb::handle function, PyObject* const* arguments, size_t count) {
    return own(PyObject_Vectorcall(function.ptr(), arguments, count, nullptr));
  }

  static bool says_yes(nb::handle function, PyObject* argument = nullptr) {
    return PyObject_IsTrue(apply(function, &argument, argument != nullptr).ptr());
  }

  bool is_watched(const nb::tuple& operands) const {
    for (const nb::object& watcher : hooks_.watchers) {
      if (says_yes(watcher)) return true;
    }
    for (const auto& [module, name, usual] : hooks_.settings) {
      if (nb::getattr(module, name).not_equal(usual)) return true;
    }
    return says_yes(hooks_.has_torch_function, operands.ptr());
  }

  template <class Wanted>
  nb::object run_if(const nb::dict& cache, nb::handle op, const nb::tuple& operands,
                    const nb::tuple& options, Wanted wanted) const {
    Operands given;
    nb::object launches;
    try {
      launches = nb::borrow(PyDict_GetItem(cache.ptr(), key(op, operands, options).ptr()));
      if (!launches || !read(operands, given)) return nb::none();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;  // such as KeyboardInterrupt
      return nb::none();                           // a wrong type or layout
    } catch (const nb::cast_error&) {
      return nb::none();  // a symbolic size
    }
    for (const nb::handle item : nb::borrow<nb::tuple>(launches)) {
      const CachedLaunch& launch = nb::cast<const CachedLaunch&>(item);
      if (!wanted(launch)) continue;
      if (!apply(launch.matches, given.tensors, given.count).is(Py_True)) continue;
      return storages_suffice(launch, given) ? execute(launch, given) : nb::none();
    }
    return nb::none();
  }

  // Raises TypeError for anything but a tensor, so it comes before any Method.
  bool is_nested(nb::handle tensor) const {
    PyObject* const descriptor = hooks_.is_nested.ptr();
    return own(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor.ptr(), nullptr)).is(Py_True);
  }

  bool read(const nb::tuple& operands, Operands& given) const {
    if (operands.size() > PlannedCall::kMaxArrays) return false;
    for (const nb::handle tensor : operands) {
      if (tensor.is_none()) continue;
      if (is_nested(tensor)) return false;
      given.tensors[given.count] = tensor.ptr();
      if ((given.addresses[given.count++] = hooks_.address.integer(tensor)) % 16) return false;
    }
    return true;
  }

  // A tensor keeps its shape when its storage is shrunk or freed, as FSDP does between layers.
  bool storages_suffice(const CachedLaunch& launch, const Operands& given) const {
    for (size_t i = 0; i < given.count; ++i) {
      const auto [elements, element_bytes] = launch.operand_sizes[i];
      const int64_t end = hooks_.storage_offset.integer(given.tensors[i]) + elements;
      const int64_t held = nb::len(hooks_.storage(given.tensors[i]));
      if (elements && end * element_bytes > held) return false;
    }
    return true;
  }

  nb::object execute(const CachedLaunch& launch, Operands& given) const {
    const PlannedCall& call = nb::cast<const PlannedCall&>(launch.call);
    const nb::tuple results = nb::steal<nb::tuple>(PyTuple_New(launch.allocators.size()));
    const auto make_results = [&] {
      for (size_t i = 0; i < results.size(); ++i) {
        nb::object result = apply(launch.allocators[i], nullptr, 0);
        given.addresses[given.count++] = hooks_.address.integer(result);
        PyTuple_SET_ITEM(results.ptr(), i, result.release().ptr());
      }
    };
    const int64_t bytes = std::max<int64_t>(call.scratch_bytes(), 1);
    if (launch.device == TWINMOE_CPU) {
      make_results();
      const auto scratch = std::make_unique_for_overwrite<char[]>(bytes);
      given.addresses[given.count++] = reinterpret_cast<uintptr_t>(scratch.get());
      twinmoe_set_cpu_threads(nb::cast<int>(apply(hooks_.cpu_threads, nullptr, 0)));
      call.run({given.addresses, given.count}, TWINMOE_CPU, 0);
      return results;
    }

    // The scratch is released before the kernels end. That is safe because torch's allocator hands
    // it out again only to later work on the same stream.
    const nb::object stream = hooks_.current_stream(launch.device);
    const nb::object previous = hooks_.enter_device(launch.device);
    nb::object scratch;
    std::exception_ptr failure;
    try {
      make_results();
      scratch = hooks_.allocate(bytes, stream);
      given.addresses[given.count++] = nb::cast<uintptr_t>(scratch);
      call.run({given.addresses, given.count}, launch.device, nb::cast<uintptr_t>(stream));
    } catch (...) {
      failure = std::current_exception();
    }
    if (scratch) hooks_.release(scratch);
    if (nb::cast<int64_t>(previous) != launch.device) hooks_.leave_device(previous);
    if (failure) std::rethrow_exception(failure);
    return results;
  }

  Hooks hooks_;
};

}  // namespace twinmoe::python
