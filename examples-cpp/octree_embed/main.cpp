// The front of OctFormer on a scan, without libtorch: the patch embedding, and one positional encoding.
#include <optional>
#include <tenon/sparse.hpp>

#include "common/options.hpp"
#include "common/safetensors.hpp"
#include "common/scan.hpp"

namespace {

namespace sparse = tenon::sparse;

constexpr const char* kUsage = R"(usage: octree_embed [SCAN.bin] [options]
  SCAN.bin         float32 rows (x, y, z, ...); by default a scan in TENON_DATA, or a simulated one
  --columns N      columns in the scan (default 3)
  --radius R       half the side of the octree's cube; by default the largest coordinate
  --weights FILE   safetensors with OctFormer's names, for the input features "LP"; by default random
  --device NAME    cpu or gpu; by default both
  --output FILE    the tokens, as raw float32 [nodes, 96])";

constexpr int64_t kDepth = 11, kInputChannels = 6;

class Embedding {
 public:
  Embedding(const tenon::Context& context, const demo::Safetensors* weights) : context_(context), weights_(weights) {
    int64_t channels = kInputChannels;
    for (const auto& [name, width, stride] : {std::tuple("convs.0", 24, 1),
                                              {"downsamples.0", 48, 2},
                                              {"convs.1", 48, 1},
                                              {"downsamples.1", 96, 2},
                                              {"proj", 96, 1}}) {
      stem_.emplace_back(layer(std::string("patch_embed.") + name, stride, channels, width), stride);
      stem_.back().first.conv.epilogue.activation = tenon::Activation::relu;
      channels = width;
    }
    position_ = layer("layers.0.blocks.0.cpe", 1, 1, channels);
  }

  // A token for each non-empty node two depths above the leaves.
  tenon::Tensor operator()(tenon::Tensor x, const sparse::Octree& octree) const {
    int64_t depth = kDepth;
    for (const auto& [conv, stride] : stem_) x = conv(x, octree, depth), depth -= stride - 1;
    return (*position_)(x, octree, depth, x);
  }

 private:
  // A convolution with its batch norm. One channel a group makes it depthwise.
  sparse::OctreeConv layer(const std::string& name, int stride, int64_t group_channels, int64_t width) {
    const auto stored = [&](const char* part) { return (*weights_)["backbone." + name + part].on(context_); };
    const int64_t taps = stride == 1 ? 27 : 8;
    sparse::OctreeConv made(stride == 1 ? "333" : "222", stride, true,
                            weights_ ? stored(".conv.weights")
                                     : demo::Array::normal(random_, {taps, group_channels, width}, 0.1f).on(context_),
                            group_channels == 1 ? width : 1);
    if (weights_)
      made.conv.fold_batch_norm(context_, stored(".bn.weight"), stored(".bn.bias"), stored(".bn.running_mean"),
                                stored(".bn.running_var"), 1e-5);
    return made;
  }

  tenon::Context context_;
  const demo::Safetensors* weights_;
  std::mt19937 random_{1};
  std::vector<std::pair<sparse::OctreeConv, int>> stem_;
  std::optional<sparse::OctreeConv> position_;
};

// (x, y, z) from -1 to 1.
demo::Array scaled_points(const demo::Array& scan, const demo::Options& options) {
  demo::Array points{{scan.shape[0], 3}, {}};
  float radius = 1e-6f;
  for (size_t i = 0; i < scan.values.size(); ++i) {
    if (i % static_cast<size_t>(scan.shape[1]) >= 3) continue;
    points.values.push_back(scan.values[i]);
    radius = std::max(radius, std::fabs(scan.values[i]));
  }
  if (!options["--radius"].empty()) radius = options.number("--radius", 1e-6f, 1e9f);
  for (float& value : points.values) value /= radius;
  return points;
}

// ocnn's "L" and "P": each leaf's mean position within its cell, and within the cube.
tenon::Tensor input_features(const tenon::Context& context, const sparse::Octree& octree) {
  const std::vector<float> cells = context.download<float>(octree.leaves());
  demo::Array features{{octree.leaves().size(0), kInputChannels}, std::vector<float>(2 * cells.size())};
  for (size_t i = 0; i < cells.size(); ++i) {
    features.values[i / 3 * 6 + i % 3] = cells[i] - std::floor(cells[i]) - 0.5f;
    features.values[i / 3 * 6 + i % 3 + 3] = std::ldexp(cells[i], 1 - kDepth) - 1;
  }
  return features.on(context);
}

demo::Array embed(tenon::Device device, const demo::Array& scaled, const demo::Safetensors* weights) {
  const tenon::Context context(device);
  const Embedding embedding(context, weights);
  const tenon::Tensor points = scaled.on(context);
  const auto build = [&] { return sparse::Octree(sparse::Frame(context), points, {kDepth}); };
  const sparse::Octree octree = build();
  const tenon::Tensor features = input_features(context, octree), tokens = embedding(features, octree);
  std::printf("%-5s  %lld leaves, %lld tokens; %.3f ms to build the octree, %.3f ms with the maps and layers\n",
              device.name().c_str(), static_cast<long long>(features.size(0)), static_cast<long long>(tokens.size(0)),
              demo::microseconds(context, build) / 1000,
              demo::microseconds(context, [&] { embedding(features, build()); }) / 1000);
  return {{tokens.size(0), tokens.size(1)}, context.download<float>(tokens)};
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] {
    const demo::Options options(argc, argv, kUsage, {"scan"},
                                {{"scan", ""},
                                 {"--columns", "3"},
                                 {"--radius", ""},
                                 {"--weights", ""},
                                 {"--device", "both"},
                                 {"--output", ""}});
    const demo::Array points =
        scaled_points(demo::load_scan(options["scan"], options.number<int64_t>("--columns", 3, 1024)), options);
    std::optional<demo::Safetensors> weights;
    if (!options["--weights"].empty()) weights.emplace(options["--weights"]);
    demo::Array tokens;
    for (const auto device : options.devices(tenon_sparse_prepare))
      tokens = embed(device, points, weights ? &*weights : nullptr);
    if (!options["--output"].empty()) tokens.write(options["--output"]);
    return 0;
  });
}
