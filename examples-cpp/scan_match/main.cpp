// Aligns a moved copy of a scan to the scan by iterating closest points, and draws it before and after.
#include <tenon/distance.hpp>

#include "common/options.hpp"
#include "common/png.hpp"
#include "common/scan.hpp"
#include "motion.hpp"

namespace {

using Cloud = std::vector<icp::Point>;

constexpr const char* kUsage = R"(usage: scan_match [SCAN] [--columns N] [--picture FILE]
SCAN is float32 rows of N columns (default 4), in metres, with (x, y, z) first.)";

constexpr double kFarthestPartner = 2, kSettled = 1e-6;
constexpr size_t kMostRounds = 200, kMovingPoints = 8000, kSide = 600;
constexpr double kPixelsPerMetre = 15;

tenon::Tensor view(const Cloud& cloud) {
  return {cloud.data(), tenon::DType::float64, {static_cast<int64_t>(cloud.size()), 3}};
}

// Moves `moving` onto `fixed`, and returns the rounds that took.
size_t align(const Cloud& fixed, Cloud& moving) {
  const tenon::Context context;
  const tenon::Index index(context, view(fixed));
  for (size_t round = 1;; ++round) {
    const auto partners = context.download<int64_t>(index.knn(view(moving), 1, kFarthestPartner).indices);
    std::vector<std::array<icp::Point, 2>> pairs;
    for (size_t at = 0; at < moving.size(); ++at) {
      if (partners[at] >= 0) pairs.push_back({moving[at], fixed[static_cast<size_t>(partners[at])]});
    }
    const icp::Motion step = icp::fit(pairs);
    const double size = std::sqrt(icp::dot(step.turn, step.turn) + icp::dot(step.shift, step.shift));
    if (pairs.size() < 3 || !std::isfinite(size)) throw std::runtime_error("too few points have a partner");
    std::transform(moving.begin(), moving.end(), moving.begin(), step);
    if (size < kSettled || round == kMostRounds) return round;
  }
}

// From above, into the left or the right half of the picture.
void draw(std::vector<uint8_t>& pixels, size_t half, const Cloud& cloud, uint8_t shade) {
  for (const icp::Point& point : cloud) {
    const double x = kSide / 2.0 + kPixelsPerMetre * point[0], y = kSide / 2.0 - kPixelsPerMetre * point[1];
    if (x >= 0 && y >= 0 && x < kSide && y < kSide)
      pixels[(2 * static_cast<size_t>(y) + half) * kSide + static_cast<size_t>(x)] = shade;
  }
}

int run(int argc, char** argv) {
  const demo::Options options(argc, argv, kUsage, {"scan"},
                              {{"scan", ""}, {"--columns", "4"}, {"--picture", "scan_match.png"}});
  const auto columns = options.number<int64_t>("--columns", 3, 64);
  const demo::Array scan = demo::load_scan(options["scan"], columns);
  Cloud fixed, truth;
  for (size_t at = 0; at < scan.values.size(); at += static_cast<size_t>(columns)) {
    const icp::Point point{scan.values[at], scan.values[at + 1], scan.values[at + 2]};
    // A sensor reports a beam without a return as zeros or NaN.
    if (std::isnormal(icp::dot(point, point))) fixed.push_back(point);
  }
  for (size_t at = 0; at < fixed.size(); at += fixed.size() / kMovingPoints + 1) truth.push_back(fixed[at]);
  Cloud moving(truth.size());
  std::transform(truth.begin(), truth.end(), moving.begin(), icp::Motion{{0.01, -0.01, 0.07}, {}, {0.6, -0.4, 0.1}});

  std::vector<uint8_t> pixels(2 * kSide * kSide);
  draw(pixels, 0, fixed, 90), draw(pixels, 1, fixed, 90), draw(pixels, 0, moving, 255);
  const auto start = std::chrono::steady_clock::now();
  const size_t rounds = align(fixed, moving);
  const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
  draw(pixels, 1, moving, 255);

  double worst = 0;
  for (size_t at = 0; at < truth.size(); ++at) {
    const icp::Point miss = icp::plus(moving[at], truth[at], -1);
    worst = std::max(worst, std::sqrt(icp::dot(miss, miss)));
  }
  std::printf("CPU: %zu rounds in %.1f ms; the %zu points are within %.1e m of their places\n", rounds, time.count(),
              moving.size(), worst);
  demo::write_grey_png(options["--picture"], pixels, 2 * kSide);
  std::printf("wrote %s\n", options["--picture"].c_str());
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] { return run(argc, argv); });
}
