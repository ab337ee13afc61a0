// Repeats validated eager calls. Written in Python, this takes as long as two kernel launches.
// _native.pyi says what the frontend supplies.
#pragma once

#include <bit>
#include <exception>
#include <memory>

#include "api/python/planned_call.h"

namespace twinmoe::python {

struct Launch {
  nb::object call, fits;
  nb::tuple allocators;
  int64_t device;
  int traits;
};

struct Repeater {
  nb::object address, size, device, lacks_strides;
  nb::object enter_device, leave_device, current_stream, allocate, release;

  // The types tell which operands are given, and 1 from True. `Launch::fits` checks the rest.
  nb::object key(nb::handle op, const nb::tuple& operands, const nb::tuple& options) const {
    uint64_t hash = 0;
    const auto mix = [&](uint64_t word) {
      hash = (std::rotl(hash, 29) ^ word) * 0x9e3779b97f4a7c15;
    };
    for (const nb::tuple* items : {&operands, &options}) {
      for (const nb::handle item : *items) mix(uintptr_t(item.type().ptr()));
    }
    for (const nb::object* read : {&size, &device}) mix(integer(*read, operands[0]));
    return nb::make_tuple(op, options, hash);
  }

  nb::object repeat(const nb::dict& known, nb::handle op, const nb::tuple& operands,
                    const nb::tuple& options, int unwanted_traits) const {
    Operands given;
    nb::object launches;
    try {
      launches = nb::borrow(PyDict_GetItem(known.ptr(), key(op, operands, options).ptr()));
      if (!launches || !read(operands, given)) return nb::none();
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return nb::none();  // a wrong type or layout, which the checks will name
    } catch (const nb::cast_error&) {
      return nb::none();  // a symbolic size
    }
    for (const nb::handle item : nb::borrow<nb::tuple>(launches)) {
      const Launch& launch = nb::cast<const Launch&>(item);
      if (!(launch.traits & unwanted_traits) && fits(launch, given)) return finish(launch, given);
    }
    return nb::none();
  }

  nb::object run(const Launch& launch, const nb::tuple& operands) const {
    Operands given;
    if (!read(operands, given)) throw std::invalid_argument("operands must be dense and aligned");
    return finish(launch, given);
  }

  struct Operands {
    PyObject* arrays[PlannedCall::kMaxArrays];
    uintptr_t addresses[PlannedCall::kMaxArrays];  // then of the results and the scratch
    size_t count = 0;
  };

 private:
  // Without nanobind's conversion of each argument.
  static nb::object apply(nb::handle function, PyObject* const* arguments, size_t count) {
    PyObject* const result = PyObject_Vectorcall(function.ptr(), arguments, count, nullptr);
    if (!result) throw nb::python_error();
    return nb::steal(result);
  }

  static nb::object apply(nb::handle function, nb::handle argument) {
    PyObject* const pointer = argument.ptr();
    return apply(function, &pointer, 1);
  }

  static int64_t integer(nb::handle function, nb::handle argument) {
    return nb::cast<int64_t>(apply(function, argument));
  }

  bool read(const nb::tuple& operands, Operands& given) const {
    if (operands.size() > PlannedCall::kMaxArrays) return false;
    for (const nb::handle array : operands) {
      if (array.is_none()) continue;
      if (apply(lacks_strides, array).is(Py_True)) return false;
      given.arrays[given.count] = array.ptr();
      if ((given.addresses[given.count++] = integer(address, array)) % 16) return false;
    }
    return true;
  }

  static bool fits(const Launch& launch, const Operands& given) {
    return apply(launch.fits, given.arrays, given.count).is(Py_True);
  }

  nb::object finish(const Launch& launch, Operands& given) const {
    const PlannedCall& call = nb::cast<const PlannedCall&>(launch.call);
    const nb::tuple results = nb::steal<nb::tuple>(PyTuple_New(launch.allocators.size()));
    const auto make_results = [&] {
      for (size_t i = 0; i < results.size(); ++i) {
        nb::object result = apply(launch.allocators[i], nullptr, 0);
        given.addresses[given.count++] = integer(address, result);
        PyTuple_SET_ITEM(results.ptr(), i, result.release().ptr());
      }
    };
    const int64_t bytes = std::max<int64_t>(call.scratch_bytes(), 1);
    if (launch.device == TWINMOE_CPU) {
      make_results();
      const auto scratch = std::make_unique_for_overwrite<char[]>(bytes);
      given.addresses[given.count++] = reinterpret_cast<uintptr_t>(scratch.get());
      call.run({given.addresses, given.count}, TWINMOE_CPU, 0);
      return results;
    }

    // The scratch is released at once, since the framework reuses it only later in this stream.
    const nb::object stream = current_stream(launch.device), previous = enter_device(launch.device);
    nb::object scratch;
    std::exception_ptr failure;
    try {
      make_results();
      scratch = allocate(bytes, stream);
      given.addresses[given.count++] = nb::cast<uintptr_t>(scratch);
      call.run({given.addresses, given.count}, launch.device, nb::cast<uintptr_t>(stream));
    } catch (...) {
      failure = std::current_exception();
    }
    if (scratch) release(scratch);
    if (nb::cast<int64_t>(previous) != launch.device) leave_device(previous);
    if (failure) std::rethrow_exception(failure);
    return results;
  }
};

}  // namespace twinmoe::python
