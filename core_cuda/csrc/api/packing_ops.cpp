// The ops that convert weights.
#include <bit>

#include "api/ops.h"

namespace twinmoe::ops {
namespace {

// The FP8 formats are packed alike, and differ only in how they are quantized.
struct Recipe {
  Format format;
  SharedBy shared_by = SharedBy::kNothing;
};

Recipe read_recipe(const Call& call, const Name& prefix = "") {
  using enum Format;
  return call.choice<Recipe>("format",
                             {{"int4", {kInt4}},
                              {"int4_asym", {kInt4Asym}},
                              {"int8", {kInt8}},
                              {"int8_asym", {kInt8Asym}},
                              {"fp8", {kFp8}},
                              {"fp8_tensor", {kFp8, SharedBy::kMatrix}},
                              {"fp8_block", {kFp8, SharedBy::kBlockOfRows}},
                              {"nvfp4", {kNvfp4, SharedBy::kMatrix}},
                              {"mxfp4", {kMxfp4}},
                              {"unquantized", {kUnquantized}}},
                             prefix);
}

// The array `rows`, if given, picks and orders the stored rows.
RowSource read_rows(const Call& call, int stored_rows, bool stacked) {
  const Array chosen = call.optional_array("rows");
  return {.stored_rows = stored_rows,
          .chosen = chosen.as<int>(),
          .rows = chosen.shape ? static_cast<int>(chosen.shape[2]) : stored_rows,
          .parts = call.optional_array("odd").shape ? 2 : 1,
          .stacked = stacked};
}

// Calls `body` with an unsigned integer of the size of `array`'s elements, to move them unchanged.
template <class Body>
void with_element_bits(const Array& array, Body body) {
  const int bytes = Values(array).element_bytes();
  bytes == 4 ? body(uint32_t{}) : bytes == 2 ? body(uint16_t{}) : body(uint8_t{});
}

Format read_format(const Call& call) { return read_recipe(call).format; }

// See `PackedMatrix::group_shift`.
int shift_of(unsigned group_size) { return group_size ? std::countr_zero(group_size) : 31; }

}  // namespace

PackedMatrix read_matrix(const Call& call, const Name& prefix, int parts, int rows, int columns) {
  const auto group_size = call.number<unsigned>("group_size", prefix);
  const Array scales = call.optional_array("scales", prefix);
  const Array order = call.optional_array("order", prefix);
  const Array bias = call.optional_array("bias", prefix);
  const int stack = order.shape ? order.shape[1] : 1;
  return {.format = read_recipe(call, prefix).format,
          .codes = call.optional_array("codes", prefix),
          .scales = scales,
          .bias = bias,
          .zeros = call.optional_array("zeros", prefix).as<uint8_t>(),
          .global_scales = call.optional_array("global_scales", prefix).as<float>(),
          .order = order.as<int>(),
          .rows = rows * parts / stack,
          .columns = columns,
          .groups = scales.shape ? static_cast<int>(scales.shape[2]) : 0,
          .group_shift = shift_of(group_size),
          .reordered = order.shape != nullptr,
          .biased = bias.shape != nullptr,
          .paired = parts > stack,
          .stack = stack,
          .part = 0};
}

void quantize(const Call& call, Runner& run) {
  const Array even = call.array("even"), odd = call.optional_array("odd");
  if (even.count(3) == 0) return;
  const auto group_size = call.number<unsigned>("group_size");
  const auto describe = [&](const Name& prefix) -> PackedMatrix {
    const bool paired = odd.shape;
    return {.format = read_format(call),
            .codes = call.array("codes"),
            .scales = call.optional_array("scales", prefix),
            .bias = {},
            .zeros = call.optional_array("zeros", prefix).as<uint8_t>(),
            .global_scales = call.optional_array("global_scales", prefix).as<float>(),
            .order = nullptr,
            .rows = int(even.shape[1]) << paired,
            .columns = even.width(),
            .groups = int(call.array("scales").shape[2]),
            .group_shift = shift_of(group_size),
            .reordered = false,
            .biased = false,
            .paired = paired,
            .stack = 1,
            .part = 0};
  };
  QuantizeProblem problem{
      .experts = int(even.shape[0]),
      .weights = {even, odd},
      .result = describe(""),
      .recipe = {call.number<float>("steps"),
                 even.dtype == Dtype::kFloat16 ? Dtype::kFloat16 : Dtype::kBfloat16},
      .shared_by = read_recipe(call).shared_by,
      .given = describe("given_"),
      .only_exact = call.number("only_exact") != 0,
      .measures = false,
      .matrices = call.array("scratch").as<Span>()};
  if (problem.shared_by == SharedBy::kMatrix) {
    const int64_t bytes = 2 * problem.experts * sizeof(Span);
    run(ElementwiseProblem{bytes / 4, Clear{call.array("scratch").as<int>()}}, bytes);
    QuantizeProblem first = problem;
    first.measures = true;
    run(first);
  }
  run(problem);
}

void pack_codes(const Call& call, Runner& run) {
  const Array even = call.array("even"), order = call.optional_array("order");
  const Array packed = call.array("packed");
  const auto layout = call.choice<StoredLayout>(
      "layout",
      {{"rows", StoredLayout::kRows}, {"gptq", StoredLayout::kGptq}, {"awq", StoredLayout::kAwq}});
  with_codec(read_format(call), even.dtype, [&]<class Codec>(Codec) {
    using Element = PackCodes<Codec::kBits>;
    const int fields = 8 * Values(even).element_bytes() / Codec::kBits;
    const int major = even.shape[1] * (layout == StoredLayout::kGptq ? fields : 1);
    const int minor = even.shape[2] * (layout == StoredLayout::kGptq ? 1 : fields);
    const int rows = layout == StoredLayout::kRows ? major : minor;
    const int columns = layout == StoredLayout::kRows ? minor : major;
    const Element element{
        .stored = {even.as<uint32_t>(), call.optional_array("odd").as<uint32_t>()},
        .layout = layout,
        .source = read_rows(call, rows, order.shape && order.shape[1] == 2),
        .stored_columns = columns,
        .order = order.as<int>(),
        .columns = order.shape ? static_cast<int>(order.shape[2]) : columns,
        .padding = Codec::kZero,
        .packed = packed.as<uint32_t>()};
    run(ElementwiseProblem{packed.count(3) * Element::kPerAtom, element});
  });
}

void pack_scales(const Call& call, Runner& run) {
  const Array even = call.array("even"), packed = call.array("packed");
  with_element_bits(even, [&]<class Bits>(Bits) {
    const PackScales<Bits> element{
        .stored = {even.as<Bits>(), call.optional_array("odd").as<Bits>()},
        .source = read_rows(call, even.shape[1], call.number("stacked")),
        .stored_groups = static_cast<int>(even.shape[2]),
        .groups = call.number("groups"),
        .packed = packed.as<Bits>()};
    run(ElementwiseProblem{packed.count(4), element});
  });
}

void unpack(const Call& call, Runner& run) {
  call.ignore({"group_size"});  // which the results' shapes reflect
  const Array codes = call.array("codes"), order = call.optional_array("order");
  const int rows = call.number("rows"), part = call.number("part");
  const auto columns = call.number<unsigned>("columns");
  const RowSource source{.stored_rows = rows,
                         .chosen = call.optional_array("row_order").as<int>(),
                         .rows = rows,
                         .parts = call.number("parts"),
                         .stacked = order.shape && order.shape[1] == 2};

  int* const inverse = order.shape ? call.array("scratch").as<int>() : nullptr;
  if (order.shape) {
    run(ElementwiseProblem{order.count(3), InvertOrder{order.as<int>(), columns, inverse}},
        order.count(3) * sizeof(int));
  }
  with_codec(read_format(call), codes.dtype, [&]<class Codec>(Codec) {
    using Element = UnpackCodes<Codec::kBits>;
    const Element element{codes.as<uint32_t>(),
                          source,
                          part,
                          inverse,
                          columns,
                          call.array("stored_codes").as<uint32_t>()};
    run(ElementwiseProblem{codes.count(2) * kAtom * (columns / Element::kColumns), element});
  });

  const auto unpack_values = [&](const Name& name, const RowSource& from) {
    const Array packed = call.optional_array(name), stored = call.optional_array(name, "stored_");
    if (!packed.shape) return;
    with_element_bits(packed, [&]<class Bits>(Bits) {
      const UnpackScales<Bits> element{
          packed.as<Bits>(), from, part, stored.width(), int(packed.shape[2]), stored.as<Bits>()};
      run(ElementwiseProblem{packed.count(4), element});
    });
  };
  unpack_values("scales", source);
  unpack_values("zeros", source);
  unpack_values("bias", source);
  unpack_values("global_scales", {1, nullptr, 1, source.parts, source.stacked});  // one row each
}

void identify(const Call& call, Runner& run) {
  const auto sampled = [&](const Name& name) -> Identify::Sampled {
    const Array array = call.optional_array(name);
    if (!array.shape || array.shape[0] == 0) return {};
    const int64_t bytes = array.count(array.rank) * Values(array).element_bytes();
    return {array.as<uint32_t>(), bytes / array.shape[0] / 4};
  };
  const Array identity = call.array("identity");
  run(ElementwiseProblem{identity.shape[0] * kLanes,
                         Identify{{sampled("up_codes"), sampled("up_scales"), sampled("down_codes"),
                                   sampled("down_scales")},
                                  identity.as<Identity>()}});
}

void dequantize(const Call& call, Runner& run) {
  const Array weight = call.array("weight");
  const int part = call.number("part");
  PackedMatrix matrix =
      read_matrix(call, "", call.number("parts"), call.number("rows"), call.number("columns"));
  if (!matrix.paired) matrix.part = part;
  with_codec(matrix.format, matrix.codes.dtype, [&]<class Codec>(Codec) {
    const Dequantize<Codec> element{matrix, part, call.optional_array("row_order").as<int>(),
                                    weight.as<float>()};
    run(ElementwiseProblem{weight.count(2) * element.per_row(), element});
  });
}

}  // namespace twinmoe::ops
