// The ops that run on tokens.
#include "api/layer_ops.h"

#include "layer/tiling.h"

namespace twinmoe::ops {
namespace {

// Long batches run in passes. That keeps indices within 32 bits and their scratch bounded.
constexpr int kMaxPassSlots = 1 << 20;
constexpr int kMaxPassLogits = 1 << 23;

// The array from element `index` on.
template <class Elements>
Elements from(Elements array, int64_t index) {
  if (array.data) array.data = array.template as<char>() + index * Values(array).element_bytes();
  return array;
}

Activation read_activation(const Call& call) {
  using enum Activation::Kind;
  Activation activation = call.choice<Activation>(
      "hidden_act", {{"silu", {.kind = kSigmoid}},
                     {"swiglu_oai", {.kind = kSigmoid, .linear = 1.702f, .offset = 1}},
                     {"gelu_tanh", {.kind = kSigmoid, .linear = 1.5957691f, .cubic = 0.07135482f}},
                     {"gelu", {.kind = kGelu}},
                     {"situ", {.kind = kSitu}},
                     {"relu2", {.kind = kRelu2}}});
  if (const double limit = call.number<double>("clamp")) activation.limit = limit;
  return activation;
}

void take_batches(const Call& call, LayerProblem& problem, const Batches& batches) {
  const Array x = call.array("x"), y = call.array("y");
  problem.tokens = batches.rows();
  problem.dtype = y.dtype;
  problem.x = x.data;
  problem.y = y.data;
  problem.routing.experts = batches.experts;
  problem.routing.top_k = 1;
  problem.batches = batches;
  problem.batch_invariant = call.number("batch_invariant") != 0;
}

}  // namespace

LayerProblem read_layer(const Call& call) {
  LayerProblem problem = read_experts(call);
  const Array scales = call.optional_array("x_scales");
  problem.x_scales = scales.as<float>(), problem.x_in_fp8 = scales.shape != nullptr;
  problem.x_quantized = call.number("x_quantized") != 0;
  if (const double fill = call.number<double>("fill")) problem.fill = fill;
  call.ignore({"dtype"});  // which y has
  return problem;
}

void run_layer(const Call& call, Runner& run, LayerProblem problem, const Tokens& tokens,
               int64_t scratch) {
  const auto& [x, y, addend, ids, weights] = tokens;
  const int top_k = problem.routing.top_k = ids.shape ? ids.shape[1] : 1;
  problem.routed = ids.shape != nullptr, problem.weighted = weights.shape != nullptr;
  problem.dtype = y.dtype;
  problem.batch_invariant = call.number("batch_invariant") != 0;
  // A gate apart from up doubles the global scales, for which shorter passes leave room.
  const int64_t pass = std::min<int64_t>(kMaxPassSlots / problem.up.stack / top_k,
                                         layer::tokens_at_once(problem, x.shape[0]));
  for (int64_t first = 0; first < x.shape[0]; first += pass) {
    problem.tokens = std::min(pass, x.shape[0] - first);
    problem.x = from(x, first * x.shape[1]).data;
    problem.addend = from(addend, first * y.shape[1]).data;
    problem.y = from(y, first * y.shape[1]).data;
    problem.routing.ids = from(ids, first * top_k);
    problem.routing.weights = from(weights, first * top_k);
    run.layer(problem, scratch);
    if (problem.x_scales) problem.x_scales += pass * ceil_div(problem.hidden(), kLongGroup);
    const auto skip = [&](void*& saved, int width) {
      if (saved) saved = static_cast<uint16_t*>(saved) + pass * top_k * width;
    };
    skip(problem.preactivations, problem.up.stack * problem.up.rows);
    skip(problem.lora.ranked, problem.lora.rank());
  }
}

RouteProblem read_scoring(const Call& call) {
  RouteProblem problem{};
  problem.bias = call.optional_array("bias");
  problem.expert_scales = call.optional_array("expert_scales");
  using enum Scoring;
  problem.scoring = call.choice<Scoring>(
      "scoring", {{"softmax", kSoftmax}, {"sigmoid", kSigmoid}, {"sqrt_softplus", kSqrtSoftplus}});
  problem.renormalize = call.number("renormalize") != 0;
  problem.scaling_factor = call.number<double>("scaling_factor");
  return problem;
}

RouteProblem read_router(const Call& call) {
  RouteProblem problem = read_scoring(call);
  problem.selection_bias = call.optional_array("selection_bias");
  problem.top_k = call.number("top_k");
  problem.groups = call.number("num_groups");
  problem.top_groups = call.number("top_groups");
  const Array table = call.optional_array("table");
  problem.table = table, problem.token_ids = call.optional_array("token_ids");
  problem.vocabulary = table.shape ? count_rows("router.table", table.shape[0]) : 0;
  problem.rate_by_max = call.choice<bool>("group_scoring", {{"max", true}, {"top2", false}});
  return problem;
}

void run_router(Runner& run, RouteProblem problem, const Array& weight, const Tokens& tokens,
                int64_t scratch) {
  problem.weight = weight, problem.experts = weight.shape[0], problem.hidden = weight.shape[1];
  problem.logits = reinterpret_cast<float*>(run.scratch_from(scratch));
  const int64_t pass = std::min(kMaxPassLogits / problem.experts, kMaxPassSlots);
  for (int64_t first = 0; first < tokens.x.shape[0]; first += pass) {
    problem.tokens = std::min(pass, tokens.x.shape[0] - first);
    problem.x = from(tokens.x, first * problem.hidden);
    problem.ids = from(tokens.ids, first * problem.top_k).as<int32_t>();
    problem.weights = from(tokens.weights, first * problem.top_k).as<float>();
    run(problem, scratch + problem.scratch_bytes());
    if (problem.gate_weights) problem.gate_weights += pass;
    problem.token_ids = from(problem.token_ids, pass);
  }
}

LayerProblem read_experts(const Call& call) {
  const int hidden = call.number("hidden_size"), intermediate = call.number("intermediate_size");
  const Array input_scales = call.optional_array("input_scales");
  LayerProblem problem{};
  problem.routing.experts = call.array("up_codes").shape[0];
  problem.activation = read_activation(call);
  problem.up = read_matrix(call, "up_", problem.activation.gated() ? 2 : 1, intermediate, hidden);
  problem.down = read_matrix(call, "down_", 1, hidden, intermediate);
  problem.weight_inputs = call.number("weight_inputs") != 0;
  problem.quantizing = read_quantizing(call);
  problem.input_scales = input_scales.as<float>();
  problem.calibrated = input_scales.shape != nullptr;
  return problem;
}

void read_expert_map(const Call& call, LayerProblem& problem) {
  if (const Array map = call.optional_array("expert_map"); map.shape) {
    Routing& routing = problem.routing;
    routing.map = map.as<int>(), routing.mapped_ids = count_rows("expert_map", map.shape[0]);
    problem.fill *= std::min(float(routing.experts) / routing.mapped_ids, 1.f);
  }
}

void moe(const Call& call, Runner& run) {
  LayerProblem problem = read_layer(call);
  read_expert_map(call, problem);
  run_layer(call, run, problem, Tokens::read(call));
}

void run_batches(const Call& call, Runner& run, LayerProblem problem) {
  take_batches(call, problem, read_batches(call, "x", kMaxSortedRows));
  if (problem.tokens == 0) return;
  const Array weights = call.optional_array("weights");
  problem.routing.weights = weights;
  problem.weighted = weights.shape != nullptr;

  const double expected = call.number<double>("expected_count");
  if (expected) problem.fill = std::clamp(expected / problem.batches.capacity, 1e-9, 1.0);
  problem.unknown_fill = !expected && !call.has("fill");
  run.layer(problem);
}

void moe_batched(const Call& call, Runner& run) { run_batches(call, run, read_layer(call)); }

void grouped_matmul(const Call& call, Runner& run) {
  const int hidden = call.number("hidden_size"), intermediate = call.number("intermediate_size");
  const Array y = call.array("y");
  const PackedMatrix down = read_matrix(call, "down_", 1, hidden, intermediate);
  LayerProblem problem{};
  take_batches(call, problem, read_ragged_batches(call, "x"));
  if (problem.tokens == 0) return;
  // A GEMM alone has no activation function, no routing and 16-bit inputs.
  call.ignore({"hidden_act", "clamp", "weight_inputs"});
  if (call.choice<bool>("projection", {{"gate_up", false}, {"down", true}})) {
    call.ignore_scope("up_");
    problem.up = down;
    return run.layer(problem);
  }

  problem.up = read_matrix(call, "up_", y.width() / intermediate, intermediate, hidden);
  if (!down.reordered && problem.up.stack == 1) {
    problem.unpairs = problem.up.paired;
    return run.layer(problem);
  }

  // Act-order has permuted the channels, or kept gate and up apart, which a further pass undoes.
  problem.y = call.array("scratch").data;
  const HalfRows packed{{problem.y, 2 * problem.up.rows}, y.dtype};
  for (; problem.up.part < problem.up.stack; ++problem.up.part) {
    run.layer(problem, round_up(problem.tokens * packed.rows.stride, 256));
    const Unshuffled target{half_rows(y), down, problem.up.paired, problem.up.part};
    run(RowProblem{{problem.batches, problem.up.rows / kChunk}, RowJob{packed, target}});
  }
}

void linear(const Call& call, Runner& run) {
  LayerProblem problem{};
  problem.routing.experts = 1;
  problem.quantizing = read_quantizing(call);
  problem.up = read_matrix(call, "", 1, call.number("out_features"), call.number("in_features"));
  run_layer(call, run, problem, {call.array("x"), call.array("y"), {}, {}, {}});
}

void route(const Call& call, Runner& run) {
  const Tokens tokens{call.array("x"), {}, {}, call.array("ids"), call.array("weights")};
  run_router(run, read_router(call), call.array("weight"), tokens);
}

}  // namespace twinmoe::ops
