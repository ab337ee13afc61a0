// A layer's backward pass, and LoRA's part of the forward one. With z for the values before the
// activation, a for those after it, and w for the routing weight, each slot takes:
//
//   forward                              backward
//   z = x W_up^T + u B^T, u = s x A^T    da = dy W_down + dv A,  dv = s dy B
//   a = activation(z)                    dz = w da activation'(z),  dw = da . a
//   y = w a W_down^T + v B^T,            dx = dz W_up + du A,  du = s dz B
//                     v = s w a A^T      dB = dy^T v, dA = dv^T w a;  dB = dz^T u, dA = du^T x
//
// Only u, v and z's first term are saved, by slot, so that a framework may split or fold them with
// the tokens. Everything else has the sorted rows' order.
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
  Lora lora;  // loadable
  Steps steps{};

  RowView of_tokens(const void* data, int width) const {
    return {{data, layer.dtype}, width, grouping.row_tokens};
  }

  SplitRows saved() const {
    const PackedMatrix& up = layer.up;
    return {{{layer.preactivations, layer.dtype}, up.stack * up.rows, grouping.row_slots},
            layer.intermediate(),
            layer.activation.gated(),
            up.paired};
  }

  RowView ranked(const Adapter& adapter) const {
    return lora.ranked_of(adapter, grouping.row_slots);
  }

  const float* weights_of(bool inputs) const {
    return layer.weighted && layer.weight_inputs == inputs ? grouping.row_weights : nullptr;
  }

  void for_each_row(const auto& task) { steps.add(RowTasks{blocks, max_blocks, task}); }

  void copy_factors() {
    const auto copy = [&](const gemm::Factor& given, const gemm::Factor& loadable) {
      if (!given.loadable()) steps.add(gemm::FactorCopy{blocks, max_blocks, given, loadable});
    };
    copy(layer.lora.up.a, lora.up.a), copy(layer.lora.up.b, lora.up.b);
    copy(layer.lora.down.a, lora.down.a), copy(layer.lora.down.b, lora.down.b);
  }

  // By A going forward, and by B going back.
  FactorProduct to_rank(RowView input, const gemm::Factor& factor, RowView output,
                        const float* weights = nullptr) const {
    return {blocks, max_blocks, input, factor, !factor.is_b, output, {}, lora.scale, weights};
  }

  AdaptedRows adapted(SplitRows source, const Adapter& adapter, AdaptedRows::Then then) const {
    return {blocks, max_blocks, source, ranked(adapter), adapter.b, then, layer.activation};
  }
};

class Backward : SortedLayer {
 public:
  Backward(const LayerGradient& gradient, Scratch& scratch)
      : SortedLayer{gradient.layer, {}, {}, 0, {}}, gradient_(gradient), scratch_(scratch) {}

  Steps list() {
    sort();
    const RowView dx{{gradient_.dx, layer.dtype}, layer.hidden()};
    if (layer.weighted) clear_unused({gradient_.weights_gradient, layer.routing.top_k});
    if (layer.batched()) clear_unused(dx);
    if (layer.dense()) {
      const int width = layer.up.stack * layer.up.rows;
      if (moves_result()) spare_ = take(layer.slots(), layer.hidden());
      through_up(in_bfloat16(width), {}, dx);
      return steps;
    }

    spare_ = take(layer.slots(), std::max(layer.hidden(), layer.intermediate()));
    lora = layer.lora.as_loadable(scratch_, layer.routing.experts);
    copy_factors();
    const RowView du = take(layer.slots(), lora.up.rank()), dz = through_down(du);
    RowView rows = dx;
    if (layer.routed) {
      const RowView own = moves_result() ? take(layer.slots(), layer.hidden()) : spare_;
      rows.values.data = own.values.data;
    }
    const RowView x = of_tokens(layer.x, layer.hidden());
    const bool weighs_inputs = layer.weighted && layer.weight_inputs;  // and so du, further down
    if (!weighs_inputs) differentiate_factor(du, x, gradient_.up_gradient.a);
    through_up(dz, du, rows);
    if (weighs_inputs) {
      for_each_row(InputWeightsGradient{grouping.row_weights, x, rows, du, weights_gradient()});
      differentiate_factor(du, x, gradient_.up_gradient.a);
    }
    if (layer.routed) combine(rows);
    return steps;
  }

 private:
  RowView take(int64_t rows, int width) {
    Bfloat16* data;
    scratch_.take(data, rows * width);
    return {{data, Dtype::kBfloat16}, width};
  }

  BlockShape choose_blocks() const {
    using namespace gemm::backward;
    const bool few = layer.grouped() && layer.likely_slots() <= kFewRows * layer.routing.experts;
    return few && suits_few_rows(layer.up) && suits_few_rows(layer.last()) ? kFewRowsShape
                                                                           : kBlockShape;
  }

  void sort() {
    const BlockShape shape = choose_blocks();
    const int slots = layer.slots(), experts = layer.routing.experts;
    max_blocks =
        layer.grouped() ? std::min(slots, slots / shape.capacity + experts) : shape.count(slots);
    if (layer.grouped()) {
      scratch_.take(grouping.block_count, 1);
      scratch_.take(grouping.blocks, max_blocks + 1);
      scratch_.take(grouping.expert_rows, experts);
      scratch_.take(grouping.row_weights, layer.weighted ? slots : 0);
      for (int** array : {&grouping.row_tokens, &grouping.row_slots, &grouping.slot_rows})
        scratch_.take(*array, layer.routed ? slots : 0);
      steps.add(SortRows{{layer.routing, slots, shape, grouping, {}}, layer.batches});
    } else {
      grouping.row_weights = const_cast<float*>(layer.routing.weights.as<float>());
    }
    blocks = {grouping.block_count, grouping.blocks, slots, shape};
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

  void multiply(const RowView& input, const PackedMatrix& matrix, const RowView& ranked,
                const gemm::Factor& a, const RowView& output) {
    steps.add(gemm::BackwardGemm{matrix, blocks, max_blocks, input,
                                 const_cast<Bfloat16*>(output.values.as<Bfloat16>()), ranked, a});
  }

  void differentiate_factor(const RowView& left, const RowView& right,
                            const gemm::Factor& gradient) {
    if (!gradient.rank()) return;
    const RowBlocks each{nullptr, grouping.expert_rows, layer.slots(), {}};
    steps.add(gemm::FactorGradient{each, layer.routing.experts, left, right, gradient});
  }

  RowView weights_gradient() const { return {gradient_.weights_gradient, 1, grouping.row_slots}; }

  // Gives dz, and fills `du`. Act-order needs nothing here, as in the forward pass.
  RowView through_down(const RowView& du) {
    const RowView dy = in_bfloat16(layer.hidden()), da{spare_.values, layer.intermediate()};
    const RowView dz = take(layer.slots(), saved().rows.width),
                  dv = take(layer.slots(), lora.down.rank());
    AdaptedRows rows = adapted(saved(), lora.up, AdaptedRows::kDifferentiate);
    rows.target = dz, rows.inner = da, rows.next = to_rank(dz, lora.up.b, du);
    scratch_.take(rows.span_sums, RowSpans::scratch_octets(layer.slots(), layer.intermediate()));
    // Without LoRA, the forward pass has marked what was clamped; see `Projection::to_save`.
    rows.cut_off = lora.up.rank() ? layer.activation.limit : FLT_MAX;
    rows.keeps_inputs = lora.down.rank() > 0;
    rows.row_weights = weights_of(/*inputs=*/false), rows.weights_gradient = weights_gradient();
    if (layer.down.biased && layer.weighted && !layer.weight_inputs) {
      scratch_.take(rows.bias_terms, layer.slots());
      for_each_row(BiasTerm{dy, layer.down, rows.bias_terms});
    }
    if (lora.down.rank()) steps.add(to_rank(dy, lora.down.b, dv));
    multiply(dy, layer.down, dv, lora.down.a, da);
    steps.add(rows);
    differentiate_factor(dv, da, gradient_.down_gradient.a);
    differentiate_factor(dz, ranked(lora.up), gradient_.up_gradient.b);
    differentiate_factor(dy, ranked(lora.down), gradient_.down_gradient.b);
    return dz;
  }

  // Whether the last GEMM's result is not yet in the order and the dtype of x.
  bool moves_result() const { return layer.up.reordered || layer.dtype != Dtype::kBfloat16; }

  void through_up(const RowView& dz, const RowView& du, const RowView& target) {
    PackedMatrix up = layer.up;
    if (!moves_result()) return multiply(dz, up, du, lora.up.a, target);
    int* inverse;
    const int64_t entries =
        up.reordered ? int64_t{layer.routing.experts} * up.stack * up.columns : 0;
    scratch_.take(inverse, entries);
    steps.add(ElementwiseProblem{entries, InvertOrder{up.order, unsigned(up.columns), inverse}});
    const RowView packed{spare_.values, up.columns};
    for (up.part = 0; up.part < up.stack; ++up.part) {
      multiply(dz.columns(up.part * up.rows, up.rows), up, {}, {}, packed);
      for_each_row(MoveRow{packed, target, {up.columns, inverse}, up.part, up.stack});
    }
    if (du.width)
      steps.add(
          FactorProduct{blocks, max_blocks, du, lora.up.a, false, target, target.values.data});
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
  SortedLayer rows{problem, workspace.grouping, blocks, workspace.max_blocks, workspace.lora};
  const auto& [up, down, scale, ranked] = rows.lora;
  const RowView activated{{workspace.activated, problem.dtype}, problem.intermediate()};
  const FactorProduct to_down =
      rows.to_rank(activated, down.a, rows.ranked(down), rows.weights_of(/*inputs=*/false));
  rows.copy_factors();
  if (!up.rank()) return rows.steps.add(to_down), rows.steps;
  // For act-order's copy of x, `row_tokens` has so far named the slots.
  if (problem.routed && problem.up.reordered)
    rows.steps.add(
        SortRows{{problem.routing, problem.slots(), blocks.shape, rows.grouping, {}}, {}});
  const RowView x = rows.of_tokens(problem.x, problem.hidden());
  rows.steps.add(rows.to_rank(x, up.a, rows.ranked(up), rows.weights_of(/*inputs=*/true)));
  AdaptedRows activate = rows.adapted(rows.saved(), up, AdaptedRows::kActivate);
  activate.inner = activated, activate.next = to_down, activate.span_sums = workspace.span_sums;
  rows.steps.add(activate);
  return rows.steps;
}

Steps adapt_down(const LayerProblem& problem, const Workspace& workspace, RowBlocks blocks) {
  SortedLayer rows{problem, workspace.grouping, blocks, workspace.max_blocks, workspace.lora};
  const RowView outputs{{problem.routed ? workspace.slot_hidden : problem.y, problem.dtype},
                        problem.hidden()};
  const SplitRows halves{outputs, outputs.width / 2, /*two=*/true, /*paired=*/false};
  AdaptedRows add = rows.adapted(halves, rows.lora.down, AdaptedRows::kStore);
  add.target = outputs;
  rows.steps.add(add);
  return rows.steps;
}

Steps backward(const LayerGradient& gradient, Scratch& scratch) {
  return Backward(gradient, scratch).list();
}

}  // namespace twinmoe::layer
