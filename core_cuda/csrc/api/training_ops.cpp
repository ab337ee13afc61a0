// The layer's forward pass that saves, with LoRA, and the backward passes.
#include "api/layer_ops.h"
#include "layer/training.h"

namespace twinmoe::ops {
namespace {

// The factors of gate and up, and of down, whose names start with `prefix`.
std::pair<Adapter, Adapter> read_adapters(const Call& call, const Name& prefix,
                                          const LayerProblem& problem) {
  const auto factor = [&](std::initializer_list<Name> names, bool is_b, Channels channels,
                          bool reordered = false) {
    gemm::Factor made{{}, {}, Dtype::kBfloat16, is_b, channels, channels.width, reordered};
    int part = 0;
    for (const Name& name : names) {
      const Array array = call.optional_array(name, prefix);
      if (array.rank == 3) {
        made.parts[part] = array.data, made.ranks[part] = array.shape[is_b ? 2 : 1];
        made.dtype = array.dtype;
      }
      ++part;
    }
    if (is_b) made.length *= part;
    return made;
  };
  const Channels hidden{problem.hidden()}, inner{problem.intermediate(), problem.down.order};
  const Channels raised{inner.width, inner.order, problem.up.paired};
  const bool reordered = problem.down.reordered;
  const Adapter down{factor({"down_a"}, false, inner, reordered), factor({"down_b"}, true, hidden)};
  if (!problem.activation.gated())
    return {{factor({"up_a"}, false, hidden), factor({"up_b"}, true, raised, reordered)}, down};
  return {{factor({"gate_a", "up_a"}, false, hidden),
           factor({"gate_b", "up_b"}, true, raised, reordered)},
          down};
}

LayerProblem with_saved(const Call& call, LayerProblem problem) {
  problem.saves = true, problem.preactivations = call.array("preactivations").data;
  const auto [up, down] = read_adapters(call, "lora_", problem);
  problem.lora = {up, down, float(call.number<double>("lora_scale")),
                  call.optional_array("ranked").data};
  return problem;
}

template <class Gradient>
void run_backward(Runner& run, const Gradient& gradient) {
  Scratch scratch{run.scratch_from(0)};
  const Steps steps = layer::backward(gradient, scratch);
  run(steps, scratch.bytes);
}

// For `problem`'s routing, if it has one, and all rows of dy.
layer::LayerGradient read_gradient(const Call& call, LayerProblem problem) {
  const Array dy = call.array("dy");
  problem.routing.top_k = std::max(problem.routing.top_k, 1);
  problem.tokens = count_rows("x", dy.count(dy.rank - 1), kMaxSortedRows);
  problem.dtype = dy.dtype, problem.y = dy.data;
  if (problem.batched()) problem.routing.experts = problem.batches.experts;
  call.ignore({"batch_invariant"});  // which the backward pass always is
  layer::LayerGradient gradient{};
  gradient.layer = problem, gradient.dx = call.array("dx").data;
  return gradient;
}

void run_experts_backward(const Call& call, Runner& run, LayerProblem problem) {
  const Array weights = call.optional_array("weights");
  problem.routing.weights = weights, problem.weighted = weights.shape != nullptr;
  problem.x = call.optional_array("x").data;
  layer::LayerGradient gradient = read_gradient(call, with_saved(call, problem));
  gradient.weights_gradient = call.array("d_weights");
  std::tie(gradient.up_gradient, gradient.down_gradient) = read_adapters(call, "d_", problem);
  call.ignore({"d_gate_a", "d_gate_b"});  // which are empty without a gate
  run_backward(run, gradient);
}

}  // namespace

void moe_forward(const Call& call, Runner& run) {
  LayerProblem problem = with_saved(call, read_layer(call));
  read_expert_map(call, problem);
  run_layer(call, run, problem, Tokens::read(call), 0);
}

void moe_batched_forward(const Call& call, Runner& run) {
  run_batches(call, run, with_saved(call, read_layer(call)));
}

void moe_backward(const Call& call, Runner& run) {
  LayerProblem problem = read_experts(call);
  problem.routed = call.optional_array("ids").shape != nullptr;
  if (problem.routed) problem.routing = read_ids(call, problem.routing.experts);
  read_expert_map(call, problem);
  problem.addend = call.optional_array("addend").data;
  run_experts_backward(call, run, problem);
}

void moe_batched_backward(const Call& call, Runner& run) {
  LayerProblem problem = read_experts(call);
  problem.batches = read_batches(call, "dy", kMaxSortedRows);
  run_experts_backward(call, run, problem);
}

void grouped_matmul_backward(const Call& call, Runner& run) {
  const LayerProblem experts = read_experts(call);
  const bool of_down = call.choice<bool>("projection", {{"gate_up", false}, {"down", true}});
  LayerProblem problem{};
  problem.up = of_down ? experts.down : experts.up;
  problem.batches = read_ragged_batches(call, "dy");
  layer::LayerGradient gradient = read_gradient(call, problem);
  if (!of_down) {
    gradient.shuffled = experts.up.paired || experts.down.reordered;
    gradient.outputs = {experts.intermediate(), experts.down.order, experts.up.paired};
  }
  run_backward(run, gradient);
}

void linear_backward(const Call& call, Runner& run) {
  LayerProblem problem{};
  problem.routing.experts = 1;
  problem.up = read_matrix(call, "", 1, call.number("out_features"), call.number("in_features"));
  run_backward(run, read_gradient(call, problem));
}

void route_backward(const Call& call, Runner& run) {
  const Array x = call.array("x"), ids = call.array("ids"), weight = call.array("weight");
  RouteProblem router = read_scoring(call);
  router.tokens = count_rows("x", x.shape[0], kMaxSortedRows);
  router.hidden = x.width(), router.experts = weight.shape[0], router.top_k = ids.width();
  router.x = x, router.weight = weight, router.ids = ids.as<int32_t>();
  run_backward(
      run, layer::RouteGradient{.router = router,
                                .weights_gradient = call.array("d_weights").as<float>(),
                                .addend = call.optional_array("addend").data,
                                .dx = call.array("dx").data,
                                .has_bias = call.optional_array("bias").shape != nullptr,
                                .has_scales = call.optional_array("expert_scales").shape != nullptr,
                                .of_parameters = call.number("of_parameters") != 0,
                                .weight = call.array("d_weight"),
                                .bias = call.array("d_bias"),
                                .expert_scales = call.array("d_expert_scales")});
}

void sum_rows_backward(const Call& call, Runner& run) {
  const Array dy = call.array("dy"), rows = call.array("rows"), values = call.array("values");
  const int hidden = dy.width(), count = count_rows("outputs", values.shape[0]);
  TokenSumGradient sum{rows.as<int>(), call.optional_array("weights"),
                       rows.width(),   count_rows("rows, flattened,", rows.count(2)),
                       count,          {dy, hidden},
                       nullptr,        call.optional_array("failed").as<unsigned>()};
  Scratch scratch{run.scratch_from(0)};
  scratch.take(sum.readers, count);
  Steps steps;
  steps.for_each_row(count, ClearRow{{{sum.readers, Dtype::kFloat32}, 2}});
  steps.for_each_row(dy.shape[0], FindReaders{sum,
                                              {values, hidden},
                                              {call.array("d_weights"), 1},
                                              call.optional_array("padding").as<uint8_t>(),
                                              {call.array("d_addend"), hidden}});
  steps.for_each_row(count, SumReaders{sum, {call.array("d_values"), hidden}});
  run(steps, scratch.bytes);
}

}  // namespace twinmoe::ops
