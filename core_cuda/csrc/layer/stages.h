// The steps of a layer, which every back end takes in this order and rounds at the same points:
//
//   group -> quantize x -> gate and up GEMM, activation -> quantize -> down GEMM -> combine
//
// Steps that a problem does not need are left out. These are not the stages of a GEMM's pipeline.
#pragma once

#include <optional>
#include <stdexcept>

#include "common/errors.h"
#include "formats/elementwise.h"
#include "gemm/projection.h"
#include "layer/training.h"
#include "layer/workspace.h"
#include "tokens/combine.h"
#include "tokens/rows.h"
#include "tokens/to_float16.h"

namespace twinmoe::layer {

using gemm::Projection;

// If the GEMM needs its inputs in float16, points it at those and returns the job that makes them.
// The converted tokens overwrite a quantized copy that `quantize_x` left in the same place.
inline std::optional<Float16Rows> redirect_to_float16(const LayerProblem& problem,
                                                      const Workspace& workspace,
                                                      Projection& projection) {
  if (!workspace.tiling.folds() || problem.dtype != Dtype::kBfloat16) return std::nullopt;
  const bool of_tokens = projection.input != workspace.activated;
  void* const tokens = problem.dense() ? workspace.copied_x : problem.y;
  const Float16Rows rows{.source = projection.input,
                         .target = of_tokens ? tokens : workspace.activated,
                         .count = of_tokens ? problem.tokens : problem.slots(),
                         .width = projection.matrix.columns,
                         .blocks = problem.batched() ? projection.blocks : RowBlocks{},
                         .readers = of_tokens ? workspace.grouping.slot_rows : nullptr,
                         .readers_each = of_tokens ? problem.routing.top_k : 1,
                         .weights = projection.row_weights,
                         .factors = workspace.row_factors};
  projection.input = rows.target;
  projection.row_weights = rows.factors;
  return rows;
}

// `Backend` supplies:
//   prepare()            groups the slots by expert, if there is routing
//   convert(projection)  may point it at inputs of another type
//   reorder(projection)  points it at a copy of each slot's inputs, in its expert's act-order
//   project(projection)  a grouped GEMM
//   run(problem)         an elementwise pass, a pass over rows, or LoRA's steps
//   combine(sum)         adds up each token's rows
template <class Backend>
class StageOrder {
 public:
  StageOrder(const LayerProblem& problem, const Workspace& workspace, Backend& backend)
      : problem_(problem), workspace_(workspace), backend_(backend) {
    if (workspace.bytes > problem.scratch_bytes) throw std::invalid_argument(kScratchTooSmall);
  }

  void run() {
    const PackedMatrix up = calibrate(problem_.up, 0, GlobalScale::of_up(problem_.input_scales));
    const PackedMatrix down = calibrate(problem_.down, 1, down_scale());
    backend_.prepare();
    const void* const x = quantize_x();
    Projection first{.matrix = up,
                     .blocks = blocks(),
                     .input = x,
                     .input_rows = sorts_x() ? nullptr : workspace_.grouping.row_tokens,
                     .output = problem_.dense() ? problem_.y : workspace_.activated,
                     .row_weights = problem_.weight_inputs ? row_weights() : nullptr,
                     .weight_inputs = true,
                     .activation = {},
                     .span_scales = problem_.quantizing == Quantizing::kFp8};
    backend_.convert(first);
    if (problem_.unpairs) first.unpairs = true, std::swap(first.output, first.preactivations);
    if (problem_.dense()) return project_x(first);
    activate(first);
    project_down(down);
    if (!problem_.routed) return;
    backend_.combine({.slot_rows = workspace_.grouping.slot_rows,
                      .rows = workspace_.slot_hidden,
                      .addend = problem_.addend,
                      .y = problem_.y,
                      .tokens = problem_.tokens,
                      .top_k = problem_.routing.top_k,
                      .hidden = problem_.hidden(),
                      .row_count = problem_.slots(),
                      .weights = {},
                      .dtype = problem_.dtype});
  }

 private:
  HalfRows rows(const void* data, int width) const { return {{data, 2 * width}, problem_.dtype}; }

  GlobalScale down_scale() const { return GlobalScale::of_down(problem_.input_scales); }
  const float* row_weights() const { return workspace_.grouping.row_weights; }

  RowShape shape_of(int count, int width) const {
    return {problem_.batched() ? problem_.batches : Batches::plain(count), width / kChunk};
  }

  RowBlocks blocks() const {
    const Grouping& grouping = workspace_.grouping;
    return {grouping.block_count, grouping.blocks, problem_.slots(), workspace_.tiling.blocks};
  }

  // Gives the matrix global scales that also undo its inputs' calibrated scale.
  PackedMatrix calibrate(PackedMatrix matrix, int index, GlobalScale inputs) {
    if (!problem_.calibrated) return matrix;
    const DivideByInputScales element{matrix.global_scales, matrix.global_scales_each(), inputs,
                                      workspace_.global_scales[index]};
    backend_.run(ElementwiseProblem{problem_.routing.experts * element.each, element});
    matrix.global_scales = element.divided;
    return matrix;
  }

  // The FP8 tensor cores need the tokens sorted by expert.
  bool sorts_x() const { return workspace_.tiling.fp8_cores() && problem_.routed; }

  // Where the quantized x goes. If it borrows y, that gets its result only after the copy's last
  // reader.
  HalfRows copy_of_x() const {
    const void* data = problem_.dense() ? workspace_.copied_x
                       : sorts_x()      ? workspace_.slot_hidden
                                        : problem_.y;
    return rows(data, problem_.hidden());
  }

  Fp8Operands operands(HalfRows target, int width, int group_shift, bool of_tokens) const {
    if (!of_tokens || !sorts_x()) return {target.rows, width, group_shift};
    return {target.rows, width, group_shift, workspace_.grouping.slot_rows, problem_.routing.top_k};
  }

  template <bool OfTokens>
  void quantize(BySlot source, HalfRows target, int count, int width, GlobalScale scale) {
    RowShape shape = shape_of(count, width);
    if (problem_.quantizing == Quantizing::kNvfp4) {
      if (OfTokens) shape.group_shift = kSpanShift;
      return backend_.run(RowProblem{shape, RowJob{source, RoundedNvfp4<OfTokens>{target, scale}}});
    }
    shape.group_shift = problem_.quantizing == Quantizing::kFp8 ? kSpanShift : kWholeRow;
    if (workspace_.tiling.fp8_cores())
      return backend_.run(
          RowProblem{shape, RowJob{source, operands(target, width, shape.group_shift, OfTokens)}});
    backend_.run(RowProblem{shape, RowJob{source, RoundedFp8{target}}});
  }

  // An `x_quantized` x still needs encoding for the FP8 tensor cores, which does not change its
  // values.
  const void* quantize_x() {
    if (problem_.x_in_fp8) return decode_x();
    const bool ready = problem_.x_quantized && !workspace_.tiling.fp8_cores();
    if (problem_.quantizing == Quantizing::kNone || ready) return problem_.x;
    const int hidden = problem_.hidden();
    quantize<true>({rows(problem_.x, hidden), {}, nullptr}, copy_of_x(), problem_.tokens, hidden,
                   GlobalScale::of_up(problem_.input_scales));
    return copy_of_x().rows.data;
  }

  const void* decode_x() {
    const int hidden = problem_.hidden();
    const Strided scales{problem_.x_scales, int(sizeof(float)) * ceil_div(hidden, kLongGroup)};
    const GivenFp8 given{{{}, {problem_.x, hidden}, scales, kSpanShift}};
    const HalfRows target = copy_of_x();
    const RowShape shape = shape_of(problem_.tokens, hidden);
    if (workspace_.tiling.fp8_cores()) {
      const GivenFp8Operands sink{operands(target, hidden, kSpanShift, true), given};
      backend_.run(RowProblem{shape, RowJob{given, sink}});
    } else {
      backend_.run(RowProblem{shape, RowJob{given, target}});
    }
    return target.rows.data;
  }

  void project_x(Projection up) {
    const PackedMatrix& matrix = up.matrix;
    if (matrix.reordered && problem_.batched()) {
      const Dtype dtype = workspace_.tiling.folds() ? Dtype::kFloat16 : problem_.dtype;
      const int stride = 2 * matrix.columns;
      const RowJob job{Reordered{{{up.input, stride}, dtype}, matrix},
                       HalfRows{{workspace_.slot_hidden, stride}, dtype}};
      backend_.run(RowProblem{shape_of(problem_.slots(), matrix.columns), job});
      up.input = workspace_.slot_hidden;
    } else if (matrix.reordered) {
      backend_.reorder(up);
    }
    backend_.project(up);
  }

  // The gate and up GEMMs, which leave down's inputs in `activated`.
  void activate(Projection up) {
    const int width = problem_.intermediate();
    const HalfRows activated = rows(workspace_.activated, width);
    up.preactivations = problem_.preactivations, up.row_slots = workspace_.grouping.row_slots;
    if (problem_.lora.up.rank()) {
      up.output = nullptr;  // LoRA adds to the saved values, and then activates them
    } else {
      up.saved_limit = problem_.activation.limit;
    }
    if (up.matrix.stack == 2) {
      project_x(up);
      up.matrix.part = 1;
    }
    up.activation = problem_.activation;
    if (workspace_.tiling.requantizes) up.quantizing = problem_.quantizing;
    up.output_scale = down_scale();
    project_x(up);
    if (problem_.lora.rank()) backend_.run(adapt_up(problem_, workspace_, blocks()));
    if (problem_.quantizing == up.quantizing) return;
    // Looking up the slots' rows takes longer than quantizing a few unused ones.
    const bool all_rows = !problem_.calibrated && problem_.fill == 1;
    quantize<false>(
        {activated, problem_.routing, all_rows ? nullptr : workspace_.grouping.slot_rows},
        activated, problem_.slots(), width, down_scale());
  }

  // Act-order needs nothing here: up's rows were packed in the order of down's columns.
  void project_down(const PackedMatrix& matrix) {
    Projection down{.matrix = matrix,
                    .blocks = blocks(),
                    .input = workspace_.activated,
                    .input_rows = nullptr,
                    .output = problem_.routed ? workspace_.slot_hidden : problem_.y,
                    .row_weights = problem_.weight_inputs ? nullptr : row_weights(),
                    .weight_inputs = false,
                    .activation = {},
                    .span_scales = problem_.quantizing == Quantizing::kFp8};
    backend_.convert(down);
    backend_.project(down);
    if (problem_.lora.down.rank()) backend_.run(adapt_down(problem_, workspace_, blocks()));
  }

  const LayerProblem& problem_;
  const Workspace& workspace_;
  Backend& backend_;
};

}  // namespace twinmoe::layer
