// From two images to matches with ALIKED and LightGlue, in C++17. Link Tenon::features.
#pragma once

#include <tenon/features.h>

#include <array>
#include <cstdlib>
#include <tenon/detail/backend.hpp>

namespace tenon {

// One image's points. For LightGlue they may come from any extractor, and need no scores.
struct Features {
  // [N, 2], as (x, y) in pixels.
  Tensor keypoints;
  // [N, width].
  Tensor descriptors;
  // (width, height). Zeros mean the extent of the keypoints.
  std::array<double, 2> image_size{};
  // [N].
  Tensor scores{};
  // [N] each, in pixels and radians, for SIFT's weights.
  Tensor scales{}, orientations{};
};

// The order of a colour image's channels.
enum class Colours { rgb, bgr };

// A view of 8-bit pixels in host memory, whose rows start `pitch` bytes apart; 0 means without gaps.
inline Tensor image_view(const void* pixels, int64_t height, int64_t width, int64_t channels, int64_t pitch = 0) {
  if (pitch != 0 && std::abs(pitch) < width * channels) {
    detail::refuse("pitch is " + std::to_string(pitch) + " bytes; a row has " + std::to_string(width * channels));
  }
  return {
      pixels, DType::uint8, {height, width, channels}, Device::cpu(), {pitch ? pitch : width * channels, channels, 1}};
}

// Which keypoints to keep. The defaults are the authors'.
struct AlikedOptions {
  // The score to pass. If it is not positive, or none passes, the mean score takes its place.
  double threshold = 0.2;
  // Past this many, only the best are kept.
  int64_t max_keypoints = 5000;
  // If not 0, it replaces both: the best maxima, however weak.
  int64_t top_k = 0;
  // What it computes in: float32, or on a GPU float16. It is read only when the model is loaded.
  DType dtype = DType::float32;
};

// How to match. The defaults are the authors'.
struct LightGlueOptions {
  // Stop early, and drop the points that cannot match.
  bool adaptive = true;
  // The probability that a match must pass.
  double threshold = 0.1;
  // As for Aliked.
  DType dtype = DType::float32;
};

namespace detail {

template <class Args, class Model, class Load>
std::shared_ptr<Model> load_model(const Context& context, const std::string& path, DType dtype, Load load,
                                  void (*destroy)(Model*)) {
  auto weights = sized<tenon_features_weights>();
  weights.path = path.c_str(), weights.device = context.device().raw(), weights.dtype = to_c(dtype);
  Model* model = nullptr;
  context.run(context.device(), load, Args{sizeof(Args), &weights, &model});
  return {model, destroy};
}

// The C calls take 0 for their default.
inline double explicit_threshold(double threshold) { return threshold == 0 ? -1 : threshold; }

template <class Mat>
Tensor view_of_mat(const Mat& mat) {
  constexpr int kBytes = 0, kFloats = 5;  // CV_8U and CV_32F
  if (mat.dims > 2 || (mat.depth() != kBytes && mat.depth() != kFloats))
    refuse("a cv::Mat must have two dimensions, of 8-bit or 32-bit float values");
  const int64_t channels = mat.channels(), pitch = static_cast<int64_t>(mat.step1());
  return {mat.data,
          mat.depth() == kBytes ? DType::uint8 : DType::float32,
          {mat.rows, mat.cols, channels},
          Device::cpu(),
          {pitch, channels, 1}};
}

}  // namespace detail

// Finds and describes keypoints on the context's device, from an image there or on the host. Copies share the model,
// and any number of threads may call it.
class Aliked {
 public:
  // They may change between calls.
  AlikedOptions options;

  // From the authors' .pth file, or safetensors.
  Aliked(const Context& context, const std::string& path, const AlikedOptions& chosen = {})
      : options(chosen),
        context_(context),
        model_(detail::load_model<tenon_features_aliked_load_args>(
            context, path, chosen.dtype, tenon_features_aliked_load, tenon_features_aliked_destroy)) {}

  // The same model on another thread's context.
  Aliked on(const Context& context) const {
    Aliked copy = *this;
    copy.context_ = context;
    return copy;
  }

  // `image` is [H, W] or [H, W, 1, 3 or 4], of uint8 or of floats from 0 to 1. No keypoint is kept where `mask`, uint8
  // [H, W], is 0.
  Features operator()(const Tensor& image, Colours colours = Colours::rgb, const Tensor& mask = {}) const {
    return extract(image, colours, mask, nullptr);
  }

  // The same for a cv::Mat, which is grey, BGR or BGRA, without a copy.
  template <class Mat, class = decltype(std::declval<Mat>().step1())>
  Features operator()(const Mat& image, const Mat& mask = Mat()) const {
    return (*this)(detail::view_of_mat(image), Colours::bgr, mask.empty() ? Tensor() : detail::view_of_mat(mask));
  }

  // Each stage's time on an image, and the most memory that it needs.
  tenon_features_costs costs(const Tensor& image) const {
    tenon_features_costs found{};
    return extract(image, Colours::rgb, {}, &found), found;
  }

 private:
  Features extract(const Tensor& image, Colours colours, const Tensor& mask, tenon_features_costs* costs) const {
    if (options.max_keypoints < 1) detail::refuse("max_keypoints must be positive");
    const detail::Backend backend(context_);
    const detail::Argument given[] = {image, mask};
    tenon_array* made[3] = {};
    auto args = detail::sized<tenon_features_extract_args>();
    args.model = model_.get(), args.image = given[0], args.mask = given[1];
    args.threshold = detail::explicit_threshold(options.threshold);
    args.max_keypoints = options.max_keypoints, args.top_k = options.top_k;
    args.flags = colours == Colours::bgr ? TENON_FEATURES_BGR : 0;
    args.keypoints = &made[0], args.descriptors = &made[1], args.scores = &made[2], args.costs = costs;
    backend.run(tenon_features_extract, args);
    const std::shared_ptr<tenon_array> held[] = {detail::held(made[0]), detail::held(made[1]), detail::held(made[2])};
    const std::array<double, 2> size{static_cast<double>(image.size(1)), static_cast<double>(image.size(0))};
    return {backend.adopt(held[0]), backend.adopt(held[1]), size, backend.adopt(held[2])};
  }

  Context context_;
  std::shared_ptr<tenon_features_aliked> model_;
};

// Matches two images' points. Copies share the model, and any number of threads may call it.
class LightGlue {
 public:
  // What a call returns.
  struct Matches {
    // int32 [M, 2]: a row of the first features and a row of the second.
    Tensor pairs;
    // float32 [M], each pair's probability.
    Tensor scores;
    // How many layers ran.
    int64_t layers;
  };

  // They may change between calls.
  LightGlueOptions options;

  // From the authors' .pth file for ALIKED, SuperPoint, DISK or SIFT, or safetensors.
  LightGlue(const Context& context, const std::string& path, const LightGlueOptions& chosen = {})
      : options(chosen),
        context_(context),
        model_(detail::load_model<tenon_features_lightglue_load_args>(
            context, path, chosen.dtype, tenon_features_lightglue_load, tenon_features_lightglue_destroy)) {}

  // The same model on another thread's context.
  LightGlue on(const Context& context) const {
    LightGlue copy = *this;
    copy.context_ = context;
    return copy;
  }

  // The features are only read, so one frame's serve many keyframes.
  Matches operator()(const Features& a, const Features& b) const {
    const detail::Backend backend(context_);
    const detail::Argument given[2][4] = {{a.keypoints, a.descriptors, a.scales, a.orientations},
                                          {b.keypoints, b.descriptors, b.scales, b.orientations}};
    const auto points = [](const detail::Argument* tensors, const std::array<double, 2>& size) {
      return tenon_features_points{
          sizeof(tenon_features_points), tensors[0], tensors[1], tensors[2], tensors[3], {size[0], size[1]}};
    };
    const tenon_features_points sides[] = {points(given[0], a.image_size), points(given[1], b.image_size)};
    tenon_array *pairs = nullptr, *scores = nullptr;
    int64_t layers = 0;
    auto args = detail::sized<tenon_features_match_args>();
    args.model = model_.get(), args.a = &sides[0], args.b = &sides[1];
    args.threshold = detail::explicit_threshold(options.threshold);
    args.flags = options.adaptive ? 0 : TENON_FEATURES_NO_EARLY_EXIT | TENON_FEATURES_NO_PRUNING;
    args.pairs = &pairs, args.scores = &scores, args.layers = &layers;
    backend.run(tenon_features_match, args);
    const auto held_pairs = detail::held(pairs), held_scores = detail::held(scores);
    return {backend.adopt(held_pairs), backend.adopt(held_scores), layers};
  }

 private:
  Context context_;
  std::shared_ptr<tenon_features_lightglue> model_;
};

}  // namespace tenon
