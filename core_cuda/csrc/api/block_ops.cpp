// The whole block. It is one op, since only within one may a kernel rely on what the last one does.
#include "api/layer_ops.h"

namespace twinmoe::ops {
namespace {

// So few tokens are all latency. The router, a shared expert and the others then run side by side.
constexpr int kMaxOverlappedTokens = gemm::kTile64x16.tokens;

constexpr int64_t kMaxAheadBytes = 8 << 20;  // about what arrives while the router runs

class Block {
 public:
  Block(const Call& call, Runner& run, bool may_overlap)
      : call_(call),
        shared_(call.within("shared_")),
        run_(run),
        x_(call.array("x")),
        slots_{x_.shape[0], call.number("router_top_k")},
        has_shared_(shared_.optional_array("up_codes").shape),
        overlaps_(may_overlap && x_.shape[0] <= kMaxOverlappedTokens),
        scratch_{run.scratch_from(0)} {}

  void run() {
    const Tokens tokens{.x = x_,
                        .y = call_.array("y"),
                        .addend = has_shared_ ? take(x_.dtype, x_.shape, x_.count(2)) : Array{},
                        .ids = take(Dtype::kInt32, slots_, slots_[0] * slots_[1]),
                        .weights = take(Dtype::kFloat32, slots_, slots_[0] * slots_[1])};
    const Call router = call_.within("router_");
    RouteProblem choice = read_router(router);
    scratch_.take(choice.routed_tokens, overlaps_);
    const Array gate = add_gate(choice, tokens.y);
    LayerProblem experts = read_experts(call_);
    if (overlaps_ && has_shared_) prefetch_down(choice);
    if (overlaps_) prefetch_heads(choice, experts.up);
    run_router(run_, choice, router.array("weight"), tokens, free_scratch());
    if (has_shared_) run_shared(tokens.addend, gate, choice.routed_tokens);
    if (!has_shared_) call_.ignore_scope("shared_");  // its options cannot be None
    experts.in_block = overlaps_, experts.routed_tokens = choice.routed_tokens;
    run_layer(call_, run_, experts, tokens, free_scratch());
  }

  // All but the routed experts. y is the shared expert's.
  void run_front() {
    const Tokens tokens{x_, call_.array("y"), {}, call_.array("ids"), call_.array("weights")};
    const Call router = call_.within("router_");
    RouteProblem choice = read_router(router);
    const Array gate = add_gate(choice, tokens.y);
    run_router(run_, choice, router.array("weight"), tokens, free_scratch());
    run_shared(tokens.y, gate, nullptr);
  }

 private:
  // Parts that overlap each have scratch of their own. Others take turns with the same.
  int64_t free_scratch() {
    if (overlaps_) scratch_.bytes = round_up(std::max(scratch_.bytes, run_.scratch_bytes), 256);
    return scratch_.bytes;
  }

  Array take(Dtype dtype, const int64_t* shape, int64_t values) {
    char* data;
    free_scratch();
    scratch_.take(data, values * Values{nullptr, dtype}.element_bytes());
    return {data, dtype, shape, 2};
  }

  // The shared expert's second GEMM would otherwise compete with the routed experts for memory.
  void prefetch_down(RouteProblem& choice) const {
    const Array codes = shared_.array("down_codes");
    choice.ahead = codes.as<char>();
    choice.ahead_bytes =
        std::min(codes.count(codes.rank) * Values(codes).element_bytes(), kMaxAheadBytes);
  }

  // With what a shared expert, which is three times its down, leaves of that time.
  void prefetch_heads(RouteProblem& choice, const PackedMatrix& up) const {
    const int64_t left = kMaxAheadBytes - 3 * int64_t{choice.ahead_bytes};
    const int bits = code_bits(up.format, up.codes.dtype), panels = up.stack * up.panels();
    const int64_t panel_bytes = int64_t{up.atoms()} * kAtom * kAtom * bits / 8;
    const int64_t share = left / std::max<int64_t>(slots_[0] * slots_[1] * panels, 1);
    choice.heads = {up.codes.as<char>(), unsigned(panels), unsigned(panel_bytes),
                    unsigned(std::clamp<int64_t>(share / 1024 * 1024, 0, panel_bytes))};
  }

  // Returns the gate's weights. Its logits borrow y, whose rows have at least 16 values.
  Array add_gate(RouteProblem& choice, const Array& y) {
    static_assert(RouteProblem::kMaxParts * sizeof(float) <= 16 * sizeof(Bfloat16));
    const Array gate = shared_.optional_array("gate");
    if (!gate.shape) return {};
    const Array weights = take(Dtype::kFloat32, slots_, slots_[0]);
    choice.gate = gate, choice.gate_logits = y.as<float>();
    choice.gate_weights = weights.as<float>();
    return weights;
  }

  void run_shared(const Array& y, const Array& weights, const unsigned* routed_tokens) {
    const Tokens tokens{.x = x_, .y = y, .addend = {}, .ids = {}, .weights = weights};
    LayerProblem expert = read_experts(shared_);
    expert.in_block = overlaps_, expert.routed_tokens = routed_tokens;
    const int64_t first = free_scratch();
    run_layer(shared_, run_, expert, tokens, first);
    if (!overlaps_) return;
    Runner measurer{run_.call, run_.named, /*measuring=*/true};  // only that counts its bytes
    run_layer(shared_, measurer, expert, tokens, first);
    scratch_.bytes = measurer.scratch_bytes;
  }

  const Call& call_;
  const Call shared_;
  Runner& run_;
  const Array x_;
  const int64_t slots_[2];
  const bool has_shared_, overlaps_;
  Scratch scratch_;
};

}  // namespace

void moe_block(const Call& call, Runner& run) { Block(call, run, true).run(); }

void block_front(const Call& call, Runner& run) { Block(call, run, false).run_front(); }

}  // namespace twinmoe::ops
