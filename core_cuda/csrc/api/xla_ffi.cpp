// XLA FFI handlers. They only translate buffers and attributes for the C ABI.
#include <algorithm>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "api/names.h"
#include "xla/ffi/api/ffi.h"

namespace {

namespace ffi = xla::ffi;

constexpr size_t kMaxKnownCalls = 1024;  // on each thread

const char* dtype_name(ffi::DataType type) {
  switch (type) {
    case ffi::BF16:
      return "bfloat16";
    case ffi::F16:
      return "float16";
    case ffi::F32:
      return "float32";
    case ffi::S32:
      return "int32";
    case ffi::S64:
      return "int64";
    case ffi::U8:
      return "uint8";
    case ffi::F8E4M3FN:
      return "float8_e4m3fn";
    case ffi::PRED:
      return "bool";
    default:
      return "of this XLA buffer";
  }
}

ffi::Error run(int32_t device, void* stream, ffi::RemainingArgs operands,
               ffi::RemainingRets results, std::string_view op, std::string_view names,
               std::string_view options) {
  if (!op.ends_with(twinmoe::declared::kOverload)) {
    return ffi::Error::InvalidArgument(
        "this program is from a twinmoe that packed weights differently; export it again");
  }
  op.remove_suffix(twinmoe::declared::kOverload.size());

  std::vector<TwinmoeArray> arrays;
  arrays.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size() + results.size(); ++i) {
    const ffi::AnyBuffer buffer = i < operands.size()
                                      ? *operands.get<ffi::AnyBuffer>(i)
                                      : **results.get<ffi::AnyBuffer>(i - operands.size());
    const auto shape = buffer.dimensions();
    if (shape.size() > TWINMOE_MAX_RANK) return ffi::Error::InvalidArgument("too many axes");
    arrays.push_back({buffer.untyped_data(),
                      dtype_name(buffer.element_type()),
                      static_cast<int64_t>(shape.size()),
                      {}});
    std::copy(shape.begin(), shape.end(), arrays.back().shape);
  }

  // The three texts, each ended by a zero, and then all else that parsing depends on.
  thread_local std::string key;
  key.clear();
  for (const std::string_view text : {op, names, options}) key.append(text).push_back(0);
  for (const TwinmoeArray& array : arrays) key.append(array.dtype);
  const auto describe = [&](const std::string& texts, const TwinmoeNames* parsed) {
    const char* const after_op = texts.data() + op.size() + 1;
    return TwinmoeCall{texts.data(), after_op, arrays.data(), after_op + names.size() + 1,
                       device,       stream,   parsed};
  };

  // Outside a command buffer this runs for every call, and parsing would be much of its time. A
  // call is remembered once it has run unparsed, which checks its names.
  thread_local std::unordered_map<std::string, std::optional<TwinmoeNames>> known;
  const auto found = known.find(key);
  const TwinmoeCall call = describe(key, found == known.end() ? nullptr : &*found->second);
  if (const char* error = twinmoe_run(&call)) return ffi::Error::Internal(error);
  if (!call.parsed) {
    if (known.size() >= kMaxKnownCalls) known.clear();
    auto& [texts, parsed] = *known.try_emplace(key).first;
    parsed.emplace(describe(texts, nullptr));
  }
  return ffi::Error::Success();
}

// Adds what both platforms' handlers take: any arrays, and the three texts of a TwinmoeCall.
template <class Binding>
auto with_call(Binding binding) {
  return std::move(binding)
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("op")
      .template Attr<std::string_view>("arrays")
      .template Attr<std::string_view>("options");
}

constexpr auto kRunOnCpu = [](auto... call) { return run(TWINMOE_CPU, nullptr, call...); };

XLA_FFI_Error* cpu_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = with_call(ffi::Ffi::Bind()).To(kRunOnCpu).release();
  return handler->Call(frame);
}

ffi::Error raise_failure(int32_t device) {
  const char* const error = twinmoe_take_failure(device);
  return error ? ffi::Error::Internal(error) : ffi::Error::Success();
}

constexpr auto kRaiseOrRun = [](int32_t device, auto... call) {
  const ffi::Error earlier = raise_failure(device);
  return earlier.failure() ? earlier : run(device, call...);
};

template <auto Run, ffi::Traits... Traits>
XLA_FFI_Error* cuda_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      with_call(ffi::Ffi::Bind().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<void*>>())
          .To(Run, {Traits...})
          .release();
  return handler->Call(frame);
}

// XLA prepares every op of a program before it records or launches any, even for a replay.
XLA_FFI_Error* prepare_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler =
      ffi::Ffi::BindPrepare().Ctx<ffi::DeviceOrdinal>().To(raise_failure).release();
  return handler->Call(frame);
}

}  // namespace

void* twinmoe_xla_handler(const char* kind) {
  const std::unordered_map<std::string_view, XLA_FFI_Handler*> handlers{
      {"cpu", cpu_handler},
      {"cuda", cuda_handler<run>},
      {"recordable", cuda_handler<run, ffi::Traits::kCmdBufferCompatible>},
      {"reporting", cuda_handler<kRaiseOrRun>},
      {"prepare", prepare_handler}};
  const auto found = handlers.find(kind);
  return found == handlers.end() ? nullptr : reinterpret_cast<void*>(found->second);
}

void twinmoe_xla_api_version(int* major, int* minor) {
  *major = XLA_FFI_API_MAJOR;
  *minor = XLA_FFI_API_MINOR;
}
