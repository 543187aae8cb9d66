// From two images to matches, without libtorch.
#include <tenon/distance.hpp>
#include <tenon/features.hpp>

#include "common/options.hpp"
#include "common/pictures.hpp"
#include "results.hpp"

namespace {

constexpr const char* kUsage = R"(usage: aliked_match WEIGHTS A.png B.png [options]
  WEIGHTS are ALIKED's. The images are PNG or JPEG, grey or colour. With no files, it takes those in TENON_DATA.
  --lightglue FILE  its weights for ALIKED; without them, the matches are mutual nearest neighbours
  --device NAME     cpu or gpu; by default the GPU if there is one
  --type NAME       float32 (the default), or on a GPU float16
  --features FILE   safetensors with keypoints, scores and descriptors under a. and b., and matches
  --picture FILE    a PNG of the matches
  --repeats N       runs to take the median time of (default 1))";

template <class Work>
double median_milliseconds(int repeats, Work work) {
  std::vector<double> times;
  for (int run = 0; run < repeats; ++run) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

void report_costs(const tenon::Aliked& extract, const tenon::Tensor& image, int repeats) {
  const tenon_features_costs costs = extract.costs(image);
  const double* time = costs.milliseconds;
  for (const char* stage : {"encoder", "scores", "keypoints", "descriptors"})
    std::printf("%-12s %9.3f ms\n", stage, *time++);
  std::printf("%-12s %9.3f ms, %.1f MiB at the peak\n", "one image",
              median_milliseconds(repeats, [&] { extract(image); }), static_cast<double>(costs.peak_bytes) / (1 << 20));
}

// Rows of `a` and of `b`, in turn.
std::vector<int64_t> mutual_neighbours(const tenon::Context& context, const tenon::Features& a,
                                       const tenon::Features& b) {
  tenon::MatchOptions rules;
  rules.mutual = true;
  std::vector<int64_t> pairs;
  int64_t row = 0;
  for (int64_t partner :
       context.download<int64_t>(tenon::match(context, a.descriptors, b.descriptors, rules).matches)) {
    if (partner >= 0) pairs.insert(pairs.end(), {row, partner});
    ++row;
  }
  return pairs;
}

int run(int argc, char** argv) {
  const demo::Options options(argc, argv, kUsage, {"weights", "a", "b"},
                              {{"weights", ""},
                               {"a", ""},
                               {"b", ""},
                               {"--lightglue", ""},
                               {"--device", ""},
                               {"--type", "float32"},
                               {"--features", ""},
                               {"--picture", ""},
                               {"--repeats", "1"}});
  const std::vector<std::string> files = demo::weights_and_images(options);
  if (files.empty()) return std::printf("skipped: TENON_DATA has no ALIKED weights\n%s\n", kUsage) < 0;
  const std::string& device = options.one_of("--device", {"", "cpu", "gpu"});
  const tenon::Context context(device.empty()    ? tenon::best_device(tenon_features_prepare)
                               : device == "gpu" ? tenon::Device::cuda()
                                                 : tenon::Device::cpu());
  const int repeats = options.number("--repeats", 1, 10000);
  tenon::AlikedOptions of_aliked;
  tenon::LightGlueOptions of_lightglue;
  if (options.one_of("--type", {"float32", "float16"}) == "float16")
    of_aliked.dtype = of_lightglue.dtype = tenon::DType::float16;

  const tenon::Aliked extract(context, files[0], of_aliked);
  std::optional<tenon::LightGlue> lightglue;
  if (!options["--lightglue"].empty()) lightglue.emplace(context, options["--lightglue"], of_lightglue);
  const demo::Picture pictures[] = {demo::read_picture(files[1]), demo::read_picture(files[2])};
  const auto image = [&](int side) {
    return tenon::image_view(pictures[side].pixels.data(), pictures[side].height, pictures[side].width, 3);
  };
  const tenon::Features a = extract(image(0)), b = extract(image(1));
  const auto match = [&] {
    return lightglue ? context.download<int64_t>((*lightglue)(a, b).pairs) : mutual_neighbours(context, a, b);
  };
  const Results results(context, a, b, match());
  std::printf("keypoints: %zu %zu\nmatches: %zu\n", results.count(0), results.count(1), results.pairs.size() / 2);

  report_costs(extract, image(0), repeats);
  std::printf("%-12s %9.3f ms\n", "matching", median_milliseconds(repeats, match));
  if (!options["--features"].empty()) demo::write_file(options["--features"], results.as_safetensors());
  if (!options["--picture"].empty())
    demo::write_matches(options["--picture"], pictures[0], pictures[1], results.lines());
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] { return run(argc, argv); });
}
