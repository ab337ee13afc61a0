#include "layer/explain.h"

#include <iomanip>
#include <sstream>

namespace twinmoe::layer {
namespace {

using namespace gpu;

// Its texts are all identifiers, which `std::quoted` makes valid JSON of.
class JsonObject {
 public:
  JsonObject& add(const char* key, const auto& value) {
    text_ << (text_.tellp() > 0 ? "," : "") << std::quoted(key) << ':' << std::boolalpha;
    if constexpr (std::is_arithmetic_v<std::remove_cvref_t<decltype(value)>>) {
      text_ << value;
    } else if constexpr (std::is_same_v<decltype(value), const Grid&>) {
      text_ << '[' << value.x << ',' << value.y << ',' << value.z << ']';
    } else {
      text_ << std::quoted(value);
    }
    return *this;
  }

  std::string str() const { return '{' + text_.str() + '}'; }

 private:
  std::ostringstream text_;
};

// In the order of their enums.
constexpr const char* kKernels[] = {"mma", "wgmma", "fused"};
constexpr const char* kWeights[] = {"int4",  "int4_asym", "int8",      "int8_asym",  "fp8",
                                    "nvfp4", "mxfp4",     "same_half", "other_half", "float32"};
constexpr const char* kMaths[] = {"", "folded", "fp8_cores"};
constexpr const char* kGroups[] = {"", "long", "short"};
constexpr const char* kWaits[] = {"all", "inputs", "outputs", "nothing"};

std::string name_of(gemm::Tile tile) {
  return std::to_string(tile.outputs()) + "x" + std::to_string(tile.tokens);
}

std::string name_of(const gemm::Variant& variant) {
  std::string name = std::string(kKernels[int(variant.kernel)]) + "." +
                     kWeights[int(variant.weights)] + "." + name_of(variant.tile);
  for (const char* trait : {kMaths[int(variant.math)], kGroups[int(variant.groups)]}) {
    if (*trait) name += std::string(".") + trait;
  }
  return name;
}

JsonObject describe(const std::string& kernel, const LaunchConfig& config,
                    Pdl::Wait wait = Pdl::kForAll) {
  JsonObject json;
  json.add("kernel", kernel).add("grid", config.grid).add("threads", config.threads);
  json.add("cluster", config.clustered ? config.grid.y : 1);
  json.add("shared_bytes", config.shared_bytes).add("waits_for", kWaits[wait]);
  return json;
}

struct Explainer {
  std::string operator()(const gemm::GemmLaunch& gemm) const {
    return explain_gemm(gemm.config, gemm.variant, gemm.arguments, gemm.arguments.layout.stages);
  }

  std::string operator()(const auto& launch) const {
    if constexpr (requires { launch.wait(); }) {
      return describe(launch.kName, launch.config, launch.wait()).str();
    } else {
      return describe(launch.kName, launch.config).str();
    }
  }
};

}  // namespace

std::string explain(const Launch& launch) { return std::visit(Explainer(), launch); }

std::string explain(const ScatterGrid& launch) { return Explainer()(launch); }

std::string explain_gemm(const LaunchConfig& config, int variant,
                         const gemm::forward::Arguments& arguments, int stages) {
  return describe(name_of(gemm::kVariants[variant]), config, arguments.pdl.wait)
      .add("block_rows", arguments.projection.blocks.shape.capacity)
      .add("stages", stages)
      .add("split_k", std::max(arguments.splits, 1))
      .add("stream_k", arguments.stream_k)
      .add("combines", arguments.combines)
      .str();
}

std::string explain_variants() {
  std::string rows;
  for (const gemm::Variant& variant : gemm::kVariants) {
    JsonObject json;
    json.add("name", name_of(variant)).add("float16", variant.takes(Dtype::kFloat16));
    rows.append(rows.empty() ? "" : ",").append(json.str());
  }
  return '[' + rows + ']';
}

}  // namespace twinmoe::layer
