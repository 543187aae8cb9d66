// Points in, bird's-eye feature map out: a LiDAR detector's sparse encoder, without libtorch.
#include "common/options.hpp"
#include "common/png.hpp"
#include "common/scan.hpp"
#include "encoder.hpp"

namespace {

namespace sparse = tenon::sparse;

constexpr const char* kUsage = R"(usage: lidar_encoder [SCAN.bin] [options]
  SCAN.bin             float32 rows (x, y, z, ...); by default a scan in TENON_DATA, or a simulated one
  --columns N          columns in the scan (default 4)
  --network NAME       second or centerpoint (default)
  --weights FILE       safetensors with mmdetection3d's names, in spconv 1.x or 2.x layout; by default random
  --device NAME        cpu or gpu; by default both
  --precision NAME     fp32 (default), tf32 or fp16
  --picture FILE       the bird's-eye picture (default birds_eye.png)
  --output FILE        the feature map, as raw float32 [256, H, W])";

// The length of each cell's feature vector, with x to the right and y up, three pixels to a cell.
void write_picture(const std::string& path, const demo::Array& map) {
  const size_t height = static_cast<size_t>(map.shape[1]), width = static_cast<size_t>(map.shape[2]), zoom = 3;
  std::vector<float> squares(height * width);
  for (size_t i = 0; i < map.values.size(); ++i)
    squares[i % squares.size()] += std::isfinite(map.values[i]) ? map.values[i] * map.values[i] : 0;
  const float largest = std::max(*std::max_element(squares.begin(), squares.end()), 1e-30f);
  std::vector<uint8_t> pixels(squares.size() * zoom * zoom);
  for (size_t i = 0; i < pixels.size(); ++i) {
    const float share = squares[(height - 1 - i / (width * zoom) / zoom) * width + i % (width * zoom) / zoom] / largest;
    pixels[i] = static_cast<uint8_t>(255 * std::pow(share <= 1 ? share : 1, 0.2f));
  }
  demo::write_grey_png(path, pixels, width * zoom);
  std::printf("wrote %s\n", path.c_str());
}

// Returns the feature map, [256, H, W].
demo::Array encode(tenon::Device device, const demo::Options& options, const demo::Array& scan,
                   const demo::Safetensors* weights) {
  tenon::Context context(device);
  context.flags = options["--precision"] == "tf32" ? TENON_FLAG_ALLOW_TF32 : 0;
  const auto network = options["--network"] == "second" ? lidar::Network::second : lidar::Network::centerpoint;
  sparse::VoxelOptions voxel_options = lidar::voxel_options(network);
  voxel_options.feature_dtype = options["--precision"] == "fp16" ? tenon::DType::float16 : tenon::DType::float32;
  const lidar::Encoder encoder(context, network, voxel_options.feature_dtype, weights, scan.shape[1]);
  if (encoder.input_channels() > scan.shape[1]) {
    throw std::runtime_error("the weights take " + std::to_string(encoder.input_channels()) +
                             " values a point, but the scan has " + std::to_string(scan.shape[1]) + " columns");
  }
  const tenon::Tensor points = scan.on(context).narrow(1, 0, encoder.input_channels());
  tenon::Tensor dense;
  const auto run = [&](const sparse::Frame& frame) {
    dense = to_dense(encoder(voxelize(frame, points, voxel_options).tensor));
    return frame;
  };

  const std::string name = device.name();
  sparse::Capacities capacities;
  run(sparse::Frame::calibrating(context, capacities));
  std::printf("%-5s  %s, voxels per level:", name.c_str(), options["--network"].c_str());
  for (const int64_t count : capacities.counts) std::printf(" %lld", static_cast<long long>(count));
  std::printf("\n%-5s  %9.3f ms with exact sizes\n", name.c_str(),
              demo::microseconds(context, [&] { run(sparse::Frame(context)); }) / 1000);

  std::optional<tenon::Graph> graph;
  if (device.is_cuda()) {
    // A real program would calibrate on several scans, and pass voxelize batch offsets that hold each one's length.
    std::optional<sparse::Frame> frame;
    graph = context.capture([&] { frame = run(sparse::Frame::no_wait(context, capacities)); });
    std::printf("%-5s  %9.3f ms as a graph\n", name.c_str(),
                demo::microseconds(context, [&] { graph->replay(); }) / 1000);
    frame->check();
  }
  return {{dense.size(1) * dense.size(2), dense.size(3), dense.size(4)}, context.download<float>(dense)};
}

}  // namespace

int main(int argc, char** argv) {
  return demo::run([&] {
    const demo::Options options(argc, argv, kUsage, {"scan"},
                                {{"scan", ""},
                                 {"--columns", "4"},
                                 {"--network", "centerpoint"},
                                 {"--weights", ""},
                                 {"--device", "both"},
                                 {"--precision", "fp32"},
                                 {"--picture", "birds_eye.png"},
                                 {"--output", ""}});
    options.one_of("--network", {"second", "centerpoint"});
    options.one_of("--precision", {"fp32", "tf32", "fp16"});
    const auto devices = options.devices(tenon_sparse_prepare);
    const demo::Array scan = demo::load_scan(options["scan"], options.number<int64_t>("--columns", 3, 1024));
    std::optional<demo::Safetensors> weights;
    if (!options["--weights"].empty()) weights.emplace(options["--weights"]);
    demo::Array map;
    for (const auto device : devices) map = encode(device, options, scan, weights ? &*weights : nullptr);
    write_picture(options["--picture"], map);
    if (!options["--output"].empty()) map.write(options["--output"]);
    return 0;
  });
}
