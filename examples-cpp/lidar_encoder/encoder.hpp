// The sparse encoders of the SECOND and CenterPoint detectors, with mmdetection3d's layer names.
#pragma once

#include <optional>
#include <tenon/sparse.hpp>

#include "common/safetensors.hpp"

namespace lidar {

namespace sparse = tenon::sparse;

enum class Network { second, centerpoint };

inline sparse::VoxelOptions voxel_options(Network network) {
  sparse::VoxelOptions options =
      network == Network::second ? sparse::VoxelOptions{{0.05, 0.05, 0.1}, {0, -40, -3}, {70.4, 40, 1}, 5, 40000}
                                 : sparse::VoxelOptions{{0.075, 0.075, 0.2}, {-54, -54, -5}, {54, 54, 3}, 10, 120000};
  options.spatial_shape = network == Network::second ? tenon::Shape{41, 1600, 1408} : tenon::Shape{41, 1440, 1440};
  return options;
}

class Encoder {
 public:
  // Without `weights` they are random, for `channels` inputs. CenterPoint's residual additions can be left out.
  Encoder(const tenon::Context& context, Network network, tenon::DType dtype, const demo::Safetensors* weights,
          int64_t channels, bool residuals = true)
      : context_(context), dtype_(dtype), weights_(weights), channels_(channels) {
    const bool second = network == Network::second;
    const int64_t widths[] = {16, 32, 64, second ? 64 : 128};
    const auto stage = [](int level, int index) {
      return "encoder_layers.encoder_layer" + std::to_string(level + 1) + "." + std::to_string(index);
    };
    const auto same = sparse::Window::submanifold({3, 3, 3});
    const auto add_module = [&](const std::string& name, const sparse::Window& window, int64_t width) {
      add(name + ".0", name + ".1", window, width);
    };

    add_module("conv_input", same, 16);
    for (int level = 0; level < 4; ++level) {
      const auto down = sparse::Window::regular({3, 3, 3}, {2}, {level == 3 ? 0 : 1, 1, 1});
      if (level > 0) add_module(second ? stage(level, 0) : stage(level - 1, 2), down, widths[level]);
      for (int index = 0; index < 2; ++index) {
        if (second && level + index > 0) add_module(stage(level, level == 0 ? 0 : index + 1), same, widths[level]);
        if (second) continue;
        const std::string block = stage(level, index);
        add(block + ".conv1", block + ".bn1", same, widths[level]);
        add(block + ".conv2", block + ".bn2", same, widths[level]);
        layers_.back().closes_block = residuals;
      }
    }
    add_module("conv_out", sparse::Window::regular({3, 1, 1}, {2, 1, 1}), 128);
  }

  int64_t input_channels() const { return layers_.front().conv.output_first().size(4); }

  sparse::SparseTensor operator()(sparse::SparseTensor x) const {
    sparse::SparseTensor before = x;
    for (const Layer& layer : layers_)
      before = std::exchange(x, layer.closes_block ? layer.conv(x, before) : layer.conv(x));
    return x;
  }

 private:
  struct Layer {
    sparse::Conv conv;
    bool closes_block = false;
  };

  // A whole detector's checkpoint has the encoder under a prefix.
  demo::Array stored(const std::string& name) const {
    for (const char* prefix : {"middle_encoder.", "pts_middle_encoder."}) {
      if (weights_->has(prefix + name)) return (*weights_)[prefix + name];
    }
    return (*weights_)[name];
  }

  // A convolution with its batch norm and ReLU.
  void add(const std::string& conv_name, const std::string& norm_name, const sparse::Window& window, int64_t width) {
    const auto& k = window.kernel;
    const demo::Array weight = weights_ ? stored(conv_name + ".weight")
                                        : demo::Array::normal(random_, {width, k[0], k[1], k[2], channels_},
                                                              0.4f / std::sqrt(float(channels_)));
    const bool output_first = !weight.shape.empty() && weight.shape[0] == width;
    sparse::Conv conv(window, weight.on(context_, dtype_),
                      output_first ? sparse::WeightLayout::spconv2 : sparse::WeightLayout::spconv1);
    if (weights_) {
      const auto part = [&](const char* name) { return stored(norm_name + name).on(context_); };
      conv.fold_batch_norm(context_, part(".weight"), part(".bias"), part(".running_mean"), part(".running_var"), 1e-3);
    }
    conv.epilogue.activation = tenon::Activation::relu;
    layers_.push_back({conv});
    channels_ = width;
  }

  tenon::Context context_;
  tenon::DType dtype_;
  const demo::Safetensors* weights_;
  int64_t channels_;
  std::mt19937 random_{1};
  std::vector<Layer> layers_;
};

}  // namespace lidar
