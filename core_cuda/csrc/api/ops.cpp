// The ops by name: each reads its call into a problem and hands that to a back end.
#include <algorithm>
#include <bit>

#include "api/call.h"
#include "api/problems.h"
#include "marlin/workspace.h"

namespace twinmoe {
namespace {

// Long batches run in passes. That keeps indices within 32 bits and their scratch bounded.
constexpr int kMaxPassSlots = 1 << 20;
constexpr int kMaxPassLogits = 1 << 23;

// Runs an op's problems, or only notes the scratch that they need.
struct Runner {
  const TwinmoeCall& call;
  bool measuring;
  int64_t scratch_bytes = 0;

  template <class Problem>
  void operator()(const Problem& problem, int64_t bytes = 0) {
    scratch_bytes = std::max(scratch_bytes, bytes);
    if (measuring) return;
    if (bytes > Call(call).array("scratch").shape[0]) {
      throw std::invalid_argument("the scratch is too small; was this traced by another release?");
    }
    if (call.device == TWINMOE_CPU) return cpu::run(problem);
#ifdef TWINMOE_CUDA_ARCHITECTURES
    gpu::run(problem, {static_cast<int>(call.device), call.stream});
#else
    throw std::runtime_error(
        "twinmoe was built without CUDA and cannot take GPU arrays; reinstall it with nvcc on "
        "PATH");
#endif
  }
};

// The array from element `index` on.
Array from(Array array, int64_t index) {
  const int bytes = array.dtype == Dtype::kInt64                                     ? 8
                    : array.dtype == Dtype::kInt32 || array.dtype == Dtype::kFloat32 ? 4
                                                                                     : 2;
  if (array.data) array.data = static_cast<char*>(array.data) + index * bytes;
  return array;
}

int64_t count(const Array& array, int rank) {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis) product *= array.shape[axis];
  return product;
}

Format read_format(const Call& call) {
  const std::string_view name = call.text("format");
  if (name == "int4") return Format::kInt4;
  if (name == "unquantized") return Format::kUnquantized;
  throw std::invalid_argument("unknown format " + std::string(name));
}

PackedMatrix read_matrix(const Call& call, Array codes, Array scales, int rows, int columns) {
  const auto group_size = call.number<unsigned>("group_size");
  return {.format = read_format(call),
          .codes = codes,
          .scales = scales,
          .rows = rows,
          .columns = columns,
          .groups = scales.shape ? static_cast<int>(scales.shape[2]) : 0,
          .group_shift = group_size ? std::countr_zero(group_size) : 31};
}

template <class Element>
StoredRows<Element> read_stored(const Call& call, int width) {
  const Array even = call.array("even"), odd = call.optional_array("odd");
  return {static_cast<const Element*>(even.data), static_cast<const Element*>(odd.data),
          static_cast<int>(even.shape[1]), width};
}

void moe(const Call& call, Runner& run) {
  const Array x = call.array("x"), y = call.array("y"), addend = call.optional_array("addend");
  const Array ids = call.optional_array("ids"), weights = call.optional_array("weights");
  const Array gate_up = call.array("gate_up_codes"), down = call.array("down_codes");
  const int hidden = call.number("hidden_size"), intermediate = call.number("intermediate_size");
  const int experts = down.shape[0], top_k = ids.shape ? ids.shape[1] : 1;
  const int64_t pass = kMaxPassSlots / top_k;
  for (int64_t first = 0; first < x.shape[0]; first += pass) {
    const MoeProblem problem{
        .tokens = static_cast<int>(std::min(pass, x.shape[0] - first)),
        .dtype = x.dtype,
        .x = from(x, first * hidden).data,
        .addend = from(addend, first * hidden).data,
        .y = from(y, first * hidden).data,
        .routing = {from(ids, first * top_k), from(weights, first * top_k), experts, top_k},
        .gate_up = read_matrix(call, gate_up, call.optional_array("gate_up_scales"),
                               2 * intermediate, hidden),
        .down = read_matrix(call, down, call.optional_array("down_scales"), hidden, intermediate),
        .batch_invariant = call.number("batch_invariant") != 0,
        .scratch = call.array("scratch").data};
    run(problem, marlin::Workspace(problem).bytes);
  }
}

void route(const Call& call, Runner& run) {
  const Array x = call.array("x"), weight = call.array("weight");
  const int experts = weight.shape[0], hidden = weight.shape[1], top_k = call.number("top_k");
  const int64_t pass = std::min(kMaxPassLogits / experts, kMaxPassSlots);
  for (int64_t first = 0; first < x.shape[0]; first += pass) {
    const RouteProblem problem{
        .tokens = static_cast<int>(std::min(pass, x.shape[0] - first)),
        .hidden = hidden,
        .experts = experts,
        .x = from(x, first * hidden),
        .weight = weight,
        .selection_bias = call.optional_array("selection_bias"),
        .top_k = top_k,
        .groups = call.number("num_groups"),
        .top_groups = call.number("top_groups"),
        .softmax = call.text("scoring") == "softmax",
        .renormalize = call.number("renormalize") != 0,
        .scaling_factor = static_cast<float>(call.number<double>("scaling_factor")),
        .ids = static_cast<int32_t*>(from(call.array("ids"), first * top_k).data),
        .weights = static_cast<float*>(from(call.array("weights"), first * top_k).data),
        .logits = static_cast<float*>(call.array("scratch").data)};
    run(problem, int64_t{problem.tokens} * experts * sizeof(float));
  }
}

void quantize(const Call& call, Runner& run) {
  const Array weight = call.array("weight"), scales = call.array("scales");
  const int columns = weight.shape[2], group_size = call.number("group_size");
  with_half_type(scales.dtype, [&]<class Scale>(Scale) {
    const QuantizeInt4<Scale> element{.weight = weight,
                                      .columns = columns,
                                      .group_size = group_size ? group_size : columns,
                                      .groups = static_cast<int>(scales.shape[2]),
                                      .codes = static_cast<uint32_t*>(call.array("codes").data),
                                      .scales = static_cast<Scale*>(scales.data)};
    run(ElementwiseProblem{count(scales, 3), element});
  });
}

void pack_codes(const Call& call, Runner& run) {
  const Array even = call.array("even"), packed = call.array("packed");
  const int per_word = even.dtype == Dtype::kBfloat16 || even.dtype == Dtype::kFloat16 ? 2 : 1;
  with_codec(read_format(call), even.dtype, [&]<class Codec>(Codec) {
    const PackCodes<Codec> element{read_stored<uint32_t>(call, even.shape[2] / per_word),
                                   static_cast<uint32_t*>(packed.data)};
    run(ElementwiseProblem{count(packed, 4) / per_word, element});
  });
}

void pack_scales(const Call& call, Runner& run) {
  const Array even = call.array("even"), packed = call.array("packed");
  const auto move = [&]<class Bits>(Bits) {
    const PackScales<Bits> element{read_stored<Bits>(call, even.shape[2]),
                                   static_cast<int>(packed.shape[2]),
                                   static_cast<Bits*>(packed.data)};
    run(ElementwiseProblem{count(packed, 4), element});
  };
  even.dtype == Dtype::kFloat32 ? move(uint32_t{}) : move(uint16_t{});
}

void dequantize(const Call& call, Runner& run) {
  const Array codes = call.array("codes"), weight = call.array("weight");
  const int row_step = call.number("row_step");
  const PackedMatrix matrix = read_matrix(call, codes, call.optional_array("scales"),
                                          weight.shape[1] * row_step, weight.shape[2]);
  with_codec(matrix.format, codes.dtype, [&]<class Codec>(Codec) {
    const Dequantize<Codec> element{matrix, call.number("first_row"), row_step,
                                    static_cast<float*>(weight.data)};
    run(ElementwiseProblem{count(weight, 3), element});
  });
}

constexpr std::pair<std::string_view, void (*)(const Call&, Runner&)> kOps[] = {
    {"moe", moe},
    {"route", route},
    {"quantize", quantize},
    {"pack_codes", pack_codes},
    {"pack_scales", pack_scales},
    {"dequantize", dequantize},
};

// Exceptions stop here, at the C boundary.
const char* dispatch(Runner& runner) {
  try {
    for (const auto& [name, op] : kOps) {
      if (name != runner.call.op) continue;
      op(Call(runner.call), runner);
      return nullptr;
    }
    return "unknown op";
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

}  // namespace
}  // namespace twinmoe

const char* twinmoe_scratch_bytes(const TwinmoeCall* call, int64_t* bytes) {
  twinmoe::Runner runner{*call, /*measuring=*/true};
  const char* error = twinmoe::dispatch(runner);
  *bytes = runner.scratch_bytes;
  return error;
}

const char* twinmoe_run(const TwinmoeCall* call) {
  twinmoe::Runner runner{*call, /*measuring=*/false};
  return twinmoe::dispatch(runner);
}

const char* twinmoe_cuda_architectures() {
#ifdef TWINMOE_CUDA_ARCHITECTURES
  return TWINMOE_CUDA_ARCHITECTURES;
#else
  return "";
#endif
}
