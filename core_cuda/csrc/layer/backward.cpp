// A layer's backward pass, and LoRA's part of the forward one. With z for the values before the
// activation, a for those after it, and w for the routing weight, each slot takes:
//
//   forward                              backward
//   z = x W_up^T + u B^T, u = s x A^T    da = dy W_down + dv A,  dv = s dy B
//   a = activation(z)                    dz = w da activation'(z),  dw = da . a
//   y = w a W_down^T + v B^T,            dx = dz W_up + du A,  du = s dz B
//                     v = s w a A^T      dB = dy^T v, dA = dv^T w a;  dB = dz^T u, dA = du^T x
//
// Only z, u and v are saved, by slot, so that a framework may split or fold them with the tokens.
// Everything else has the sorted rows' order.
#include <cfloat>

#include "layer/training.h"

namespace twinmoe::layer {
namespace {

using gemm::FactorProduct;

// A layer's arrays, as its sorted rows see them.
struct SortedLayer {
  const LayerProblem& layer;
  Grouping grouping;
  RowBlocks blocks;
  int max_blocks;
  Steps steps{};

  RowView of_tokens(const void* data, int width) const {
    return {{data, layer.dtype}, width, grouping.row_tokens};
  }

  Preactivations shaped_like_up(Values values, const int* places) const {
    const PackedMatrix& up = layer.up;
    return {{values, up.stack * up.rows, places},
            layer.intermediate(),
            layer.activation.gated(),
            up.paired};
  }

  Preactivations saved() const {
    return shaped_like_up({layer.preactivations, layer.dtype}, grouping.row_slots);
  }
  RowView ranked(const Adapter& adapter) const {
    return layer.lora.ranked_of(adapter, grouping.row_slots);
  }

  const float* weights_of(bool inputs) const {
    return layer.weighted && layer.weight_inputs == inputs ? grouping.row_weights : nullptr;
  }

  void for_each_row(const auto& task) { steps.add(RowTasks{blocks, max_blocks, task}); }

  // By A going forward, and by B going back.
  void to_rank(RowView input, const gemm::Factor& factor, RowView output,
               const float* weights = nullptr) {
    steps.add(FactorProduct{
        blocks, max_blocks, input, factor, !factor.is_b, output, {}, layer.lora.scale, weights});
  }

  void add_from_rank(RowView input, const gemm::Factor& factor, RowView output) {
    steps.add(
        FactorProduct{blocks, max_blocks, input, factor, factor.is_b, output, output.values.data});
  }
};

class Backward : SortedLayer {
 public:
  Backward(const LayerGradient& gradient, Scratch& scratch)
      : SortedLayer{gradient.layer, {}, {}, 0}, gradient_(gradient), scratch_(scratch) {}

  Steps list() {
    sort();
    const RowView dx{{gradient_.dx, layer.dtype}, layer.hidden()};
    if (layer.weighted) clear_unused({gradient_.weights_gradient, layer.routing.top_k});
    if (layer.batched()) clear_unused(dx);
    if (layer.dense()) {
      const int width = layer.up.stack * layer.up.rows;
      if (moves_result()) spare_ = take(layer.slots(), layer.hidden());
      through_up(in_bfloat16(width), dx);
      return steps;
    }

    spare_ = take(layer.slots(), std::max(layer.hidden(), layer.intermediate()));
    const RowView dz = through_down();
    RowView rows = dx;
    if (layer.routed) {
      const RowView own = moves_result() ? take(layer.slots(), layer.hidden()) : spare_;
      rows.values.data = own.values.data;
    }
    through_up(dz, rows);
    finish_inputs(dz, rows);
    if (layer.routed) combine(rows);
    return steps;
  }

 private:
  RowView take(int64_t rows, int width) {
    Bfloat16* data;
    scratch_.take(data, rows * width);
    return {{data, Dtype::kBfloat16}, width};
  }

  void sort() {
    constexpr BlockShape kShape = gemm::backward::kBlockShape;
    const int slots = layer.slots(), experts = layer.routing.experts;
    max_blocks =
        layer.grouped() ? std::min(slots, slots / kShape.capacity + experts) : kShape.count(slots);
    if (layer.grouped()) {
      scratch_.take(grouping.block_count, 1);
      scratch_.take(grouping.blocks, max_blocks + 1);
      scratch_.take(grouping.expert_rows, experts);
      scratch_.take(grouping.row_weights, layer.weighted ? slots : 0);
      for (int** array : {&grouping.row_tokens, &grouping.row_slots, &grouping.slot_rows})
        scratch_.take(*array, layer.routed ? slots : 0);
      steps.add(SortRows{{layer.routing, slots, kShape, grouping, {}}, layer.batches});
    } else {
      grouping.row_weights = const_cast<float*>(layer.routing.weights.as<float>());
    }
    blocks = {grouping.block_count, grouping.blocks, slots, kShape};
  }

  void clear_unused(RowView rows) {
    steps.for_each_row(layer.tokens, ClearRow{rows, layer.batches, grouping.expert_rows});
  }

  // The gradient that arrives, as the GEMM takes it.
  RowView in_bfloat16(int width) {
    RowView given = of_tokens(layer.y, width);
    if (layer.dtype == Dtype::kBfloat16 && !gradient_.shuffled) return given;
    RowView copy = take(layer.tokens, width);
    given.places = nullptr;
    const MoveRow move{given, copy, gradient_.outputs};
    layer.routed ? steps.for_each_row(layer.tokens, move) : for_each_row(move);
    copy.places = grouping.row_tokens;
    return copy;
  }

  void multiply(const RowView& input, const PackedMatrix& matrix, const RowView& output) {
    steps.add(gemm::BackwardGemm{matrix, blocks, max_blocks, input,
                                 const_cast<Bfloat16*>(output.values.as<Bfloat16>())});
  }

  void differentiate_factor(const RowView& left, const RowView& right,
                            const gemm::Factor& gradient) {
    const RowBlocks each{nullptr, grouping.expert_rows, layer.slots(), {}};
    steps.add(gemm::FactorGradient{each, layer.routing.experts, left, right, gradient});
  }

  RowView weights_gradient() const { return {gradient_.weights_gradient, 1, grouping.row_slots}; }

  // Gives dz. Act-order needs nothing here, as in the forward pass.
  RowView through_down() {
    const Adapter& lora = layer.lora.down;
    const RowView dy = in_bfloat16(layer.hidden()), da{spare_.values, layer.intermediate()};
    const RowView dz = take(layer.slots(), saved().rows.width),
                  dv = take(layer.slots(), lora.rank());
    multiply(dy, layer.down, da);
    if (lora.rank()) to_rank(dy, lora.b, dv), add_from_rank(dv, lora.a, da);
    // Without LoRA, the forward pass has marked what was clamped; see `Projection::to_save`.
    for_each_row(
        ActivationGradient{.activation = layer.activation,
                           .cut_off = layer.lora.up.rank() ? layer.activation.limit : FLT_MAX,
                           .saved = saved(),
                           .target = shaped_like_up(dz.values, nullptr),
                           .gradient = da,
                           .keeps_inputs = lora.rank() > 0,
                           .row_weights = weights_of(/*inputs=*/false),
                           .weights_gradient = weights_gradient(),
                           .dy = dy,
                           .down = layer.down});
    if (lora.rank()) {
      differentiate_factor(dv, da, gradient_.down_gradient.a);
      differentiate_factor(dy, ranked(lora), gradient_.down_gradient.b);
    }
    return dz;
  }

  // Whether the last GEMM's result is not yet in the order and the dtype of x.
  bool moves_result() const { return layer.up.reordered || layer.dtype != Dtype::kBfloat16; }

  void through_up(const RowView& dz, const RowView& target) {
    PackedMatrix up = layer.up;
    if (!moves_result()) return multiply(dz, up, target);
    int* inverse;
    const int64_t entries =
        up.reordered ? int64_t{layer.routing.experts} * up.stack * up.columns : 0;
    scratch_.take(inverse, entries);
    steps.add(ElementwiseProblem{entries, InvertOrder{up.order, unsigned(up.columns), inverse}});
    const RowView packed{spare_.values, up.columns};
    for (up.part = 0; up.part < up.stack; ++up.part) {
      multiply(dz.columns(up.part * up.rows, up.rows), up, packed);
      for_each_row(MoveRow{packed, target, {up.columns, inverse}, up.part, up.stack});
    }
  }

  // Adds LoRA's share to each row's dx, and applies routing weights that multiply the inputs.
  void finish_inputs(const RowView& dz, const RowView& dx) {
    const Adapter& lora = layer.lora.up;
    const RowView x = of_tokens(layer.x, layer.hidden()), du = take(layer.slots(), lora.rank());
    if (lora.rank()) {
      to_rank(dz, lora.b, du);
      differentiate_factor(dz, ranked(lora), gradient_.up_gradient.b);
      add_from_rank(du, lora.a, dx);
    }
    if (layer.weighted && layer.weight_inputs)
      for_each_row(InputWeightsGradient{grouping.row_weights, x, dx, du, weights_gradient()});
    if (lora.rank()) differentiate_factor(du, x, gradient_.up_gradient.a);
  }

  void combine(const RowView& rows) {
    steps.add(TokenSum{.slot_rows = grouping.slot_rows,
                       .rows = rows.values.data,
                       .addend = layer.addend,
                       .y = gradient_.dx,
                       .tokens = layer.tokens,
                       .top_k = layer.routing.top_k,
                       .hidden = layer.hidden(),
                       .row_count = layer.slots(),
                       .weights = {},
                       .dtype = layer.dtype});
  }

  const LayerGradient& gradient_;
  Scratch& scratch_;
  RowView spare_{};  // takes each GEMM's result in turn
};

}  // namespace

Steps adapt_up(const LayerProblem& problem, const Workspace& workspace, RowBlocks blocks) {
  SortedLayer rows{problem, workspace.grouping, blocks, workspace.max_blocks};
  const auto& [up, down, scale, ranked] = problem.lora;
  const RowView activated{{workspace.activated, problem.dtype}, problem.intermediate()};
  if (up.rank()) {
    // For act-order's copy of x, `row_tokens` has so far named the slots.
    if (problem.routed && problem.up.reordered)
      rows.steps.add(
          SortRows{{problem.routing, problem.slots(), blocks.shape, rows.grouping, {}}, {}});
    const RowView x = rows.of_tokens(problem.x, problem.hidden());
    rows.to_rank(x, up.a, rows.ranked(up), rows.weights_of(/*inputs=*/true));
    rows.add_from_rank(rows.ranked(up), up.b, rows.saved().rows);
    rows.for_each_row(Activate{problem.activation, rows.saved(), activated});
  }
  if (down.rank())
    rows.to_rank(activated, down.a, rows.ranked(down), rows.weights_of(/*inputs=*/false));
  return rows.steps;
}

Steps adapt_down(const LayerProblem& problem, const Workspace& workspace, RowBlocks blocks) {
  SortedLayer rows{problem, workspace.grouping, blocks, workspace.max_blocks};
  const Adapter& down = problem.lora.down;
  const RowView outputs{{problem.routed ? workspace.slot_hidden : problem.y, problem.dtype},
                        problem.hidden()};
  rows.add_from_rank(rows.ranked(down), down.b, outputs);
  return rows.steps;
}

Steps backward(const LayerGradient& gradient, Scratch& scratch) {
  return Backward(gradient, scratch).list();
}

}  // namespace twinmoe::layer
