// From a LiDAR scan to a bird's-eye picture, through a network file.
#include <tenon/network.hpp>

#include "common/options.hpp"
#include "common/png.hpp"
#include "common/scan.hpp"

namespace {

constexpr const char* kUsage = R"(usage: network_file [SCAN] [--network FILE] [--device both|cpu|gpu] [--picture FILE]
SCAN is float32 rows. FILE stores its voxeliser, and its first output is a map [1, C, H, W]; by default it is
heights.onnx, a small untrained network that export.py writes.)";

// Each cell's strongest channel, with the first axis upwards.
std::vector<uint8_t> picture_of(const std::vector<float>& map, size_t height, size_t width) {
  std::vector<float> strongest(height * width);
  for (size_t at = 0; at < map.size(); ++at) {
    float& cell = strongest[(height - 1 - at / width % height) * width + at % width];
    cell = std::max(cell, std::fabs(map[at]));
  }
  const float brightest = std::max(*std::max_element(strongest.begin(), strongest.end()), 1e-30f);
  std::vector<uint8_t> pixels;
  for (const float cell : strongest) pixels.push_back(static_cast<uint8_t>(255 * std::cbrt(cell / brightest)));
  return pixels;
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] {
    // A copy of the program finds the sample in its current folder.
    const char* const sample = std::filesystem::exists(SAMPLE_NETWORK) ? SAMPLE_NETWORK : "heights.onnx";
    const demo::Options options(
        argc, argv, kUsage, {"scan"},
        {{"scan", ""}, {"--network", sample}, {"--device", "both"}, {"--picture", "network_file.png"}});
    for (const tenon::Device device : options.devices(tenon_network_prepare)) {
      const tenon::Context context(device);
      const tenon::Network network(context, options["--network"]);
      const tenon::Tensor points = demo::load_scan(options["scan"], network.info().channels).on(context);
      const tenon::Tensor map = network.run(points)[0].values;
      if (map.dim() != 4) throw std::runtime_error("the network's first output is not a map [1, C, H, W]");

      const double time = demo::microseconds(context, [&] { network.run(points); });
      std::printf("%s: %.3f ms a frame, in an arena of %.1f MiB\n", device.name().c_str(), time / 1000,
                  static_cast<double>(network.info().arena_bytes) / (1 << 20));
      const auto height = static_cast<size_t>(map.size(2)), width = static_cast<size_t>(map.size(3));
      demo::write_grey_png(options["--picture"], picture_of(context.download<float>(map), height, width), width);
    }
    std::printf("wrote %s\n", options["--picture"].c_str());
    return 0;
  });
}
