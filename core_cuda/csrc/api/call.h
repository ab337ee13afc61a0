// Reads a TwinmoeCall's arrays and options by name.
#pragma once

#include "api/names.h"

namespace twinmoe {

// An operand that was not given has no data.
struct Array {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  const int64_t* shape = nullptr;
  int rank = 0;

  operator Values() const { return {data, dtype}; }

  // Of the first `axes`.
  int64_t count(int axes) const {
    int64_t product = 1;
    for (int axis = 0; axis < axes; ++axis) product *= shape[axis];
    return product;
  }

  int width() const { return shape[rank - 1]; }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Each lookup is for `prefix` followed by `name`, after the scope if there is one.
class Call {
 public:
  Call(const TwinmoeCall& call, const TwinmoeNames& names) : call_(call), names_(names) {}

  // The arguments whose names start with `scope`.
  Call within(const Name& scope) const {
    Call part = *this;
    part.scope_ = scope.hash;
    return part;
  }

  Array optional_array(const Name& name, const Name& prefix = "") const {
    const auto* found = find(names_.arrays, hash(prefix, name));
    if (!found) return {};
    const TwinmoeArray& array = call_.arrays[found - names_.arrays.data()];
    if (reinterpret_cast<uintptr_t>(array.data) % 16 != 0) {
      throw std::invalid_argument(std::string(found->name.text) + " must be aligned to 16 bytes");
    }
    return {array.data, found->dtype, array.shape, int(array.rank)};
  }

  Array array(const Name& name) const {
    const Array found = optional_array(name);
    if (!found.shape) throw std::invalid_argument("missing array " + std::string(name.text));
    return found;
  }

  // Empty where the option is None.
  std::string_view text(const Name& name) const {
    const auto* option = find(names_.options, hash("", name));
    return option ? option->text : "";
  }

  // Zero where the option is None.
  template <class Number = int>
  Number number(const Name& name, const Name& prefix = "") const {
    const auto* option = find(names_.options, hash(prefix, name));
    if (option && !option->number) {
      throw std::invalid_argument(std::string(name.text) + " cannot be " +
                                  std::string(option->text));
    }
    return option ? Number(*option->number) : 0;
  }

 private:
  uint64_t hash(const Name& prefix, const Name& name) const {
    return name.after(prefix.after(scope_));
  }

  template <class Entry>
  static const Entry* find(const std::vector<Entry>& entries, uint64_t hash) {
    for (const Entry& entry : entries) {
      if (entry.name.hash == hash) return &entry;
    }
    return nullptr;
  }

  const TwinmoeCall& call_;
  const TwinmoeNames& names_;
  uint64_t scope_ = 0;
};

}  // namespace twinmoe
