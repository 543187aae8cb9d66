// ALIKED and LightGlue from C++. tests/python/test_features.py makes the weights, and checks the values.
//
//   features cpu|gpu ALIKED LIGHTGLUE
#include <future>
#include <tenon/features.hpp>

#include "check.hpp"

namespace {

// What Aliked asks of a cv::Mat.
struct Mat {
  const uint8_t* data = nullptr;
  int dims = 0, rows = 0, cols = 0, planes = 1, type = 0;
  size_t pitch = 0;

  bool empty() const { return !data; }
  int channels() const { return planes; }
  int depth() const { return type; }
  size_t step1() const { return pitch; }
};

}  // namespace

int main(int argc, char** argv) {
  using namespace tenon;
  CHECK_THAT(argc == 4);
  const Context context(wants_gpu(2, argv, cuda_device_count() > 0) ? Device::cuda() : Device::cpu());
  Aliked extract(context, argv[2]);
  const LightGlue match(context, argv[3], {false, 0});

  constexpr size_t kRows = 50, kColumns = 70, kPitch = 256;
  std::vector<uint8_t> rgb(kRows * kColumns * 3), bgr(kRows * kPitch, 255), left_half(kRows * kColumns);
  for (size_t at = 0; at < rgb.size(); ++at) {
    rgb[at] = static_cast<uint8_t>(at * at % 251);
    bgr[at / 3 / kColumns * kPitch + at / 3 % kColumns * 3 + 2 - at % 3] = rgb[at];
    left_half[at / 3] = at / 3 % kColumns < kColumns / 2;
  }
  const Tensor image = image_view(rgb.data(), kRows, kColumns, 3);
  const Features a = extract(image);
  const auto values = [&](const Features& features) { return context.download<float>(features.descriptors); };
  CHECK_THAT(a.keypoints.size(0) > 20 && a.image_size[0] == kColumns && a.scores.size(0) == a.keypoints.size(0));
  CHECK_THAT(values(extract(image_view(bgr.data(), kRows, kColumns, 3, kPitch), Colours::bgr)) == values(a));
  const Mat mat{bgr.data(), 2, kRows, kColumns, 3, 0, kPitch},
      mask{left_half.data(), 2, kRows, kColumns, 1, 0, kColumns};
  CHECK_THAT(values(extract(mat)) == values(a));
  const Features b = extract(mat, mask);
  CHECK_THAT(b.keypoints.size(0) > 0 && b.keypoints.size(0) < a.keypoints.size(0));

  const LightGlue::Matches matches = match(a, b);
  const auto pairs = context.download<int>(matches.pairs);
  CHECK_THAT(!pairs.empty() && matches.layers == 3 && matches.scores.size(0) == matches.pairs.size(0));
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.push_back(std::async(std::launch::async, [&] {
      const Context own(context.device());
      for (int frame = 0; frame < 5; ++frame)
        CHECK_THAT(own.download<int>(match.on(own)(extract.on(own)(image), b).pairs) == pairs);
    }));
  }
  for (auto& thread : threads) thread.get();

  extract.options.top_k = 7;
  CHECK_THAT(extract(image).descriptors.size(0) == 7);
  CHECK_THAT(throws<Error>("8-bit or 32-bit", [&] { extract(Mat{bgr.data(), 2, 1, 1, 1, 2, 1}); }));
  CHECK_THAT(throws<Error>("a row has", [&] { image_view(rgb.data(), kRows, kColumns, 3, kColumns); }));
  CHECK_THAT(throws<Error>("with a pixel", [&] { extract(Mat{}); }));
  CHECK_THAT(throws<Error>("b.keypoints is null", [&] { match(a, {}); }));
  CHECK_THAT(throws<Error>("missing.pth: it cannot be read", [&] { Aliked(context, "missing.pth"); }));
  CHECK_THAT(throws<Error>("it is not LightGlue's", [&] { LightGlue(context, argv[2]); }));
}
