// ALIKED on libtorch and Tenon. This file stands alone, for a SLAM program to copy; link Tenon::torch_deform.
#pragma once

#include <functional>
#include <map>
#include <tenon/torch/deform.hpp>

namespace aliked {

// LightGlue takes these, each with a batch axis in front.
struct Features {
  at::Tensor keypoints;    // [N, 2], as (x, y) in pixels
  at::Tensor scores;       // [N]
  at::Tensor descriptors;  // [N, 128], of length 1
  at::Tensor image_size;   // (width, height)
};

// Calls are safe from several threads at once.
class Extractor {
 public:
  double threshold = 0.2;
  int64_t most_keypoints = 5000;
  // If set, it is called with each stage's name once its work is queued.
  std::function<void(const char*)> after_stage;

  // `stored` gives a float32 tensor of ALIKED-n16 or -t16 by its name, on the device to run on.
  explicit Extractor(const std::function<at::Tensor(const std::string&)>& stored) {
    const auto add = [&](const std::string& name, bool has_bias) {
      layers_[name] = {stored(name + ".weight"), has_bias ? stored(name + ".bias") : at::Tensor()};
    };
    for (const std::string level : {"1", "2", "3", "4"}) {
      const std::string block = "block" + level;
      for (const std::string index : {"1", "2"}) {
        const std::string conv = block + ".conv" + index, norm = block + ".bn" + index;
        const at::Tensor scale = stored(norm + ".weight") / (stored(norm + ".running_var") + 1e-5).sqrt();
        const at::Tensor weight = stored(conv + (level > "2" ? ".regular_conv.weight" : ".weight"));
        layers_[conv] = {weight * scale.view({-1, 1, 1, 1}),
                         stored(norm + ".bias") - stored(norm + ".running_mean") * scale};
        if (level > "2") add(conv + ".offset_conv", true);
      }
      if (level > "1") add(block + ".downsample", true);
      add("conv" + level, false);
    }
    for (const char* name : {"score_head.0", "score_head.2", "score_head.4", "score_head.6", "desc_head.sf_conv"})
      add(name, false);
    for (const char* name : {"desc_head.offset_conv.0", "desc_head.offset_conv.2"}) add(name, true);
    aggregate_ = stored("desc_head.agg_weights").flatten(0, 1);
    const auto square = [&](int64_t first, int64_t end) {
      const at::Tensor steps = at::arange(first, end, aggregate_.options());
      return at::cartesian_prod({steps, steps}).flip(1);
    };
    corners_ = square(0, 2), patch_ = square(-1, 2), window_ = square(-2, 3);
  }

  // `image` is float32 [3, H, W] in RGB order or [1, H, W], from 0 to 1. A pixel that is not finite counts as black.
  Features operator()(const at::Tensor& image) const {
    TORCH_CHECK(image.dim() == 3 && (image.size(0) == 1 || image.size(0) == 3) && image.numel() > 0 &&
                    image.scalar_type() == at::kFloat,
                "the image is ", image.scalar_type(), " ", image.sizes(), "; it must be float32 [1 or 3, H, W]");
    const c10::InferenceMode inference;
    const Pyramid pyramid = encode(image);
    stage("encoder");
    const at::Tensor scores = score_map(pyramid);
    stage("scores");
    Features features{detect(scores), {}, {}, pyramid.size};
    features.scores = tenon::ops::sample_points(scores, features.keypoints).flatten();
    stage("keypoints");
    // In pieces, so that memory does not grow with the keypoints and a CPU works in its cache.
    std::vector<at::Tensor> pieces;
    for (const at::Tensor& piece : features.keypoints.split(scores.is_cuda() ? 2048 : 128))
      pieces.push_back(describe(pyramid, piece));
    features.descriptors = at::cat(pieces);
    stage("descriptors");
    return features;
  }

 private:
  struct Layer {
    at::Tensor weight, bias;
  };

  // The four maps that, enlarged and stacked, would be the dense feature map.
  struct Pyramid {
    std::vector<at::Tensor> levels;
    int64_t height, width, top, left;
    // Each as (x, y): the image's size, its place in the padded image, and each level's pixels per padded pixel.
    at::Tensor size, origin, scales;
  };

  void stage(const char* name) const {
    if (after_stage) after_stage(name);
  }

  static at::Tensor selu(at::Tensor x) { return at::selu_(x); }

  at::Tensor convolve(const std::string& name, const at::Tensor& x) const {
    const Layer& layer = layers_.at(name);
    return at::conv2d(x, layer.weight, layer.bias, {1}, {layer.weight.size(2) / 2});
  }

  at::Tensor linear(const std::string& name, const at::Tensor& x) const {
    return at::linear(x, layers_.at(name).weight.flatten(1), layers_.at(name).bias);
  }

  // With its batch norm and SELU.
  at::Tensor unit(const std::string& name, const at::Tensor& x, const at::Tensor& residual = {}) const {
    if (layers_.count(name + ".offset_conv") == 0)
      return selu(residual.defined() ? convolve(name, x).add_(residual) : convolve(name, x));
    const double limit = static_cast<double>(std::max(x.size(2), x.size(3))) / 4;
    return tenon::ops::deform_conv2d(x, convolve(name + ".offset_conv", x).clamp_(-limit, limit),
                                     layers_.at(name).weight, layers_.at(name).bias, {1, 1}, {1, 1}, {1, 1}, {},
                                     {{}, {}, residual, tenon::Activation::selu});
  }

  Pyramid encode(const at::Tensor& image) const {
    const int64_t height = image.size(1), width = image.size(2), rows = -height & 31, columns = -width & 31;
    Pyramid pyramid{{}, height, width, rows / 2, columns / 2, {}, {}, {}};
    std::vector<float> pairs{float(width), float(height), float(pyramid.left), float(pyramid.top)};
    for (const int64_t step : {1, 2, 8, 32}) {
      for (const int64_t padded : {width + columns, height + rows})
        pairs.push_back(float(padded / step - 1) / float(padded - 1));
    }
    const at::Tensor constants = at::tensor(pairs).to(aggregate_.device()).view({-1, 2});
    pyramid.size = constants[0], pyramid.origin = constants[1], pyramid.scales = constants.slice(0, 2).unsqueeze(1);

    at::Tensor x = image.to(aggregate_.device()).nan_to_num(0, 0, 0).expand({1, 3, height, width});
    if (rows + columns > 0)
      x = at::replication_pad2d(x, {pyramid.left, columns - pyramid.left, pyramid.top, rows - pyramid.top});
    x = x.contiguous(x.is_cuda() ? at::MemoryFormat::Contiguous : at::MemoryFormat::ChannelsLast);
    for (const std::string level : {"1", "2", "3", "4"}) {
      const std::string block = "block" + level;
      if (level > "1") x = at::avg_pool2d(x, level == "2" ? 2 : 4);
      x = unit(block + ".conv2", unit(block + ".conv1", x),
               level > "1" ? convolve(block + ".downsample", x) : at::Tensor());
      pyramid.levels.push_back(selu(convolve("conv" + level, x)));
    }
    return pyramid;
  }

  // [1, H, W]. The first layer is linear, so each level goes through its share of it before being enlarged.
  at::Tensor score_map(const Pyramid& pyramid) const {
    const auto shares = layers_.at("score_head.0").weight.chunk(4, 1);
    at::Tensor x = at::conv2d(pyramid.levels[0], shares[0]);
    for (size_t level = 1; level < 4; ++level)
      x += at::upsample_bilinear2d(at::conv2d(pyramid.levels[level], shares[level]), x.sizes().slice(2), true);
    for (const char* name : {"score_head.2", "score_head.4", "score_head.6"}) x = convolve(name, selu(x));
    return x[0].narrow(1, pyramid.top, pyramid.height).narrow(2, pyramid.left, pyramid.width).sigmoid();
  }

  // Over 5 by 5 windows of values that are not negative.
  static at::Tensor window_maximum(at::Tensor x) {
    if (x.is_cuda()) return at::max_pool2d(x, 5, 1, 2);
    // libtorch's CPU pooling is not vectorised for one channel.
    x = at::constant_pad_nd(x, {2, 2, 2, 2});
    for (const int64_t axis : {1, 2}) {
      for (const int64_t shift : {1, 2, 1}) x = at::maximum(x.slice(axis, shift), x.slice(axis, 0, -shift));
    }
    return x;
  }

  at::Tensor detect(const at::Tensor& scores) const {
    at::Tensor marked = scores == window_maximum(scores);
    for (int round = 0; round < 2; ++round) {
      const at::Tensor free = window_maximum(marked.to(at::kFloat)) == 0, rest = scores * free;
      marked |= free & (rest == window_maximum(rest));
    }
    const at::Tensor inner = (scores * marked)[0].slice(0, 2, -2).slice(1, 2, -2);
    at::Tensor pixels = (inner > threshold).nonzero();
    if (pixels.size(0) == 0) pixels = (inner > scores.mean()).nonzero();
    pixels = pixels.flip(1) + 2;
    at::Tensor windows = tenon::ops::sample_patches(scores, pixels, 5).flatten(1);
    if (pixels.size(0) > most_keypoints) {
      const at::Tensor best = std::get<1>(windows.select(1, 12).topk(most_keypoints));
      pixels = pixels.index_select(0, best), windows = windows.index_select(0, best);
    }
    return pixels + ((windows * 10).softmax(1).unsqueeze(2) * window_).sum(1);
  }

  // The dense map's vectors at `pixels` [..., 2], and the factors that give them length 1, or 0 outside the image.
  static std::pair<at::Tensor, at::Tensor> vectors_at(const Pyramid& pyramid, const at::Tensor& pixels) {
    const at::Tensor flat = pixels.reshape({-1, 2}), positions = (flat + pyramid.origin) * pyramid.scales;
    std::vector<at::Tensor> parts;
    for (const at::Tensor& level : pyramid.levels)
      parts.push_back(tenon::ops::sample_points(level[0], positions[static_cast<int64_t>(parts.size())]));
    const at::Tensor vectors = at::cat(parts, 1), inside = ((flat >= 0) & (flat < pyramid.size)).all(1, true);
    const auto shape = pixels.sizes().slice(0, pixels.sizes().size() - 1);
    return {vectors.unflatten(0, shape), (inside / vectors.norm(2, 1, true).clamp_min_(1e-12)).unflatten(0, shape)};
  }

  at::Tensor describe(const Pyramid& pyramid, const at::Tensor& keypoints) const {
    const double limit = static_cast<double>(std::max(pyramid.height, pyramid.width)) / 4;
    const auto [patch, patch_factors] = vectors_at(pyramid, keypoints.floor().unsqueeze(1) + patch_);
    const at::Tensor hidden =
        selu(linear("desc_head.offset_conv.0", (patch * patch_factors).transpose(1, 2).flatten(1)));
    const at::Tensor offsets = linear("desc_head.offset_conv.2", hidden).clamp_(-limit, limit);
    // [keypoints, samples, corners, 2]
    const at::Tensor points = (keypoints.unsqueeze(1) + offsets.unflatten(1, {2, offsets.size(1) / 2}).transpose(1, 2))
                                  .unsqueeze(2),
                     corners = points.floor() + corners_;
    const auto [vectors, factors] = vectors_at(pyramid, corners);
    const at::Tensor samples = vectors.mul_(factors * (1 - (corners - points).abs()).prod(3, true)).sum(2);
    const at::Tensor raw = selu(linear("desc_head.sf_conv", samples)).flatten(1).matmul(aggregate_);
    return raw / raw.norm(2, 1, true).clamp_min_(1e-12);
  }

  std::map<std::string, Layer> layers_;
  at::Tensor aggregate_;
  // Shifts as (x, y), row by row.
  at::Tensor corners_, patch_, window_;
};

}  // namespace aliked
