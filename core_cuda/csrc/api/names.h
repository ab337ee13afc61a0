// A call's names, dtypes and options, parsed. A repeated call finds them without reading any text.
#pragma once

#include <algorithm>
#include <charconv>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "api/twinmoe.h"
#include "common/scalars.h"
#include "declarations.h"  // written by api/generate_declarations.py

namespace twinmoe {

// Not constexpr, so a call of it stops the compiler, whose message then shows the wrong literal.
void no_op_declares_this_name();

// An argument's name, or a part of one, with its hash. The compiler checks and hashes a literal.
struct Name {
  std::string_view text;
  uint64_t hash = 0, shift = 1;

  consteval Name(const char* literal) : Name(std::string_view(literal)) {
    if (!std::ranges::binary_search(declared::kWords, text)) no_op_declares_this_name();
  }

  explicit constexpr Name(std::string_view word) : text(word) {
    constexpr uint64_t kBase = 0x100000001b3;
    for (const char letter : word) hash = hash * kBase + letter, shift *= kBase;
  }

  // The hash of a text whose hash is `earlier`, followed by this name.
  constexpr uint64_t after(uint64_t earlier) const { return earlier * shift + hash; }
};

// Entries in the order given, which an op finds by hash. It makes dozens of lookups on every call.
template <class Entry>
class NameTable {
 public:
  static constexpr size_t kMaxEntries = 64;  // as many as a torch op may have arguments

  NameTable() { entries_.reserve(24); }  // calls seldom have more

  const std::vector<Entry>& entries() const { return entries_; }

  void add(const Entry& entry) {
    if (entries_.size() == kMaxEntries) throw std::invalid_argument("too many arguments");
    uint8_t slot = first_slot(entry.name.hash);
    while (positions_[slot]) ++slot;
    entries_.push_back(entry);
    positions_[slot] = entries_.size();
  }

  const Entry* find(uint64_t hash) const {
    for (uint8_t slot = first_slot(hash); positions_[slot]; ++slot) {
      const Entry& entry = entries_[positions_[slot] - 1];
      if (entry.name.hash == hash) return &entry;
    }
    return nullptr;
  }

 private:
  static uint8_t first_slot(uint64_t hash) { return hash * 0x9e3779b97f4a7c15 >> 56; }

  std::vector<Entry> entries_;
  uint8_t positions_[256] = {};  // open addressing: an index in entries_ plus 1, or 0 if free
};

}  // namespace twinmoe

// Points into the text of the call that it was parsed from, which must outlive it.
struct TwinmoeNames {
  struct Array {
    twinmoe::Name name;
    twinmoe::Dtype dtype;
    size_t index;  // in TwinmoeCall::arrays
  };

  struct Option {
    twinmoe::Name name;
    std::string_view text;
    std::optional<double> number;
  };

  twinmoe::NameTable<Array> arrays;
  twinmoe::NameTable<Option> options;

  explicit TwinmoeNames(const TwinmoeCall& call) {
    for (std::string_view rest = call.names; !rest.empty();) {
      const size_t index = arrays.entries().size();
      arrays.add(
          {twinmoe::Name(take_until(' ', rest)), parse_dtype(call.arrays[index].dtype), index});
    }
    for (std::string_view rest = call.options; !rest.empty();) {
      const twinmoe::Name name(take_until('=', rest));
      const std::string_view text = take_until(' ', rest);
      double number = 0;
      const bool numeric = std::from_chars(text.begin(), text.end(), number).ptr == text.end();
      options.add({name, text, numeric ? std::optional(number) : std::nullopt});
    }
  }

 private:
  static std::string_view take_until(char end, std::string_view& text) {
    const std::string_view word = text.substr(0, text.find(end));
    text.remove_prefix(word.size() + (word.size() < text.size()));
    return word;
  }

  static twinmoe::Dtype parse_dtype(std::string_view name) {
    using enum twinmoe::Dtype;
    if (name == "bfloat16") return kBfloat16;
    if (name == "float16") return kFloat16;
    if (name == "float32") return kFloat32;
    if (name == "int32") return kInt32;
    if (name == "int64") return kInt64;
    if (name == "uint8" || name == "float8_e4m3fn" || name == "bool") return kUint8;
    throw std::invalid_argument("unsupported dtype " + std::string(name));
  }
};
