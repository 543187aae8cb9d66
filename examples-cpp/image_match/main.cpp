// From two images to matches, without libtorch.
#include <tenon/distance.hpp>
#include <tenon/features.hpp>

#include "common/options.hpp"
#include "common/pictures.hpp"

namespace {

constexpr const char* kUsage = R"(usage: image_match ALIKED A.png B.png [options]
  ALIKED is its weights, and the images are PNG or JPEG. With no files, it takes those in TENON_DATA.
  --lightglue FILE  its weights for ALIKED; without them, the matches are mutual nearest neighbours
  --picture FILE    a PNG of the matches (default matches.png))";

template <class Work>
auto timed(const char* name, Work work) {
  const auto start = std::chrono::steady_clock::now();
  auto result = work();
  std::printf("%-12s %9.3f ms\n", name,
              std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
  return result;
}

// Rows of `a` and of `b`, in turn.
std::vector<size_t> mutual_neighbours(const tenon::Context& context, const tenon::Features& a,
                                      const tenon::Features& b) {
  tenon::MatchOptions rules;
  rules.mutual = true;
  const auto partners = context.download<int64_t>(tenon::match(context, a.descriptors, b.descriptors, rules).matches);
  std::vector<size_t> pairs;
  for (size_t row = 0; row < partners.size(); ++row) {
    if (partners[row] >= 0) pairs.insert(pairs.end(), {row, static_cast<size_t>(partners[row])});
  }
  return pairs;
}

int run(int argc, char** argv) {
  const demo::Options options(
      argc, argv, kUsage, {"aliked", "a", "b"},
      {{"aliked", ""}, {"a", ""}, {"b", ""}, {"--lightglue", ""}, {"--picture", "matches.png"}});
  const std::vector<std::string> files = demo::weights_and_images(options, "aliked");
  if (files.empty()) return std::printf("skipped: TENON_DATA has no ALIKED weights\n%s\n", kUsage) < 0;

  const tenon::Context context;
  const tenon::Aliked extract(context, files[0]);
  const demo::Picture pictures[] = {demo::read_picture(files[1]), demo::read_picture(files[2])};
  const auto features = [&](const demo::Picture& picture) {
    return timed("ALIKED",
                 [&] { return extract(tenon::image_view(picture.pixels.data(), picture.height, picture.width, 3)); });
  };
  const tenon::Features a = features(pictures[0]), b = features(pictures[1]);

  std::vector<size_t> pairs;
  if (options["--lightglue"].empty()) {
    pairs = timed("neighbours", [&] { return mutual_neighbours(context, a, b); });
  } else {
    const tenon::LightGlue match(context, options["--lightglue"]);
    pairs = context.download<size_t>(timed("LightGlue", [&] { return match(a, b); }).pairs);
  }

  const std::vector<float> keypoints[] = {context.download<float>(a.keypoints), context.download<float>(b.keypoints)};
  std::printf("keypoints: %zu %zu\nmatches: %zu\n", keypoints[0].size() / 2, keypoints[1].size() / 2, pairs.size() / 2);
  std::vector<float> lines;
  for (size_t at = 0; at < pairs.size(); ++at)
    lines.insert(lines.end(), {keypoints[at % 2][2 * pairs[at]], keypoints[at % 2][2 * pairs[at] + 1]});
  demo::write_matches(options["--picture"], pictures[0], pictures[1], lines);
  std::printf("wrote %s\n", options["--picture"].c_str());
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] { return run(argc, argv); });
}
